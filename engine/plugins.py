"""Registration of decoding rules by plugins, which are Python files. See docs/plugins.md."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from engine.messages import RuleInfo

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_TOP_LOGPROBS = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class BlockView:
    """What a rule sees of the block at one step. Positions count from the start of the block."""

    masked: list[int]  # in ascending order
    tokens: list[int | None]  # with None for each mask
    # Keyed by position: every mask and, with `revises`, every other position that may still change.
    candidates: Mapping[int, int]
    confidence: Mapping[int, float]
    entropy: Mapping[int, float]
    top_logprobs: Mapping[int, tuple[tuple[int, float], ...]]
    step: int  # how many steps this block has had
    offset: int  # where the block starts in the reply
    seed: int
    state: dict[Any, Any]  # scratch space for the rule, kept for the whole request


@dataclass(frozen=True)
class RegisteredRule:
    function: Callable[..., Any]
    info: RuleInfo
    is_pure: bool
    revises: bool
    top_logprobs: int
    max_steps: int | None


RULES: dict[str, RegisteredRule] = {}


def register_rule(
    name: str,
    *,
    pure: bool = False,
    revises: bool = False,
    top_logprobs: int = 0,
    max_steps: int | None = None,
) -> Callable[[Function], Function]:
    """Register a function that takes a `BlockView` and decides what a denoising step commits.

    `pure` promises that the result depends only on the arguments, which allows self-speculation.
    `revises` lets the rule change or remask a token that it has written. `top_logprobs` is the
    number of top logprobs that the rule reads per position. `max_steps` limits the steps of one
    block.
    """
    if not isinstance(name, str) or not name:
        raise TypeError('give the rule a name, as in @register_rule("my_rule")')
    if not 0 <= top_logprobs <= MAX_TOP_LOGPROBS:
        raise ValueError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}")

    def register(function: Function) -> Function:
        if name in RULES:
            raise ValueError(f"there is already a rule named {name!r}")
        RULES[name] = RegisteredRule(
            function,
            info=_describe(function),
            is_pure=pure,
            revises=revises,
            top_logprobs=top_logprobs,
            max_steps=max_steps,
        )
        return function

    return register


def _describe(function: Callable[..., Any]) -> RuleInfo:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise TypeError("a rule takes the block as its first argument")
    named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return RuleInfo(
        # The parent never imports a plugin, so only plain values can be reported to it.
        parameters={
            param.name: param.default if type(param.default) in (bool, int, float, str) else None
            for param in named
        },
        required=tuple(param.name for param in named if param.default is param.empty),
        takes_any=parameters[-1].kind is inspect.Parameter.VAR_KEYWORD,
        source_hash=_source_hash(function),
    )


def _source_hash(function: Callable[..., Any]) -> str:
    file = getattr(inspect.getmodule(function), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file else ""
