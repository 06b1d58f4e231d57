"""This module turns an automaton over bytes into one over a model's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.constraints.automaton import FAR, STOP, Automaton
from engine.constraints.regex import DEAD, ByteAutomaton, too_large
from engine.errors import InvalidRequest

MOST_EDGES = 250_000  # each is visited for each position of each step


def over_tokens(
    text: ByteAutomaton, spellings: Sequence[bytes], stop_ids: Sequence[int]
) -> Automaton:
    """Build the automaton over tokens. A token with an empty spelling is never allowed."""
    classes, effects = _classify(text, spellings)
    classes[list(stop_ids)] = STOP
    ended = len(text.next)  # one more state, in which only stop tokens follow
    groups: dict[bytes, int] = {np.array([STOP]).tobytes(): 0}
    edges, frontier, seen = [(ended, ended, 0)], [text.start], {text.start}
    for state in frontier:
        if text.accepting[state]:
            edges.append((state, ended, 0))
        alive = np.flatnonzero(effects[state])
        alive = alive[np.argsort(effects[state, alive], kind="stable")]
        targets, firsts = np.unique(effects[state, alive], return_index=True)
        for target, members in zip(targets.tolist(), np.split(alive, firsts)[1:], strict=True):
            edges.append((state, target, groups.setdefault(members.tobytes(), len(groups))))
            if target not in seen:
                seen.add(target)
                frontier.append(target)
        if len(edges) > MOST_EDGES:
            raise too_large()

    sources, targets, edge_groups = np.array(sorted(edges, key=lambda edge: edge[1])).T.copy()
    distances = _distances(np.append(text.accepting, True), sources, targets)
    if distances[text.start] == FAR:
        raise InvalidRequest("this model's tokens cannot spell any text that matches it")
    listed = [np.frombuffer(group, np.int64) for group in groups]
    starts = np.cumsum([0, *map(len, listed)])
    return Automaton(
        classes,
        np.concatenate(listed),
        starts,
        sources,
        targets,
        edge_groups,
        distances,
        text.start,
    )


def _classify(text: ByteAutomaton, spellings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Class the tokens that act alike in every state, and tabulate [state, class] -> state.

    There are few such effects, however large the vocabulary, so each byte of it costs one look-up.
    """
    nowhere = np.full(len(text.next), DEAD, np.int16)
    effects = [nowhere, np.arange(len(text.next), dtype=np.int16)]
    numbers = {effect.tobytes(): number for number, effect in enumerate(effects)}
    then: dict[tuple[int, int], int] = {}  # (an effect, a kind of byte) -> the two together
    class_of_effect, classes = {0: 0, -1: STOP}, []
    for spelling in spellings:
        number = 1 if spelling else 0
        for byte in spelling:
            key = number, text.kinds[byte]
            if key not in then:
                effect = text.next[effects[number], key[1]]
                then[key] = numbers.setdefault(effect.tobytes(), len(effects))
                effects += [effect] * (then[key] == len(effects))
            if not (number := then[key]):
                break
        classes.append(class_of_effect.setdefault(number, len(class_of_effect)))
    table = np.stack([effects[max(0, number)] for number in class_of_effect], 1)
    return np.array(classes), table


def _distances(accepting: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    distances, count = np.where(accepting, 0, FAR), 0
    while len(nearer := sources[(distances[targets] == count) & (distances[sources] == FAR)]):
        count += 1
        distances[nearer] = count
    return distances
