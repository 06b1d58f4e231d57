"""A helper process compiles one constraint. Its limits hold even if its parent dies."""

from __future__ import annotations

import os
import pickle
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engine.errors import InvalidRequest

MOST_SECONDS, MOST_BYTES = 20, 2 * 2**30


def compile_constraint(
    source: Any, spellings: Sequence[bytes] | None, stop_ids: Sequence[int]
) -> Any:
    """Compile an automaton over those tokens. With no tokens, give the shortest matching text."""
    from engine.constraints import regex, tokens  # after the limits are set

    try:
        if isinstance(source, str):
            text = regex.compile_regex(source)
        else:
            from engine.constraints.schema import schema_to_regex

            text = regex.compile_regex(*schema_to_regex(source))
        return tokens.over_tokens(text, spellings, stop_ids) if spellings else text.shortest_text()
    except (MemoryError, RecursionError):
        raise regex.too_large() from None


def main() -> None:
    os.nice(5)  # decoding comes first
    for kind, limit in ((resource.RLIMIT_CPU, MOST_SECONDS), (resource.RLIMIT_AS, MOST_BYTES)):
        with suppress(ValueError):  # a lower one is set already
            resource.setrlimit(kind, (limit, limit))
    try:
        result = compile_constraint(*pickle.load(sys.stdin.buffer))
    except InvalidRequest as error:
        result = InvalidRequest(str(error), code=error.code)
    except ModuleNotFoundError as error:
        result = InvalidRequest(
            f"the server lacks the package {error.name}", code="unsupported_value"
        )
    except Exception as error:  # a library's own refusal
        result = InvalidRequest(f"it cannot be compiled ({str(error)[:200]})")
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
