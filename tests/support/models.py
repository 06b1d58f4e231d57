"""Models that run in the test's own process."""

import torch

from engine.text.tokenizer import Tokenizer
from engine.worker.calibration import calibration_spans
from model.backends.base import Row
from model.backends.torch.sampler import TorchSampler
from model.checkpoint.files import Checkpoint
from model.kv_cache import KVCache
from model.networks import NETWORKS
from model.networks.dflash import DFlash
from model.runtime.graphs import LIMITS
from model.runtime.kernels import Guard, choose_kernels
from model.runtime.loader import load_weights
from model.runtime.plan import Plan, make_plan
from model.runtime.runner import DecoderRunner
from model.spans import FIRST_PAGE, Prediction, Sampling
from tests.support.fixtures import MASK


def load_runner(
    folder,
    dtype="float32",
    device="cpu",
    banned=(MASK,),
    capture=None,
    step_rows=32,
    taps=(),
    target=None,
    cache_tokens=4096,
    calibrated=None,
    **options,
):
    """`options` are fields of `Plan`, and `target` is the runner that a DFlash model drafts for."""
    checkpoint = Checkpoint(folder)
    shape, device = checkpoint.architecture, torch.device(device)
    plan = make_plan("test", Plan(shape, checkpoint.is_16_bit, device, **options), dtype)
    backend = choose_kernels(plan, Guard()).backend
    family, spans = checkpoint.family, ()
    if plan.is_calibrated if calibrated is None else calibrated:
        spans = calibration_spans(Tokenizer(folder, family.mask, family.stop_tokens), family)
    parts = shape, load_weights(checkpoint, plan, backend, calibration_spans=spans), backend
    network = DFlash(*parts, target.network) if target else NETWORKS[shape.network](*parts)
    runner = DecoderRunner(network, KVCache(shape, cache_tokens, plan.dtype, device, taps), banned)
    if capture:
        shapes = step_rows if isinstance(step_rows, dict) else {step_rows: 32}
        runner.capture_graphs(shapes, LIMITS, capture)
    runner.family = family
    for layer in runner.cache.layers:  # so that reading a page that was never written shows
        layer[:, FIRST_PAGE:] = torch.nan
    runner.cache.soft[2 * FIRST_PAGE :] = torch.nan
    return runner


def pages(count, first=0):
    return range(FIRST_PAGE + first, FIRST_PAGE + first + count)


def sample(logits, banned=(), step=0, **sampling):
    rows = [Row(Sampling(**sampling), position, step) for position in range(len(logits))]
    sampled = TorchSampler(banned, torch.device("cpu"))(logits.clone(), rows)
    return [Prediction.of(*row) for row in sampled.tolist()]


def static_output(forward):
    """As a graph does: every replay overwrites the one output."""
    output = forward()

    def replay():
        for kept, fresh in zip(output, forward(), strict=True):
            if kept is not None:
                kept.copy_(fresh)
        return output

    return replay


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()
