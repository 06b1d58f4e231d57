"""Compiles the kernels of dry runs for a GPU that is not here, just as a launch would.

    python -m tests.support.compile_ahead 89 '{"quantize": "int4", "layers": 2}' ...

Each further argument has the settings of a dry run. It prints a line of JSON for each kernel, with
its use of the card and the instructions of its main loops.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

from tests.support.dry_run import dry_run  # first, since it turns the interpreter off

# isort: split
import model.backends.triton  # noqa: F401 (it sets Triton's variables)

# isort: split
import triton

from model.backends.triton.compiler import StubDriver, compile_all

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,6})\*/\s+(?:@!?U?P\w+ )?([A-Z0-9_]+)([^;]*);")


def disassemble(kernel, flag="-sass"):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def main_loops(sass):
    """Count by name the instructions of each loop that multiplies and holds no other such loop."""
    lines = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(sass)]
    jumps = [
        (int(target[1], 16), at)
        for at, name, rest in lines
        if name == "BRA" and (target := re.search(r"0x([0-9a-f]+)", rest))
    ]
    multiplies = [at for at, name, _ in lines if "MMA" in name]
    loops = [(a, b) for a, b in jumps if any(a <= at <= b for at in multiplies)]
    inner = [
        (a, b) for a, b in loops if not any(a <= c and d <= b and d - c < b - a for c, d in loops)
    ]
    return [Counter(name for at, name, _ in lines if a <= at <= b) for a, b in inner]


def describe(variant):
    kernel = variant.compile()
    function = getattr(sys.modules[variant.module], variant.name)
    named = dict(zip(function.arg_names, variant.arguments, strict=True))
    sass = disassemble(kernel)
    return {
        "name": variant.name,
        "constants": {p.name: named[p.name] for p in function.params if p.is_constexpr},
        "rounds": named.get("x_scales") is not None,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "instructions": len(_INSTRUCTION.findall(sass)),
        "loops": main_loops(sass),
    }


def _plain(value):
    return {k: v for k, v in vars(value).items() if not isinstance(v, frozenset)}


def print_description(variant, **more):
    print(json.dumps(describe(variant) | more, default=_plain), flush=True)


def use_card(capability):
    triton.runtime.driver.set_active(StubDriver(capability))


if __name__ == "__main__":
    capability = int(sys.argv[1])
    variants = {}
    for settings in map(json.loads, sys.argv[2:]):
        outcome = dry_run(
            capability=divmod(capability, 10), few_graphs=True, variants=variants, **settings
        )
        assert not outcome["compiled_while_serving"]
    # As at start-up, other processes compile them, and this one must then find them in the cache.
    compile_all(variants, divmod(capability, 10), 2, lambda *_: None)
    were_cached = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: were_cached.append(cache_hit)
    use_card(capability)
    for variant in variants:
        print_description(variant)
    assert were_cached and all(were_cached)
