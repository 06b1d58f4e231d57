"""The Triton back end is for NVIDIA GPUs. Under TRITON_INTERPRET=1 it also runs on a CPU, slowly.

Triton recompiles a kernel for each new `constexpr` value. It also specializes on whether an integer
is 1, and on whether an integer or a pointer is a multiple of 16. So lengths are never `constexpr`,
and specialization is turned off for every argument that can change between passes. As a result,
nothing is compiled while serving.
"""

import os

from model.backends.cache import cache_folder

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is not set
