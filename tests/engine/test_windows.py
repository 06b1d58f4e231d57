"""The pages of layers with a window, with each page's content followed through random work."""

import random

import pytest

from engine.worker.pages import PageManager, PageTable
from engine.worker.windows import WindowManager
from model.spans import BLANK_PAGE, FIRST_PAGE, Grid

SIZE, AHEAD = 5, 7


def store(manager, table, content):
    """Make one pass, which reads the window and stores the next rows."""
    stop = min(table.cached + AHEAD, len(table.tokens))
    for at in range(max(0, table.cached - SIZE + 1), table.cached):
        assert content[table.window.pages[at]] == table.tokens[: at + 1]
    for at in range(table.cached, stop):
        content[table.window.pages[at]] = table.tokens[: at + 1]
    table.cached = stop
    manager.ran(table)


@pytest.mark.parametrize("seed", range(40))
def test_a_table_always_sees_its_own_window_and_holds_no_more(seed):
    rng = random.Random(seed)
    content = {}
    live = []
    reused = 0
    capacity = rng.choice([SIZE - 1 + AHEAD, 25, 60])
    manager = PageManager(rng.choice([60, 200]), None, WindowManager(capacity, SIZE, AHEAD))
    opening = rng.choices(range(3), k=40)
    for _ in range(600):
        table = rng.choice(live) if live and rng.random() < 0.8 else None
        if not table:
            tokens = opening[: rng.choice([0, 3, 20, 40])] + rng.choices(
                range(2), k=rng.randint(1, 6)
            )
            table = PageTable(tokens, Grid(1), settled=len(tokens))
            if manager.reserve(table, len(tokens) + 2):
                live.append(table)
                reused += table.cached
            else:
                assert live
        elif table.cached < len(table.tokens) and rng.random() < 0.95:
            store(manager, table, content)
        elif (
            len(table.tokens) < 50
            and rng.random() < 0.5
            and manager.reserve(table, len(table.tokens) + 4)
        ):
            table.tokens += rng.choices(range(2), k=3)
            table.settled = len(table.tokens)
        else:
            manager.release(table)
            live.remove(table)
        for each in live:
            assert sum(page != BLANK_PAGE for page in each.window.pages) <= SIZE - 1 + AHEAD
    assert reused and min(content) >= FIRST_PAGE and max(content) < FIRST_PAGE + capacity


def test_a_prefix_is_reused_as_far_as_its_window_is_kept():
    def reused(capacity, length):
        manager = PageManager(200, None, WindowManager(capacity, SIZE, AHEAD))
        first = PageTable(list(range(50)), Grid(1), settled=50)
        manager.reserve(first, 50)
        content = {}
        while first.cached < 50:
            store(manager, first, content)
        manager.release(first)
        second = PageTable([*range(length), 99], Grid(1), settled=length + 1)
        manager.reserve(second, length + 1)
        return second.cached

    assert [reused(20, length) for length in (50, 34, 33, 10)] == [50, 34, 0, 0]
    assert [reused(50, length) for length in (50, 33, 10, 2)] == [50, 33, 10, 2]
