"""Models that run in the test's own process."""

import torch

from engine.text.tokenizer import Tokenizer
from engine.worker.calibration import calibration_spans
from engine.worker.methods import method_of
from model.backends.torch.sampler import RowSampling, TorchSampler
from model.checkpoint.locate import Locator
from model.kv_cache import KVCache
from model.networks import NETWORKS
from model.networks.dflash import DFlash
from model.runtime.choices import Guard
from model.runtime.fitting import make_plan
from model.runtime.kernels import choose_kernels
from model.runtime.loader import load_weights
from model.runtime.plan import Plan
from model.runtime.runner import DecoderRunner
from model.sampling import Head
from model.spans import FIRST_PAGE, Grid, Prediction, Sampling, Span
from tests.support.fixtures import MASK

IDS = list(range(20, 260, 10))


def load_runner(
    folder,
    dtype="float32",
    device="cpu",
    banned=(MASK,),
    capture=None,
    graph_rows=64,
    taps=(),
    target=None,
    cache_tokens=4096,
    calibrated=None,
    loras=(),
    **options,
):
    """`options` are fields of `Plan`, and `target` is the runner that a DFlash model drafts for."""
    checkpoint = Locator().checkpoint(str(folder), loras=[str(each) for each in loras])
    checkpoint.open()
    options = {"quantize": checkpoint.files.saved_format or "none"} | options
    shape = checkpoint.architecture
    device = torch.device(device)
    wanted = Plan(shape, checkpoint.is_16_bit, device, stored=checkpoint.formats, **options)
    plan = make_plan("test", wanted, dtype)
    backend = choose_kernels(plan, Guard()).backend
    family = checkpoint.family
    spans = ()
    if plan.is_calibrated if calibrated is None else calibrated:
        tokenizer = Tokenizer(checkpoint.tokenizer, family.mask, family.stop_tokens)
        spans = calibration_spans(tokenizer, method_of(family, tokenizer.mask_id))
    parts = shape, load_weights(checkpoint, plan, backend, calibration_spans=spans), backend
    network = DFlash(*parts, target.network) if target else NETWORKS[shape.network](*parts)
    cache = KVCache(shape, cache_tokens, plan.dtype, device, taps)
    runner = DecoderRunner(network, cache, banned, logit_rows=plan.logit_rows)
    if checkpoint.tower:
        from model.networks.vision import VisionTower

        runner.tower = VisionTower(checkpoint.tower, plan.tower_dtype, device)
    if capture:
        runner.capture_graphs(graph_rows, capture)
    runner.family = family
    for layer in runner.cache.layers:  # so that reading a page that was never written shows
        layer[:, FIRST_PAGE:] = torch.nan
    runner.cache.step_state[2 * FIRST_PAGE :] = torch.nan
    return runner


def pages(count, first=0):
    return range(FIRST_PAGE + first, FIRST_PAGE + first + count)


def two_steps(runner, prompt, canvas):
    """Return DiffusionGemma's capped logits of a canvas, and again when conditioned on those."""
    table = pages(len(prompt) + len(canvas))
    sampling = Sampling(1.0, schedule_temperature=0.8)
    runner.run(
        [
            Span(
                prompt,
                0,
                [0],
                table[: len(prompt)],
                True,
                Grid(1),
                window_pages=table,
                is_context=True,
            )
        ]
    )
    wanted = range(len(prompt), len(table))
    logits = []
    for step in range(2):
        span = Span(canvas, len(prompt), wanted, table, sampling=sampling, step=step)
        span.window_pages = table
        span.reads_step_state = step > 0
        logits.append(30 * (runner.logits([span]).float().cpu() / 30).tanh())
        runner.run([span])
        runner.run([span])  # which a failed batch does too, and must change nothing
    return logits


def logits_of(model, kernels="torch", **options):
    """Return a model's logits for `IDS`, under the attention that it decodes with."""
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    runner = load_runner(model, device=device, kernels=kernels, cache_tokens=64, **options)
    if runner.family.method == "renoising":
        return two_steps(runner, IDS[:8], IDS[8:])[0]
    grid = Grid(1) if runner.family.method == "causal" else None
    return runner.logits([Span(IDS, 0, range(len(IDS)), grid=grid)]).cpu()


def sample(logits, banned=(), step=0, **sampling):
    rows = [RowSampling(Sampling(**sampling), position, step) for position in range(len(logits))]
    sampler = TorchSampler(Head(logits.shape[1], banned), torch.device("cpu"))
    sampled = sampler.draw(logits.clone(), rows, 0.0).tolist()
    return [Prediction(int(token), *measures, int(draw)) for token, *measures, draw in sampled]


def static_output(work):
    """As a graph does: every replay overwrites the one output."""
    output = work()
    return lambda: output.copy_(work())


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()
