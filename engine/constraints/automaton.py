"""An automaton says which tokens may follow, and its guides keep a span's predictions on it.

Tokens that act alike in every state form a class. The classes that lead from one state to another
form a group, which many edges share. So a search costs the same for any size of vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.canvas import OPEN

STOP = 1  # the class of the stop tokens; class 0 is never allowed
FAR = 2**31


@dataclass(frozen=True, eq=False)
class Automaton:
    classes: np.ndarray  # of each token
    members: np.ndarray  # the classes of group g are members[starts[g] : starts[g + 1]]
    starts: np.ndarray
    sources: np.ndarray  # these three are the edges, in the order of their targets
    targets: np.ndarray
    groups: np.ndarray
    distances: np.ndarray  # for each state, the fewest tokens that complete the text
    start: int

    @property
    def shortest(self) -> int:
        return int(self.distances[self.start])

    @cached_property
    def class_count(self) -> int:
        return max(STOP, int(self.classes.max())) + 1

    def walk(self, state: int, tokens: Sequence[int]) -> int:
        for token in tokens:
            if (state := int(self.row(state)[self.classes[token]])) < 0:
                raise ValueError("a token left the automaton")
        return state

    def for_rows(self, state: int, draft: Sequence[int], left: int) -> RowGuide:
        """Guide a row for the next token, and one after each allowed token of the draft."""
        states = [state]
        for token in draft:
            after = int(self.row(states[-1])[self.classes[token]])
            if after < 0 or self.distances[after] > left - len(states):
                break
            states.append(after)
        return RowGuide(self, tuple(states), left)

    def for_block(
        self, state: int, block: Sequence[int], left: int, rows: Sequence[int] | None = None
    ) -> BlockGuide:
        """`rows` has the open positions that are wanted, if those are not all of them."""
        rows = [at for at, token in enumerate(block) if token == OPEN] if rows is None else rows
        return BlockGuide(self, state, tuple(block), left, tuple(rows))

    def row(self, state: int) -> np.ndarray:
        """Give the state that each class of tokens leads to from `state`, or -1."""
        if state not in self._rows:
            row = self._rows[state] = np.full(self.class_count, -1, np.int16)
            for edge in np.flatnonzero(self.sources == state).tolist():
                row[self.group(edge)] = self.targets[edge]
        return self._rows[state]

    def group(self, edge: int) -> np.ndarray:
        return self.members[self.starts[self.groups[edge]] : self.starts[self.groups[edge] + 1]]

    @cached_property
    def arrivals(self) -> tuple[np.ndarray, np.ndarray]:
        """These are the states that edges lead to, and the first edge to each."""
        return np.unique(self.targets, return_index=True)

    @cached_property
    def _rows(self) -> dict[int, np.ndarray]:
        return {}


@dataclass(frozen=True)
class RowGuide:
    """A row guide, for left-to-right decoding, allows any token that leaves a way to the end."""

    automaton: Automaton
    states: tuple[int, ...]  # before each row's token
    left: int  # positions, from the first row's

    @property
    def classes(self) -> np.ndarray:
        return self.automaton.classes

    def allowed(self, best_scores: Callable[[int], np.ndarray]) -> np.ndarray:
        after = np.stack([self.automaton.row(state) for state in self.states])
        left = self.left - 1 - np.arange(len(after))[:, None]
        return (after >= 0) & (self.automaton.distances[after] <= left)


@dataclass(frozen=True)
class BlockGuide:
    """A block guide finds the best path through a block's committed tokens (arXiv 2505.23061).

    Any part of that path may be committed, since the rest of it is then still a way through.
    """

    automaton: Automaton
    state: int
    block: tuple[int, ...]  # OPEN where any token may come
    left: int  # positions, from the block's first
    rows: tuple[int, ...]  # the open positions that have logits

    @property
    def classes(self) -> np.ndarray:
        return self.automaton.classes

    def allowed(self, best_scores: Callable[[int], np.ndarray]) -> np.ndarray:
        a, block = self.automaton, np.array(self.block)
        is_open = block == OPEN
        scores = np.full((len(block), a.class_count), -np.inf, np.float32)
        scores[is_open] = 0
        scores[list(self.rows)] = best_scores(a.class_count)
        scores[~is_open, a.classes[block[~is_open]]] = 0
        allowed = np.zeros(scores.shape, bool)
        allowed[self.left :, STOP] = True  # a last block may reach past max_tokens
        by_group = np.maximum.reduceat(scores[: self.left, a.members], a.starts[:-1], axis=1)
        for position, edge in enumerate(self._best_path(by_group)):
            allowed[position, a.group(edge)] = True
        return allowed[list(self.rows)]

    def _best_path(self, scores: np.ndarray) -> list[int]:
        """Find an edge for each position by Viterbi's algorithm. `scores` is [position, group]."""
        a = self.automaton
        reached, firsts = a.arrivals
        best = np.full((len(scores) + 1, len(a.distances)), -np.inf, np.float32)
        best[0, self.state] = 0
        for position, by_group in enumerate(scores):
            through = best[position][a.sources] + by_group[a.groups]
            best[position + 1, reached] = np.maximum.reduceat(through, firsts)
        state = np.where(a.distances <= self.left - len(scores), best[-1], -np.inf).argmax()
        path = []
        for position in reversed(range(len(scores))):
            edges = slice(*np.searchsorted(a.targets, [state, state + 1]))
            through = best[position][a.sources[edges]] + scores[position][a.groups[edges]]
            path.append(edges.start + int(through.argmax() if len(through) else 0))
            state = a.sources[path[-1]]
        return path[::-1]
