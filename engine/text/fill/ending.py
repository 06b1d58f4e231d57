"""Find where a fill ends in what the model writes.

A model that has no markers does not know where to stop, and runs on into the suffix.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_LINE_END = r"[ \t]*\n"


class Ending(NamedTuple):
    lent: str = ""  # white space before the cursor, which the model is left to write again
    indentation: str = ""  # a line break and the cursor's line, if that is blank so far
    echoes: tuple[str, ...] = ()  # patterns that match where the model has left the fill
    newline: str = "\n"  # as the file writes it
    min_indent: int = 0  # the fill ends before a line that is indented less
    seconds: float | None = None  # after this long, the fill ends with its current line

    def before_echo(self, prefix: str, suffix: str, fence: str = "") -> Ending:
        """End where the model repeats the suffix's first text, or closes the code's fence."""
        cursor_line = prefix.rpartition("\n")[2]
        rest_of_line, *lines = suffix.split("\n")
        next_line = next((line.rstrip() for line in lines if line.strip()), "")
        # The suffix brings the line break that ends the fill, unless it goes on in mid-line.
        line_break = r"(?<=\n)" if rest_of_line.strip() and not cursor_line else r"\n+"
        echoes = []
        if rest_of_line.strip():
            echoes.append(re.escape(rest_of_line.rstrip()) + _LINE_END)
        if next_line:
            echoes.append(line_break + re.escape(next_line) + _LINE_END)
        if fence:
            echoes.append(line_break + fence)
        indentation = "" if cursor_line.strip() else f"\n{cursor_line}"
        return self._replace(indentation=indentation, echoes=tuple(echoes))

    def read(self, written: str, is_final: bool, is_late: bool = False) -> tuple[str, str | None]:
        """Return the fill, and `stop` or `length` if it has ended before the end of `written`."""
        text = self.without_lent(written)
        ends = [(self._echo_at(text + "\n" if is_final else text), "stop")]
        if self.min_indent:
            dedent = re.search(rf"\n+[ \t]{{0,{self.min_indent - 1}}}\S", text)
            ends.append((dedent and dedent.start(), "stop"))
        if is_late and "\n" in text.strip():
            ends.append((len(text[: text.rindex("\n")].rstrip()), "length"))
        found = [(end, reason) for end, reason in ends if end is not None]
        end, reason = min(found, default=(len(text), None))
        return text[:end], reason

    def with_newlines(self, text: str) -> str:
        return text if self.newline == "\n" else re.sub(r"\r?\n", self.newline, text)

    def without_lent(self, written: str) -> str:
        if self.lent.startswith("\n"):  # the line before the cursor's is complete already
            written = written[written.index("\n") :] if "\n" in written else ""
        starts = (self.lent[:length] for length in range(len(self.lent), -1, -1))
        return written.removeprefix(next(filter(written.startswith, starts)))

    def _echo_at(self, text: str) -> int | None:
        matches = (re.search(echo, self.indentation + text) for echo in self.echoes)
        starts = (max(0, match.start() - len(self.indentation)) for match in matches if match)
        return min(starts, default=None)
