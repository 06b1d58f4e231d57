"""The budget divides the memory that the weights leave between the cache and a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from model.errors import LoadError
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.runtime import hardware
from model.runtime.plan import GPU_RESERVE, LEAST_ROWS, MOST_ROWS, Plan
from model.runtime.runner import BYTES_FOR_A_HOST_LOGIT, HOST_LOGITS, DecoderRunner
from model.sizes import as_size
from model.spans import BLANK_PAGE, Grid, Sampling, Span


class Budget(NamedTuple):
    cache_tokens: int
    rows: int  # in one pass


def rows_on_a_cpu(parameters: int) -> int:
    """Give enough rows to keep the arithmetic busy, yet few enough that aborts are seen soon."""
    return min(MOST_ROWS, max(256, 4 * 10**11 // parameters))


def make_budget(network: Decoder, plans: Sequence[Plan], requests: int) -> Budget:
    """`plans` has the network's own, then a drafter's, whose cache has as many pages."""
    plan, shape = plans[0], network.architecture
    taps = sum(len(p.architecture.drafts.taps) for p in plans if p.architecture.drafts)
    token_bytes = sum(p.token_bytes for p in plans) + taps * shape.width * plan.dtype.itemsize
    if plan.device.type == "cuda":
        used = _profile(network, plan) + GPU_RESERVE
        used += sum(each.graph_bytes + each.logit_bytes + each.window_bytes for each in plans)
        spare = hardware.free_bytes(plan.device) - used
        # A diffusion request runs its whole canvas in one pass, so a larger cache needs more rows.
        room = max(
            (spare + LEAST_ROWS * plan.row_bytes) // (token_bytes + plan.row_bytes),
            (spare - (plan.most_rows - LEAST_ROWS) * plan.row_bytes) // token_bytes,
        )
        room = max(0, min(room, spare // token_bytes))
        rows = min(max(room, LEAST_ROWS), plan.most_rows)
    else:
        room = max(0, hardware.free_bytes(plan.device) - plan.window_bytes) // token_bytes
        rows = rows_on_a_cpu(shape.sizes.total())

    if (wanted := plan.cache_tokens or 1) > room:
        raise LoadError(
            f"not enough memory: --cache-tokens {wanted} needs "
            f"{as_size(wanted * token_bytes)}, but the weights leave room for {room} tokens. "
            "Lower it, or free some"
        )
    # Half is left to the rest of the machine. A GPU first takes enough for one long request.
    least = min(room, plan.long_request) if plan.device.type == "cuda" else 1
    return Budget(plan.cache_tokens or min(max(room // 2, least), requests * shape.context), rows)


def _profile(network: Decoder, plan: Plan) -> int:
    """Give the peak memory of a pass that is as costly as one of its size can be."""
    shape = network.architecture
    cache = KVCache(shape, 0, network.dtype, network.device)
    runner = DecoderRunner(network, cache, logit_rows=plan.logit_rows)
    rows, sampling = min(LEAST_ROWS, shape.context), Sampling(1.0, 0.9, uncertainty="entropy")
    pages = [BLANK_PAGE] * min(MOST_ROWS, shape.context)
    span = Span([0] * rows, 0, range(rows), pages, grid=Grid(1), sampling=sampling)
    peak = hardware.peak_bytes(network.device, lambda: runner.run([span]))
    return max(peak, HOST_LOGITS * BYTES_FOR_A_HOST_LOGIT)  # which a constraint's sampling takes
