"""Choose a replacement for a token that the checker has rejected."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from engine.constraints.frames import WHITESPACE
from engine.constraints.tracker import Pausable, Tracker
from model.noise import uniform
from model.spans import MIN_TEMPERATURE, Sampling

_MAX_TRIED = 1024  # how many of the likeliest tokens with a valid first byte are checked
_MAX_CANDIDATES = 48  # stop checking once this many are accepted


def choose_token(
    tracker: Tracker, rejected: int, logits: np.ndarray, sampling: Sampling, ending: bytes
) -> Pausable[int | None]:
    """Return a token after which the reply can still be completed, or None.

    First try prefixes of the rejected token, such as `"` for `",`, since that much of it was valid.
    Then sample from the other valid tokens. `ending` is one way to complete the reply from here,
    and its first token is the last resort.
    """
    vocabulary = tracker.vocabulary
    marks = tracker.constraint.marks
    yield from vocabulary.load()
    for token in vocabulary.prefixes_of(vocabulary.spelling(rejected, marks)):
        if token not in marks and (yield from _ending_after(tracker, token, ending)) is not None:
            return token
    candidates = yield from _accepted(tracker, logits)
    for token in _in_sampled_order(candidates, logits, sampling, len(tracker.tokens)):
        if token in tracker.stop_ids:
            return token
        after = yield from _ending_after(tracker, token, ending)
        # If the model wanted to stop, take only a token that brings the end closer. Otherwise it
        # would fill a string with its second choices.
        if after is not None and (rejected not in tracker.stop_ids or len(after) < len(ending)):
            return token
    tokens = vocabulary.fewest_tokens(ending, marks)
    return tokens[0] if tokens and tracker.after(tokens[0]) else None


def _ending_after(tracker: Tracker, token: int, previous_ending: bytes) -> Pausable[bytes | None]:
    """Return a text that completes the reply after `token`, or None if there is none.

    Also return None if the token would only force a listed word to be spelled with Unicode escapes.
    """
    state = tracker.after(token)
    ending = (yield from tracker.ending_after(state)) if state else None
    spelling = tracker.vocabulary.spelling(token, tracker.constraint.marks)
    if ending is None or (b"\\u" in spelling + ending and b"\\u" not in previous_ending):
        return None
    return ending


def _accepted(tracker: Tracker, logits: np.ndarray) -> Pausable[list[int]]:
    """Return the likeliest tokens that the checker accepts, the likeliest first."""
    vocabulary = tracker.vocabulary
    marks = tracker.constraint.marks
    state = tracker.state
    state.context.is_steered = True
    may_begin = np.zeros(256, bool)
    for byte in range(1, 256):
        may_begin[byte] = bool(state.feed(bytes([byte])))
        yield
    is_possible = may_begin[np.frombuffer(vocabulary.first_bytes, np.uint8)]
    is_possible[list(marks)] = True
    is_possible[list(tracker.stop_ids)] = state.is_complete
    possible = np.flatnonzero(is_possible & (logits > -math.inf))
    if len(possible) > _MAX_TRIED:
        likeliest = np.argpartition(-logits[possible], _MAX_TRIED)[:_MAX_TRIED]
        possible = np.sort(possible[likeliest])
    # Allow whitespace only after ":" or ",". A model whose preferred token is rejected would
    # otherwise write whitespace forever.
    last = vocabulary.spelling(tracker.tokens[-1], marks) if tracker.tokens else b""
    may_be_blank = last.endswith((b":", b","))
    accepted = []
    for token in possible[np.argsort(-logits[possible], kind="stable")].tolist():
        is_blank = not vocabulary.spelling(token, marks).strip(WHITESPACE)
        if token in tracker.stop_ids or ((may_be_blank or not is_blank) and tracker.after(token)):
            accepted.append(token)
        if len(accepted) == _MAX_CANDIDATES:
            break
        yield
    return accepted


def _in_sampled_order(
    tokens: Sequence[int], logits: np.ndarray, sampling: Sampling, position: int
) -> Sequence[int]:
    """Order the tokens that pass the sampling filters by Gumbel noise, then append the rest."""
    if not sampling.temperature or not tokens:
        return tokens
    scores = (logits[tokens] - logits[tokens[0]]) / max(sampling.temperature, MIN_TEMPERATURE)
    weights = np.exp(scores[: sampling.top_k or None].astype(np.float64))
    within_top_p = int((np.cumsum(weights) < sampling.top_p * weights.sum()).sum()) + 1
    count = min(within_top_p, int((weights >= sampling.min_p).sum()))

    def perturbed(index: int) -> float:
        draw = uniform(b"steer", sampling.seed, position, tokens[index])
        return scores[index] - math.log(-math.log(draw))

    order = sorted(range(count), key=perturbed, reverse=True)
    return [*(tokens[index] for index in order), *tokens[count:]]
