"""The worker's scheduler without a process, and jobs for it."""

import functools

from engine import SamplingParams
from engine.constraints.vocabulary import Vocabulary
from engine.messages import Failed, Heartbeat, Job, ModelInfo, Scored, Tick
from engine.params.fields import DECODING_FIELDS, Decoding
from engine.params.options import EngineOptions
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.factory import LaneFactory
from engine.worker.lanes.rules import Block
from engine.worker.methods import method_of
from engine.worker.pages import PageManager
from engine.worker.scheduler import Scheduler
from engine.worker.speculation.controller import FixedController
from engine.worker.windows import WindowManager
from model.families.family import Family
from model.spans import Prediction, window_capacity
from tests.support.fixtures import ALL_IDS, DEMO, END, MASK


def job(prompt, max_tokens=8, block_length=4, steps=None, key=0, length=None, room=None, **more):
    steps_per_block = (steps or max_tokens) * block_length // max_tokens
    fields = {name: more.pop(name) for name in more.keys() & DECODING_FIELDS}
    decoding = Decoding(steps=steps, **fields)
    return Job(
        key,
        tuple(prompt),
        decoding,
        max_tokens=max_tokens,
        length=length or max_tokens,
        room=room or length or max_tokens,
        block_length=block_length,
        steps_per_block=steps_per_block,
        **more,
    )


def masked_block(length):
    every = tuple(range(length))
    return Block(0, (MASK,) * length, writable=every, masked=every, wanted=every, settled=0)


def model_info(method=None, vocab_size=799, context=4096, stop_ids=(END,), **more):
    method = method or method_of(Family("scripted", None), MASK)
    return ModelInfo(
        name=method.family.name,
        folder=None,
        device="cpu",
        dtype="float32",
        context=context,
        vocab_size=vocab_size,
        mask_id=method.mask_id,
        stop_ids=stop_ids,
        cache_tokens=context,
        method=method.info,
        defaults=method.family.defaults,
        **more,
    )


@functools.cache
def demo_vocabulary():
    """All the tiny models have the demo's tokenizer."""
    return Vocabulary(Tokenizer(DEMO).spelling, 799)


def constraint(schema_or_regex):
    name = "regex" if isinstance(schema_or_regex, str) else "json_schema"
    params = SamplingParams(prompt=[9], **{name: schema_or_regex})
    return _demo_prompter().encode(params, Decoding(max_tokens=1)).constraint


@functools.cache
def _demo_prompter():
    return Prompter(Tokenizer(DEMO), 799)


class Loop:
    """The worker's scheduler in this process, keeping what it reports."""

    def __init__(
        self,
        runner,
        jobs=(),
        cache_tokens=4096,
        max_batch=16,
        token_budget=4096,
        controller=None,
        proposer=None,
        make_lane=None,
        max_idle=None,
        vocabulary=None,
    ):
        family = getattr(runner, "family", Family("scripted", None))
        mask = None if family.mask is None and family.attention == "causal" else MASK
        self.canvases = {}
        self.nfe = {}
        self.cached = {}
        self.failures = {}
        self.finished = []
        self.rounds = {}
        self.scores = {}
        self.reports = {}
        if not vocabulary and any(getattr(each, "constraint", None) for each in jobs):
            vocabulary = demo_vocabulary()
        shape = runner.network.architecture if hasattr(runner, "network") else None
        size = shape.window if shape else 0
        windows = WindowManager(window_capacity(cache_tokens, size), size) if size else None
        self.scheduler = Scheduler(
            runner,
            make_lane or LaneFactory(method_of(family, mask), proposer and ALL_IDS, vocabulary),
            self._receive,
            pages=PageManager(cache_tokens, max_idle, windows),
            max_batch=max_batch,
            token_budget=token_budget,
            controller=controller or FixedController(0),
            proposer=proposer,
        )
        for each in jobs:
            self.add(each)

    def add(self, job):
        self.scheduler.add(job)

    def run(self, failing=()):
        """Run until all have ended. Just the keys in `failing` may fail, and they must."""
        for _ in range(20_000):
            if self.scheduler.idle:
                assert self.scheduler.pages.used == 0
                assert sorted(self.failures) == sorted(failing), self.failures
                return self
            self.scheduler.step()
        raise AssertionError("decoding never ended")

    def _receive(self, report):
        for event in report.events if isinstance(report, Tick) else ():
            if isinstance(event, Failed):
                self.failures[event.key] = event.cause
                continue
            if isinstance(event, Scored):
                self.scores.setdefault(event.key, []).append(event.estimate)
                continue
            self.reports.setdefault(event.key, []).append(event)
            self.rounds.setdefault(event.key, []).extend(event.rounds)
            self.canvases.setdefault(event.key, [])[event.offset :] = event.tokens
            self.nfe[event.key] = event.nfe
            self.cached[event.key] = event.cached_tokens
            if event.finished:
                self.finished.append(event.key)


def decode(runner, job, **options):
    return Loop(runner, [job], **options).run().canvases[job.key]


class Scripted:
    """A model whose prediction depends on the position alone."""

    def __init__(self, predict):
        self.predict = predict
        self.seen = []

    def run(self, spans):
        self.seen += spans
        return [[Prediction(*self.predict(at)) for at in span.wanted] for span in spans]

    def check_device(self):
        pass


def random_request(rng):
    block = rng.choice([2, 8, 16, 32])
    blocks = rng.randint(1, 3)
    return {
        "prompt": [rng.randrange(799) for _ in range(rng.choice([1, 9, 40, 200]))],
        "max_tokens": block * blocks,
        "block_length": block,
        "steps": blocks * rng.randint(1, block),
        "cache": rng.choice(["none", "prefix", "dual", "dual"]),
        "threshold": rng.choice([None, None, 0.6]),
        "temperature": rng.choice([0, 0.8]),
        "top_p": rng.choice([1, 0.9]),
        "remasking": rng.choice(["low_confidence", "low_confidence", "random"]),
        "suffix_window": rng.choice([None, 4]),
        "seed": rng.randrange(2**40),
    }


def random_jobs(rng, count=5):
    opening = [rng.randrange(6, 799) for _ in range(9)]
    return [
        job(
            opening[: rng.choice([0, 9])]
            + [rng.choice([MASK, 8, 9, 10]) for _ in range(rng.randint(1, 20))],
            rng.randint(1, 40),
            1,
            key=key,
            seed=key,
            stop_ids=(449,),
            max_nfe=rng.choice([None, None, 9]),
            **rng.choice(
                [{}, {"temperature": 0.7}, {"temperature": 1.2, "top_k": 5, "top_p": 0.9}]
            ),
        )
        for key in range(count)
    ]


def start_up(model, draft, **more):
    from engine.worker.startup import Startup

    options = EngineOptions(model=model, draft=draft, device="cpu", cache_tokens=4096, **more)
    return Startup(options, None, lambda _: None, Heartbeat()).load()
