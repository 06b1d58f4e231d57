"""The Triton back end is for NVIDIA GPUs. Under TRITON_INTERPRET=1 it also runs on a CPU, slowly.

Triton compiles a kernel again for each new `constexpr`, and for each integer or pointer that is
newly 1 or newly a multiple of 16. So lengths are never `constexpr`, and every argument that can
change between passes is exempt from that. Nothing is then compiled while serving.
"""

import os

from model.backends.cache import cache_folder

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is not set
