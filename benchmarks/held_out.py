"""Lines held out of Python's standard library, for the benchmarks of code completion."""

from __future__ import annotations

import os
import random
import re
from pathlib import Path
from typing import NamedTuple

LINES_BEFORE = 10
LINES_AFTER = 4


class Line(NamedTuple):
    prefix: str
    answer: str  # the rest of the cursor's line
    suffix: str


def held_out_lines(count: int) -> list[Line]:
    """Draw lines of code, with the cursor at a random word after the line's first."""
    rng = random.Random(0)
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    found: list[Line] = []
    while len(found) < count:
        lines = rng.choice(files).read_text(encoding="utf-8").split("\n")
        number = rng.randrange(len(lines))
        line = lines[number]
        cursors = [word.start() for word in re.finditer(r"(?<=[ (.\[])\w", line)]
        cursors = [at for at in cursors if line[:at].strip()]
        is_code = re.search(r"[=(]", line) and not re.search(r"#|>>>", line)
        if is_code and cursors and number >= LINES_BEFORE:
            cursor = rng.choice(cursors)
            prefix = "\n".join([*lines[number - LINES_BEFORE : number], line[:cursor]])
            suffix = "\n".join(["", *lines[number + 1 : number + 1 + LINES_AFTER], ""])
            found.append(Line(prefix, line[cursor:], suffix))
    return found
