"""Find where a fill ends in what the model writes.

A model that has no markers does not know where to stop, and runs on into the suffix.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_LINE_END = r"[ \t]*\n"
_BRACKETS = ("()", "[]", "{}")


class Pair(NamedTuple):
    """The patterns that open and close something, such as a bracket or a code block."""

    opener: str
    closer: str

    def is_left_open(self, text: str) -> bool:
        depth = 0
        for found in re.finditer(f"({self.opener})|{self.closer}", text):
            depth = depth + 1 if found[1] else max(0, depth - 1)
        return depth > 0


class Echo(NamedTuple):
    """A pattern that matches where the model has left the fill."""

    pattern: str
    pairs: tuple[Pair, ...] = ()  # a match that closes one of the fill's own pairs is no echo

    def start_in(self, text: str) -> int | None:
        for found in re.finditer(self.pattern, text):
            if not any(pair.is_left_open(text[: found.start()]) for pair in self.pairs):
                return found.start()
        return None


class Ending(NamedTuple):
    lent: str = ""  # white space before the cursor, which the model is left to write again
    indentation: str = ""  # a line break and the cursor's line, if that is blank so far
    echoes: tuple[Echo, ...] = ()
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
            brackets = (
                Pair(*map(re.escape, pair)) for pair in _BRACKETS if pair[1] in rest_of_line
            )
            around_cursor = tuple(pair for pair in brackets if pair.is_left_open(prefix))
            echoes.append(Echo(re.escape(rest_of_line.rstrip()) + _LINE_END, around_cursor))
        if next_line:
            echoes.append(Echo(line_break + re.escape(next_line) + _LINE_END))
        if fence:
            closer = f"{fence}`*(?={_LINE_END})"
            own_block = Pair(rf"\n{fence}`*\w", f"\n{fence}")
            echoes.append(Echo(line_break + closer, (own_block,)))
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
        starts = (echo.start_in(self.indentation + text) for echo in self.echoes)
        first = min((start for start in starts if start is not None), default=None)
        return first if first is None else max(0, first - len(self.indentation))
