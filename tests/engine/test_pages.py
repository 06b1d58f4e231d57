"""The page manager: pages are shared, never leaked, and never freed while they are held."""

import random

import pytest

from engine.worker.lanes import caching
from engine.worker.pages import PageManager, PageTable
from model.families.family import Family
from model.spans import FIRST_PAGE, Grid
from tests.support.fixtures import FIXTURES, MASK, variant
from tests.support.models import load_runner
from tests.support.worker import Loop, Scripted, decode, job


class World:
    """A manager, its live tables, and what each page would hold in a real cache."""

    def __init__(self, capacity, max_idle=None):
        self.manager = PageManager(capacity, max_idle)
        self.tables = []
        self.contents = {}

    def admit(self, tokens, grid, extra=0):
        settled = grid.floor(len(tokens) - 1) if grid else 0
        table = PageTable(list(tokens), grid, settled)
        if self.manager.reserve(table, len(tokens) + extra):
            self.tables.append(table)
            return table

    def compute(self, table, stop=None):
        stop = table.settled if stop is None else stop
        for at in range(
            table.cached, len(table.pages)
        ):  # a pass may write any page that is its own
            self.contents[table.pages[at]] = self.kv(table, at) if at < stop else "scratch"
        table.cached = stop
        self.manager.ran(table)

    def release(self, table):
        self.tables.remove(table)
        self.manager.release(table)

    def leave(self, tokens, grid):
        """Run a request to its end, and give how much of it was cached."""
        table = self.admit(tokens, grid)
        self.compute(table)
        self.release(table)
        return table.reused

    def kv(self, table, at):
        return table.grid, at, tuple(table.tokens[: table.grid.ceiling(at + 1)])

    def check(self):
        held = {page for table in self.tables for page in table.pages}
        own = [page for table in self.tables for page in table.pages[table.shared :]]
        shared = {page for table in self.tables for page in table.pages[: table.shared]}
        assert len(own) == len(set(own)) and shared.isdisjoint(own)
        assert len(held) == self.manager.used
        assert all(FIRST_PAGE <= page < FIRST_PAGE + self.manager.capacity for page in held)
        for table in self.tables:
            for at in range(table.cached):
                assert self.contents[table.pages[at]] == self.kv(table, at)


@pytest.mark.parametrize("seed", range(20))
def test_no_page_is_leaked_or_freed_while_it_is_held(seed):
    rng = random.Random(seed)
    hits = 0
    world = World(100, max_idle=rng.choice([None, 10]))
    for _ in range(600):
        action = rng.random()
        table = rng.choice([*world.tables, None])
        if action < 0.4 or not table:
            tokens = rng.choices([7, 8], [9, 1], k=rng.randint(1, 30))
            grid = rng.choice([None, Grid(1), Grid(1), Grid(4), Grid(4, 1)])
            extra = rng.randint(0, 9)
            free = world.manager.capacity - world.manager.used
            table = world.admit(tokens, grid, extra)
            assert table or len(tokens) + extra > free  # idle pages never stand in the way
            hits += bool(table and table.reused)
        elif action < 0.6 and table.grid:
            world.compute(table, table.grid.floor(rng.randint(table.cached, table.settled)))
        elif action < 0.75 and table.grid:
            if world.manager.reserve(table, len(table.tokens) + 5):
                table.tokens += rng.choices([7, 8], k=5)
                table.settled = table.grid.floor(len(table.tokens) - 1)
        else:  # it ends or is aborted, at any stage
            world.release(table)
        world.check()
    for table in list(world.tables):
        world.release(table)
    assert hits > 10 and world.manager.used == 0
    assert sorted(world.admit([9] * 100, None).pages) == list(range(FIRST_PAGE, FIRST_PAGE + 100))


def test_the_oldest_goes_first_and_a_reservation_that_fails_evicts_nothing():
    world = World(100)
    texts = [[n] * 21 for n in range(3)]
    for text in (*texts, texts[0]):
        world.leave(text, Grid(1))
    running = world.admit([9] * 30, None)
    assert not world.admit([9] * 71, None)
    assert world.admit([9] * 15, None)  # five more than are free
    world.release(running)
    assert [world.leave(text, Grid(1)) for text in texts] == [20, 15, 20]


def test_past_its_limit_old_pages_are_reused_before_untouched_ones():
    world = World(10_000, max_idle=100)
    for n in range(50):
        world.leave([n] * 41, Grid(1))
    assert len(world.contents) < 200 and world.leave([49] * 41, Grid(1)) == 40


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "SDARForCausalLM"])
def test_eight_requests_hold_and_compute_a_shared_system_prompt_once(tmp_path, architecture):
    changes = {"architectures": [architecture], "mask_token_id": MASK}
    runner = load_runner(variant(tmp_path, FIXTURES / "random-qwen3", **changes))
    system = random.Random(0).choices(range(6, 799), k=1000)
    jobs = [job([*system, 10 + n, 20 + n, 30, 40], 16, key=n) for n in range(8)]
    loop = Loop(runner, jobs, cache_tokens=1000 + 8 * 20)  # with no room for a second copy
    for _ in range(3):
        loop.scheduler.step()
    assert len(loop.scheduler.running) == 8 and loop.scheduler.pages.used == 1000 + 8 * 20
    assert loop.run().cached == {0: 0} | dict.fromkeys(range(1, 8), 1000)
    assert loop.canvases == {each.key: decode(runner, each) for each in jobs}


@pytest.mark.parametrize("cache_tokens", [200_000, 200])
def test_requests_that_wait_keep_their_pages_while_there_is_room(monkeypatch, cache_tokens):
    monkeypatch.setattr(caching, "RESERVE_AHEAD", 8)
    model = Scripted(lambda at: (9, at))
    model.family = Family("scripted", None, "causal", "causal")
    jobs = [job([10 + n] * 50, 40, 1, key=n) for n in range(20)]
    loop = Loop(model, jobs, cache_tokens, max_batch=4, max_idle=0).run()
    rows = sum(len(span.tokens) for span in model.seen)
    assert len(loop.finished) == 20 and (rows == 20 * (50 + 39)) == (cache_tokens > 200)
