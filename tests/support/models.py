"""Models that run in the test's own process."""

import torch

from model.reducer import Reducer, Row
from model.spans import Prediction, Sampling
from tests.support.fixtures import MASK


def load_runner(
    folder,
    dtype="float32",
    device="cpu",
    banned=(MASK,),
    capture=None,
    step_rows=32,
    taps=(),
    **options,
):
    from model.checkpoint import Checkpoint
    from model.loader import load_transformer
    from model.plan import make_plan
    from model.runner import DecoderRunner

    checkpoint = Checkpoint(folder)
    plan = make_plan(
        "test",
        checkpoint.architecture,
        checkpoint.is_bfloat16,
        torch.device(device),
        dtype,
        **options,
    )
    runner = DecoderRunner(
        load_transformer(checkpoint, plan),
        4096,
        banned,
        capture=capture,
        step_shapes=step_rows if isinstance(step_rows, dict) else {step_rows: 32},
        taps=taps,
    )
    runner.family = checkpoint.family
    runner.pool.fill_(float("nan"))  # so that reading a slot that was never written shows
    return runner


def reduce(logits, banned=(), step=0, **sampling):
    rows = [Row(Sampling(**sampling), position, step) for position in range(len(logits))]
    reduced = Reducer(banned, torch.device("cpu"))(logits.clone(), rows)
    return [Prediction(int(token), *rest) for token, *rest in reduced.tolist()]


def static_output(forward):
    """As a graph does: every replay overwrites the one output."""
    output = forward()
    return lambda: output.copy_(forward())


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()
