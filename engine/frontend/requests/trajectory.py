"""A trajectory is every denoising step of a reply, with the candidates that were not committed."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from engine.canvas import OPEN
from engine.errors import InvalidRequest
from engine.messages import Candidate, Step
from engine.text.detokenizer import Decode

Json = dict[str, Any]

MAX_ITEMS = 200_000  # candidates and their top logprobs, in one reply


class Trajectory:
    def __init__(self, decode: Decode) -> None:
        self._text_of = functools.cache(lambda token: decode([token], specials=True))
        self._steps: list[Step] = []
        self._items = 0

    def extend(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._items += sum(1 + len(candidate.top_logprobs) for candidate in step.candidates)
            if self._items > MAX_ITEMS:
                raise InvalidRequest(
                    f"the trajectory has passed its limit of {MAX_ITEMS} candidates and top "
                    f"logprobs at step {step.number}. Lower max_tokens or top_logprobs, or set "
                    f"max_nfe to {step.number - 1}",
                    "trajectory",
                    "trajectory_too_long",
                )
            self._steps.append(step)

    def as_json(self) -> list[Json]:
        return [
            {
                "step": step.number,
                "offset": step.offset,
                "token_ids": [None if token == OPEN else token for token in step.tokens],
                "candidates": [self._candidate(candidate) for candidate in step.candidates],
            }
            for step in self._steps
        ]

    def _candidate(self, candidate: Candidate) -> Json:
        entry = {
            "position": candidate.position,
            "id": candidate.token,
            "token": self._text_of(candidate.token),
            "confidence": candidate.confidence,
            "committed": candidate.is_committed,
        }
        if candidate.top_logprobs:
            entry["top_logprobs"] = [
                {"id": token, "token": self._text_of(token), "logprob": logprob}
                for token, logprob in candidate.top_logprobs
            ]
        return entry
