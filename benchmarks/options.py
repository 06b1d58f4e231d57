"""The flags of `unmask bench`, apart so that the command line needs none of its imports."""

from dataclasses import dataclass

from engine.params.kinds import BOOLEAN, column, integer, text
from engine.params.options import Options


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    prompt: str = column(text(1), "what to ask", "Tell me a story about a fox.")
    max_tokens: int = column(integer(32, 2**20), "tokens to generate; all are decoded", 128)
    runs: int = column(integer(1, 1000), "runs of each setting, whose median is shown", 3)
    no_baseline: bool = column(BOOLEAN, "leave out the published algorithm, which is slow", False)
    json: bool = column(BOOLEAN, "print JSON instead of a table", False)
