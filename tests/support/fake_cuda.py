"""Fake CUDA tensors on a machine with no GPU, with an audit of what a real one would do.

They have shapes, types and devices, but no values. The audit counts launches, bytes and syncs,
and runs out of memory where the card would. It cannot see values, a real capture, or
fragmentation. Use it in a process of its own.
"""

import ctypes
import functools
import subprocess
import tempfile
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from model.backends import pinned
from model.quant.groups import level_tensor
from model.quant.weights import hadamard
from model.runtime import graphs

# A CPU build of torch has no device guard for CUDA, and fails at the first slice without one.
GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, &guard);
"""
WORKSPACE = 32 * 2**20  # that cuBLAS keeps for each stream on the cards where it is largest
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most for one block
PROCESSORS = {(8, 6): 82, (8, 9): 128}  # of an RTX 3090 and a 4090
NO_KERNEL = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh"}
SCALARS = {"_local_scalar_dense", "item", "is_nonzero"}
SYNCS = {*SCALARS, "nonzero", "unique_consecutive", "masked_select"}
WHOLE = {*SCALARS, "scaled_dot_product_attention", "rms_norm"}  # each is one kernel on CUDA
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Launch(NamedTuple):
    name: str
    bytes: int  # that it reads and writes
    written: int = 0  # of those, if it is one of Triton's
    arguments: dict | None = None  # of one of Triton's, by name, with sizes in place of tensors
    grid: tuple = ()
    variant: object = None


@functools.cache
def register_guard():
    if torch.backends.cuda.is_built():
        return
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        command = ["g++", *flags, "-xc++", "-", "-lc10", "-o", f"{folder}/guard.so"]
        subprocess.run(command, input=GUARD.encode(), check=True)
        ctypes.CDLL(f"{folder}/guard.so")


def check_rules(name, args):
    """Refuse what the CUDA kernels refuse but their meta functions let through."""
    if other := {"mm": 1, "bmm": 1, "addmm_": 2, "index_copy_": 3}.get(name):
        assert args[0].dtype == args[other].dtype, f"{name} mixes types"
    if name == "_int_mm":
        assert len(args[0]) > 16 and not args[0].shape[1] % 8 and not args[1].shape[1] % 8
    if name == "_weight_int4pack_mm":
        if args[0].dtype != torch.bfloat16:
            raise RuntimeError("Expected A.dtype() == at::kBFloat16")
        assert args[0].is_contiguous() and args[3].is_contiguous()


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def bytes_moved(name, inputs, outputs):
    def size(tensors):
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    if name in ("index_select", "index", "gather"):
        return 2 * size(outputs)
    if name in ("index_copy_", "index_fill_", "scatter_"):
        return 2 * size(inputs[1:])
    if name.startswith("new_") or name.endswith("_like"):
        return size(outputs)
    return size(inputs) + (name != "copy_") * size(outputs)


class Audit(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.streams = 1
        self.is_capturing = False
        self.allocated = self.most_allocated = self.most_reserved = 0
        # Graphs allocate from a pool of their own, which keeps all that it has ever needed.
        self.in_graphs = self.graph_pool = 0
        self.launches = []
        self.syncs = []
        self.uploads = []
        self.replays = 0
        self.replayed = 0  # of the launches
        self.variants = set()  # of Triton's kernels
        self.keys = 0  # that the next passes attend to, which no fake tensor can say
        self._storages = set()

    @property
    def reserved(self):
        return self.allocated - self.in_graphs + self.graph_pool + self.streams * WORKSPACE

    @property
    def seconds(self):
        """A rough clock, by which trials of kernels are decided."""
        return sum(2e-6 + launch.bytes / 1e12 for launch in self.launches)

    def sync(self, name):
        assert not self.is_capturing, f"{name} is not permitted while a stream is capturing"
        self.syncs.append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if name not in WHOLE and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:  # inference mode hands these over whole
                return func._op_dk(COMPOSITE, *args, **kwargs)
        inputs = list(tensors_in([*args, *kwargs.values()]))
        if is_on_gpu := any(
            tensor.fake_device.type == "cuda" for tensor in inputs if isinstance(tensor, FakeTensor)
        ):
            check_rules(name, args)
            if name in SYNCS:
                self.sync(name)
            if name in SCALARS:
                return False if name == "is_nonzero" or args[0].dtype == torch.bool else 0.0
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        outputs = list(tensors_in([result]))
        if not is_on_gpu and not any(tensor.is_cuda for tensor in outputs):
            return result
        if name in ("_to_copy", "copy_") and not all(t.is_cuda for t in inputs + outputs):
            if outputs[0].is_cuda:
                self.uploads.append(getattr(inputs[-1], "is_fake_pinned", False))
            if self.is_capturing or not (kwargs.get("non_blocking") or args[2:3] == (True,)):
                self.sync("a copy across devices")
        elif name not in NO_KERNEL:
            self.launches.append(Launch(name, bytes_moved(name, inputs, outputs)))
        for tensor in outputs:
            if tensor.is_cuda:
                self._allocate(tensor.untyped_storage())
        return result

    def launch_triton(self, kernel, *arguments, grid, warmup, **options):
        from model.backends.triton.compiler import Launch as Variant

        assert min(grid) > 0 and max([*grid[1:], 1]) < 2**16
        named = dict(zip(kernel.arg_names, arguments, strict=True))
        for name, value in named.items():
            for tensor in tensors_in([value]):
                assert tensor.is_cuda != (name == "host"), name  # only `_fetch` crosses the bus
                assert tensor.is_contiguous() or name == "y", name
        self.variants.add(variant := Variant.of(kernel, arguments, options))
        sizes = {key: sum(t.nbytes for t in tensors_in([value])) for key, value in named.items()}
        plain = {key: sizes[key] or value for key, value in named.items()}
        name = kernel.fn.__name__
        read, written = self._triton_bytes(name, named, sizes)
        self.launches.append(Launch(name, read + written, written, plain, grid, variant))

    def _triton_bytes(self, name, named, sizes):
        """Return the bytes that it reads and that it writes. Each tensor counts once for each."""
        sizes = sizes | {"tables": 0, "partial_sums": 0}  # which stay in L2, where they are used
        if "cache" in named:
            pages = self.keys if name == "_attention" else len(named["qkv"])
            sizes["cache"] = sizes["cache"] // named["pages"] * pages
            sizes |= {"tables": 8 * pages, "cos_sin": 4 * len(named["qkv"]) * named["SIZE"]}
        if name == "_choose":  # which reads a block or two of each row
            sizes["logits"] = sizes["logits"] * 2 * named["BLOCK"] // named["SIZE"]
        outputs = {"y", "out", "rounded", "routes", "table"}
        in_place = {"residual"}
        if name == "_rope":
            outputs = {"cache"}
            in_place = {"qkv"}
        if named.get("epilogue") == 1:  # which adds to y
            outputs = outputs - {"y"}
            in_place = {"y"}
        read = sum(size for key, size in sizes.items() if key not in outputs)
        return read, sum(sizes.get(key, 0) for key in outputs | in_place)

    def _allocate(self, storage):
        if (key := storage._cdata) in self._storages:
            return
        self._storages.add(key)
        self._count(storage.nbytes(), self.is_capturing)
        weakref.finalize(storage, self._free, key, storage.nbytes(), self.is_capturing)
        if self.reserved > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.most_allocated = max(self.most_allocated, self.allocated)
        self.most_reserved = max(self.most_reserved, self.reserved)

    def _free(self, key, size, in_graph):
        self._storages.remove(key)
        self._count(-size, in_graph)

    def _count(self, size, in_graph):
        self.allocated += size
        self.in_graphs += size * in_graph
        self.graph_pool = max(self.graph_pool, self.in_graphs)


def _cuda_functions(audit, capability):
    class Stream:
        def __init__(self):
            audit.streams += 1

        def wait_stream(self, other):
            pass

    class Graph:
        def capture_begin(self, pool):
            audit.is_capturing, self.first = True, len(audit.launches)

        def capture_end(self):
            audit.is_capturing, self.launches = False, audit.launches[self.first :]

        def replay(self):
            audit.launches += self.launches
            audit.replays += 1
            audit.replayed += len(self.launches)

    return {
        "Stream": Stream,
        "CUDAGraph": Graph,
        "synchronize": lambda: None,
        "graph_pool_handle": object,
        "stream": lambda _: nullcontext(),
        "current_stream": lambda: Stream.__new__(Stream),
        "set_device": lambda _: None,
        "get_device_properties": lambda _: SimpleNamespace(
            name="fake",
            multi_processor_count=PROCESSORS.get(capability, 128),
            major=capability[0],
            minor=capability[1],
            L2_cache_size=2**22,
            shared_memory_per_block_optin=1024 * SHARED_KIB[10 * capability[0] + capability[1]],
        ),
        "is_bf16_supported": lambda **_: capability >= (8, 0),
        "mem_get_info": lambda _: (audit.capacity - audit.reserved, audit.capacity),
        "memory_allocated": lambda _: audit.allocated,
        "max_memory_allocated": lambda _: audit.most_allocated,
        "reset_peak_memory_stats": lambda _: setattr(audit, "most_allocated", audit.allocated),
    }


@contextmanager
def fake_cuda(free_bytes, capability=(8, 9)):
    register_guard()
    graphs._capture_stream_and_pool.cache_clear()
    hadamard.cache_clear()
    level_tensor.cache_clear()
    audit = Audit(free_bytes)
    generator = torch.Generator
    mode = FakeTensorMode(allow_non_fake_inputs=True)  # first: it needs the real Generator

    def tolist(tensor):
        if tensor.is_cuda:
            audit.sync("tolist")
        return np.zeros(tensor.shape).tolist()

    def unique_consecutive(chosen, return_counts):
        """Routing depends on values, so say that all rows chose one expert."""
        audit.sync("unique_consecutive")
        return np.zeros(1, int), np.array([len(chosen)])

    def pin_memory(tensor):
        copy = tensor.clone()
        copy.is_fake_pinned = True
        return copy

    def launch(kernel, *arguments, **options):
        audit.launch_triton(kernel, *arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", pin_memory))
        stack.enter_context(
            mock.patch.object(torch.Tensor, "unique_consecutive", unique_consecutive)
        )
        stack.enter_context(
            mock.patch.object(
                pinned, "_allocate", lambda size: torch.empty(size, dtype=torch.uint8)
            )
        )
        if find_spec("triton"):
            stack.enter_context(mock.patch("triton.runtime.jit.JITFunction.run", launch))
        stack.enter_context(mock.patch.multiple(torch.cuda, **_cuda_functions(audit, capability)))
        stack.enter_context(mock.patch("torch.backends.cuda.is_built", lambda: True))
        stack.enter_context(mock.patch("torch.Generator", lambda device="cpu": generator()))
        stack.enter_context(mock.patch.object(FakeTensor, "tolist", tolist))
        with mode, audit:
            yield audit
