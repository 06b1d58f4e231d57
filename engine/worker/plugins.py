"""Load plugins in the worker, and adapt their functions to the `Rule` interface."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import operator
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from engine.canvas import OPEN
from engine.errors import RuleError
from engine.messages import Job, RuleInfo
from engine.plugins import RULES, BlockView
from engine.worker.lanes.rules import Block, Predictions, Rule, Unmask, commit
from model.errors import LoadError
from model.spans import Span

# Unless a rule sets `max_steps`, a block's step limit is the larger of these two.
MAX_STEPS = 256
MAX_STEPS_PER_POSITION = 8


def load_plugins(sources: Sequence[str]) -> dict[str, RuleInfo]:
    """Import each file or module, and describe the rules that they have registered."""
    for number, source in enumerate(dict.fromkeys(sources)):
        known = len(RULES)
        try:
            _import(source, f"unmask_plugin_{number}")
        except (Exception, SystemExit) as error:
            raise LoadError(f"the plugin {source} cannot be loaded: {_describe(error)}") from error
        if len(RULES) == known:
            raise LoadError(f"the plugin {source} registers no rule. Use @register_rule")
    return {name: rule.info for name, rule in RULES.items()}


def _import(source: str, module_name: str) -> None:
    if not source.endswith(".py"):
        importlib.import_module(source)
        return
    spec = importlib.util.spec_from_file_location(module_name, Path(source).expanduser())
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    spec.loader.exec_module(module)


def _describe(error: BaseException) -> str:
    """Format an exception with the file and line of its first stack frame inside the plugin."""
    frames = traceback.extract_tb(error.__traceback__)
    internal = (str(Path(__file__).parents[1]), "<frozen", str(Path(importlib.__file__).parent))
    origin = next((frame for frame in frames if not frame.filename.startswith(internal)), None)
    location = f" ({Path(origin.filename).name}, line {origin.lineno})" if origin else ""
    return f"{type(error).__name__}: {error}{location}"


class _Undeclared(dict[Any, Any]):
    """A placeholder that raises when a rule uses a `BlockView` field that it did not declare."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(self._advice)

    __getitem__ = __setitem__ = __iter__ = get = setdefault = items = values = _refuse
    update = _refuse  # type: ignore[assignment]


_NO_STATE = _Undeclared("a pure rule may run on guesses, so it cannot use block.state")
_NO_TOP_LOGPROBS = _Undeclared("to read block.top_logprobs, register with top_logprobs=N")


class PluginRule(Rule):
    uncertainty = "entropy"

    def __init__(self, job: Job, builtin: Unmask, mask_id: int) -> None:
        """`builtin` is the built-in rule, which handles what this model requires of every step."""
        self._name = str(job.decoding.rule)
        self._registered = RULES[self._name]
        self._job = job
        self._builtin = builtin
        self._mask_id = mask_id
        self._params = copy.deepcopy(job.decoding.rule_params or {})
        self._state = _NO_STATE if self._registered.is_pure else {}
        self._max_steps = self._registered.max_steps or max(
            MAX_STEPS, MAX_STEPS_PER_POSITION * job.block_length
        )
        self.can_speculate = self._registered.is_pure
        self.revises = self._registered.revises

    def open(self, block: Block, step: int) -> Block:
        return block if self.revises else self._builtin.open(block, step)

    def prepare(self, span: Span, block: Block) -> None:
        if self._registered.top_logprobs:
            span.top_logprobs = max(span.top_logprobs or 0, self._registered.top_logprobs)

    def step(self, block: Block, predictions: Predictions, step: int) -> Block:
        if self._builtin.first_alone and not block.steps:
            first = block.masked[0]
            return self.open(commit(block, {first: predictions[first].token}), step)
        if block.steps >= self._max_steps:
            self._fail(f"has not finished a block in {self._max_steps} steps")
        view = self._view(block, predictions)
        try:
            result = self._registered.function(view, **self._params)
            if result is not None and not isinstance(result, Mapping):
                result = list(result)  # exhaust a generator here, so that its errors are caught
        except (Exception, SystemExit) as error:
            raise RuleError(f"the rule {self._name} raised {_describe(error)}") from error
        writes = self._writes(block, predictions, result)
        if self.revises:
            return self._revised(block, writes)
        chosen = {position: token for position, token in writes.items() if token != OPEN}
        return self.open(commit(block, chosen), step)

    def _changeable(self, block: Block) -> list[int]:
        masked = set(block.masked)
        return [position for position in block.wanted if self.revises or position in masked]

    def _view(self, block: Block, predictions: Predictions) -> BlockView:
        shown = block.shown
        by_index = {at - block.start: predictions[at] for at in self._changeable(block)}
        top_logprobs: Mapping[int, Any] = _NO_TOP_LOGPROBS
        if count := self._registered.top_logprobs:
            top_logprobs = {
                index: prediction.top_logprobs[:count] for index, prediction in by_index.items()
            }
        return BlockView(
            masked=[index for index in by_index if shown[index] == OPEN],
            tokens=[None if token == OPEN else token for token in shown],
            candidates={index: prediction.token for index, prediction in by_index.items()},
            confidence={index: prediction.confidence for index, prediction in by_index.items()},
            entropy={index: prediction.uncertainty for index, prediction in by_index.items()},
            top_logprobs=top_logprobs,
            step=block.steps,
            offset=block.start - len(self._job.prompt),
            seed=self._job.decoding.seed,
            state=self._state,
        )

    def _writes(self, block: Block, predictions: Predictions, result: Any) -> dict[int, int]:
        """Validate the rule's return value, and return its tokens by canvas position."""
        if result is None:
            self._fail("returned None. Return the positions to commit, or a dict of tokens")
        changeable = set(self._changeable(block))
        writes = {}
        for index in result:
            position = block.start + self._as_integer(index, "a position")
            if position in block.writable and position not in changeable and not self.revises:
                problem = f"returned the position {index}, which is not in block.masked"
                self._fail(f"{problem}. To change a written token, register with revises=True")
            if position not in changeable:
                self._fail(f"returned the position {index}, which is not in block.candidates")
            if isinstance(result, Mapping):
                writes[position] = self._checked_token(result[index])
            else:
                writes[position] = predictions[position].token
        return writes

    def _checked_token(self, value: Any) -> int:
        if value is None:
            return OPEN
        token = self._as_integer(value, "a token id")
        if not 0 <= token < self._job.vocab_size or token == self._mask_id:
            self._fail(f"returned {token}, which is not a token that can be written")
        return token

    def _as_integer(self, value: Any, what: str) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            self._fail(f"returned {value!r:.40} where {what} was expected")
        return operator.index(value)

    def _revised(self, block: Block, writes: Mapping[int, int]) -> Block:
        """Apply a revising rule's writes. The block ends on a step with no masks and no changes."""
        shown = tuple([writes.get(at, token) for at, token in enumerate(block.shown, block.start)])
        if not block.masked and shown == block.shown:
            return block._replace(wanted=(), settled=block.stop)
        return block._replace(
            tokens=tuple([self._mask_id if token == OPEN else token for token in shown]),
            masked=tuple([at for at, token in enumerate(shown, block.start) if token == OPEN]),
            wanted=block.unsettled,
            steps=block.steps + 1,
        )

    def _fail(self, problem: str) -> NoReturn:
        raise RuleError(f"the rule {self._name} {problem}")
