"""A tracker checks a reply token by token, and can roll back to a point that can be completed.

Its slow methods are generators that return their result. They yield wherever the worker may pause
them to run a forward pass for other requests.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence
from enum import Enum, auto
from typing import TypeVar

from engine.constraints.checker import Checker
from engine.constraints.grammar import Constraint
from engine.constraints.vocabulary import Vocabulary

Result = TypeVar("Result")
Pausable = Generator[None, None, Result]

_TOKENS_BETWEEN_PAUSES = 16
# A stream searches for an ending after every token if a search costs less than this much work.
# Costlier searches run proportionally less often.
_SEARCH_WORK_PER_TOKEN = 200


class Verdict(Enum):
    ACCEPTED = auto()
    REJECTED = auto()
    STOPPED = auto()  # at a stop token, with the reply complete
    INTERRUPTED = auto()  # at one of the request's own stop tokens, which is ordinary text
    SURPLUS = auto()  # at the start of a tool call beyond the number allowed


class Tracker:
    def __init__(
        self, constraint: Constraint, vocabulary: Vocabulary, stop_ids: Collection[int]
    ) -> None:
        self.constraint = constraint
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        self.tokens: list[int] = []  # the accepted tokens
        self.safe = 0  # how many of them will never be rolled back
        self._states = [constraint.checker()]  # before each token, and after the last
        self._context = self._states[0].context
        self._steered_from: int | None = None  # the position at which steering began
        self._last_ending: tuple[int, bytes] | None = None  # (position, ending) last found
        self._next_search = 0

    @property
    def state(self) -> Checker:
        return self._states[-1]

    @property
    def is_steered(self) -> bool:
        return self._steered_from is not None

    def begin_steering(self) -> None:
        if self._steered_from is None:
            self._steered_from = len(self.tokens)

    def after(self, token: int) -> Checker | None:
        """Return the state after `token`, or None if it is invalid. It must not be a stop token."""
        spelling = self.vocabulary.spelling(token, self.constraint.marks)
        self._context.is_steered = self.is_steered
        if spelling:
            return self.state.feed(spelling)
        is_text = self.state.is_free or (self.constraint.is_free and self.state.is_complete)
        return self.state if is_text else None

    def follow(self, tokens: Sequence[int]) -> Pausable[Verdict]:
        """Append tokens until one is not accepted, and return the verdict."""
        for count, token in enumerate(tokens, 1):
            if token in self.stop_ids:
                if self.state.is_complete:
                    return Verdict.STOPPED
                is_text = self.vocabulary.spelling(token, self.constraint.marks)
                return Verdict.INTERRUPTED if is_text else Verdict.REJECTED
            if not (state := self.after(token)):
                return Verdict.REJECTED
            if state.is_over:
                while not self.state.is_free and len(self.tokens) > self.safe:
                    self._pop_token()
                return Verdict.SURPLUS
            self.tokens.append(token)
            self._states.append(state)
            if state.is_free and self.constraint.is_free:  # any tool call has ended
                self._steered_from = None
            if count % _TOKENS_BETWEEN_PAUSES == 0 or self.is_steered:
                yield
        return Verdict.ACCEPTED

    def ending_after(self, state: Checker, is_closing: bool = False) -> Pausable[bytes | None]:
        self._context.is_closing = is_closing
        for ending in state.endings():
            if ending is not None:
                return ending
            yield
        return None

    def ending(self, is_closing: bool = False) -> Pausable[bytes | None]:
        """Find a text that would complete the reply from here."""
        position = len(self.tokens)
        if self._last_ending and self._last_ending[0] == position and not is_closing:
            return self._last_ending[1]
        # Search in the mode (steered or not) under which the last token was accepted.
        self._context.is_steered = self._steered_from is not None and position > self._steered_from
        ending = yield from self.ending_after(self.state, is_closing)
        if ending is not None:
            self._last_ending = position, ending
        return ending

    def rewind_to_ending(self) -> Pausable[bytes | None]:
        """Roll back until the reply can be completed, and return a text that completes it."""
        while (ending := (yield from self.ending())) is None and len(self.tokens) > self.safe:
            self._pop_token()
        return ending

    def rewind_to_ending_that_fits(self, limit: int) -> Pausable[tuple[int, ...]]:
        """Roll back until the reply can be completed within `limit` tokens. Return the ending."""
        while self.tokens:
            tokens = yield from self._ending_that_fits(limit)
            if tokens is not None:
                return tokens
            self._pop_token()
        return self.constraint.shortest

    def advance_safe(self, limit: int) -> Pausable[None]:
        """Advance `safe` over the tokens that no later output can cause to be rolled back."""
        if not self.constraint.is_closable:  # then only a tool call can be rolled back
            free = (n for n in range(len(self.tokens), self.safe, -1) if self._states[n].is_free)
            self.safe = next(free, self.safe)
            if self.state.is_complete and not self.constraint.is_free:
                self.safe = len(self.tokens)
        elif len(self.tokens) >= self._next_search:
            work = self._context.work
            if (yield from self._ending_that_fits(limit)) is not None:
                self.safe = len(self.tokens)
            cost = self._context.work - work
            self._next_search = len(self.tokens) + min(32, cost // _SEARCH_WORK_PER_TOKEN)

    def _ending_that_fits(self, limit: int) -> Pausable[tuple[int, ...] | None]:
        ending = yield from self.ending(is_closing=True)
        if ending is None:
            return None
        yield from self.vocabulary.load()
        tokens = self.vocabulary.fewest_tokens(ending, self.constraint.marks)
        return tokens if tokens is not None and len(self.tokens) + len(tokens) <= limit else None

    def _pop_token(self) -> None:
        self.tokens.pop()
        self._states.pop()
        if self._last_ending and self._last_ending[0] > len(self.tokens):
            self._last_ending = None
