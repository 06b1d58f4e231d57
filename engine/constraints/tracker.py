"""A tracker follows a reply's tokens with a checker, and can go back to where the reply could end.

Its long methods are generators. They yield wherever the worker may pause them to run a pass for
other requests, and return their result.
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
# A stream looks for an ending after each token if that takes this much work, or else more seldom.
_SEARCH_WORK_FOR_A_TOKEN = 200


class Verdict(Enum):
    ACCEPTED = auto()
    REJECTED = auto()
    STOPPED = auto()  # at a stop token, with the reply complete
    INTERRUPTED = auto()  # at a stop token of the request's own, which is part of the text
    SURPLUS = auto()  # at the start of one call more than the request allows


class Tracker:
    def __init__(
        self, constraint: Constraint, vocabulary: Vocabulary, stop_ids: Collection[int]
    ) -> None:
        self.constraint = constraint
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        self.tokens: list[int] = []  # that have been accepted
        self.safe = 0  # of those, that will never be taken back
        self._states = [constraint.checker()]  # before each token, and after the last
        self._context = self._states[0].context
        self._steered_from: int | None = None  # the first position that was not the model's own
        self._last_ending: tuple[int, bytes] | None = None  # the last that was found, by position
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
        """Return the state after one more token, which is no stop token."""
        spelling = self.vocabulary.spelling(token, self.constraint.marks)
        self._context.is_steered = self.is_steered
        if spelling:
            return self.state.feed(spelling)
        is_text = self.state.is_free or (self.constraint.is_free and self.state.is_complete)
        return self.state if is_text else None

    def follow(self, tokens: Sequence[int]) -> Pausable[Verdict]:
        """Take tokens for as long as they are accepted."""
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
                    self._drop_a_token()
                return Verdict.SURPLUS
            self.tokens.append(token)
            self._states.append(state)
            if state.is_free and self.constraint.is_free:  # any call is over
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
        # A point is judged as it was when its token was taken.
        self._context.is_steered = self._steered_from is not None and position > self._steered_from
        if (ending := (yield from self.ending_after(self.state, is_closing))) is not None:
            self._last_ending = position, ending
        return ending

    def back_to_an_ending(self) -> Pausable[bytes | None]:
        """Take tokens back until the reply can be completed, and return such an ending."""
        while (ending := (yield from self.ending())) is None and len(self.tokens) > self.safe:
            self._drop_a_token()
        return ending

    def back_to_an_ending_that_fits(self, room: int) -> Pausable[tuple[int, ...]]:
        """Take tokens back until the reply can be completed in `room`, and return its end."""
        while self.tokens:
            if (tokens := (yield from self._ending_that_fits(room))) is not None:
                return tokens
            self._drop_a_token()
        return self.constraint.shortest

    def advance_safe(self, room: int) -> Pausable[None]:
        """Count the tokens so far as safe, if nothing that the model writes next can undo them."""
        if not self.constraint.is_closable:  # so only a call can be taken back
            free = (n for n in range(len(self.tokens), self.safe, -1) if self._states[n].is_free)
            self.safe = next(free, self.safe)
            if self.state.is_complete and not self.constraint.is_free:
                self.safe = len(self.tokens)
        elif len(self.tokens) >= self._next_search:
            work = self._context.work
            if (yield from self._ending_that_fits(room)) is not None:
                self.safe = len(self.tokens)
            cost = self._context.work - work
            self._next_search = len(self.tokens) + min(32, cost // _SEARCH_WORK_FOR_A_TOKEN)

    def _ending_that_fits(self, room: int) -> Pausable[tuple[int, ...] | None]:
        if (ending := (yield from self.ending(is_closing=True))) is None:
            return None
        yield from self.vocabulary.load()
        tokens = self.vocabulary.fewest_tokens(ending, self.constraint.marks)
        return tokens if tokens is not None and len(self.tokens) + len(tokens) <= room else None

    def _drop_a_token(self) -> None:
        self.tokens.pop()
        self._states.pop()
        if self._last_ending and self._last_ending[0] > len(self.tokens):
            self._last_ending = None
