"""Split the memory left after loading the weights between the KV cache and activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from model.errors import NotEnoughMemory
from model.kv_cache import KVCache
from model.networks.decoder import Decoder
from model.runtime import hardware
from model.runtime.footprint import GPU_RESERVE, MAX_ROWS, MIN_ROWS, Footprint
from model.runtime.plan import Plan
from model.runtime.runner import BYTES_PER_HOST_LOGIT, MAX_HOST_LOGITS, DecoderRunner
from model.sizes import as_size
from model.spans import BLANK_PAGE, Grid, Sampling, Span


class Budget(NamedTuple):
    cache_tokens: int
    rows: int  # the most rows in one pass


def cpu_rows_per_pass(parameters: int) -> int:
    """Return the rows per pass on a CPU: enough for throughput, few enough to abort quickly."""
    return min(MAX_ROWS, max(256, 4 * 10**11 // parameters))


def make_budget(network: Decoder, plans: Sequence[Plan], requests: int) -> Budget:
    """Choose the KV cache size and the rows per pass.

    `plans` holds the network's plan, then any drafter's. A drafter's cache has as many pages.
    """
    plan = plans[0]
    arch = network.architecture
    footprints = [Footprint(model_plan) for model_plan in plans]
    target = footprints[0]
    taps = sum(len(p.architecture.drafts.taps) for p in plans if p.architecture.drafts)
    token_bytes = sum(footprint.token_bytes for footprint in footprints)
    token_bytes += taps * arch.width * plan.dtype.itemsize
    if plan.device.type == "cuda":
        used = max(_profile(network, plan), target.image_bytes) + GPU_RESERVE
        used += sum(
            footprint.graph_bytes + footprint.logit_bytes + footprint.window_bytes
            for footprint in footprints
        )
        spare = hardware.free_bytes(plan.device) - used
        # A diffusion request runs its whole canvas in one pass, so a larger cache needs more rows.
        max_tokens = max(
            (spare + MIN_ROWS * target.row_bytes) // (token_bytes + target.row_bytes),
            (spare - (target.max_rows - MIN_ROWS) * target.row_bytes) // token_bytes,
        )
        max_tokens = max(0, min(max_tokens, spare // token_bytes))
        rows = min(max(max_tokens, MIN_ROWS), target.max_rows)
    else:
        max_tokens = max(0, hardware.free_bytes(plan.device) - target.window_bytes) // token_bytes
        rows = cpu_rows_per_pass(arch.sizes.total())

    if max_tokens == 0:
        raise NotEnoughMemory(
            "not enough memory: the weights leave no room for a KV cache. Free some"
        )
    if (wanted := plan.cache_tokens or 0) > max_tokens:
        raise NotEnoughMemory(
            f"not enough memory: --cache-tokens {wanted} needs "
            f"{as_size(wanted * token_bytes)}, but the weights leave room for {max_tokens} tokens. "
            "Lower it, or free some"
        )
    # Leave half to the rest of the machine, but on a GPU first reserve enough for one long request.
    min_tokens = min(max_tokens, target.long_request_tokens) if plan.device.type == "cuda" else 1
    default_tokens = min(max(max_tokens // 2, min_tokens), requests * arch.context)
    return Budget(plan.cache_tokens or default_tokens, rows)


def _profile(network: Decoder, plan: Plan) -> int:
    """Return the peak memory of a worst-case pass of up to `MIN_ROWS` rows."""
    arch = network.architecture
    cache = KVCache(arch, 0, network.dtype, network.device)
    runner = DecoderRunner(network, cache, logit_rows=plan.logit_rows)
    rows = min(MIN_ROWS, arch.context)
    sampling = Sampling(temperature=1.0, top_p=0.9, uncertainty="entropy")
    pages = [BLANK_PAGE] * min(MAX_ROWS, arch.context)
    span = Span(
        [0] * rows,
        start=0,
        wanted=range(rows),
        pages=pages,
        grid=Grid(1),
        sampling=sampling,
        is_context=True,
    )
    peak = hardware.peak_bytes(network.device, lambda: runner.run([span]))
    # Constrained decoding samples with this much.
    return max(peak, MAX_HOST_LOGITS * BYTES_PER_HOST_LOGIT)
