"""Translate a request's penalties and logit biases into an adjustment to one span's logits."""

from __future__ import annotations

from collections.abc import Sequence

from engine.messages import Job
from model.spans import Adjustment


def adjustment(
    job: Job,
    prompt: tuple[int, ...],
    written: Sequence[int],
    offsets: Sequence[int],
    draft: Sequence[int] = (),
) -> Adjustment | None:
    """Return the logit adjustment for a span, or None if it needs none.

    `prompt` and `written` are the tokens that penalties count. `offsets` are the positions of the
    wanted rows within the reply.
    """
    decoding = job.decoding
    suppressed_rows = sum(offset < decoding.min_tokens for offset in offsets)
    if not (decoding.is_penalized or decoding.logit_bias or suppressed_rows):
        return None
    return Adjustment(
        written=tuple(written),
        draft=tuple(draft) if decoding.is_penalized else (),
        prompt=prompt if decoding.repetition_penalty != 1 else (),
        presence=decoding.presence_penalty,
        frequency=decoding.frequency_penalty,
        repetition=decoding.repetition_penalty,
        bias=tuple((int(token), bias) for token, bias in (decoding.logit_bias or {}).items()),
        barred=job.stop_ids,
        suppressed_rows=suppressed_rows,
    )
