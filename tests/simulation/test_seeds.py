"""The seeds, and proof that they can fail. `scripts/simulate --seed N` tells a seed's story."""

from collections import Counter

import pytest

from ec2gahp.clients.grid_manager import early_answers, rows
from ec2gahp.lifecycle import merge
from tests.simulation.seeds import run_seed

SEEDS, SEEDS_A_TEST = 300, 25
_MOST_SEEDS_TO_FAIL = 1500


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_A_TEST))
def test_every_promise_is_kept(first):
    worlds = {seed: run_seed(seed) for seed in range(first, first + SEEDS_A_TEST)}
    assert [f"seed {seed}: {f}" for seed, world in worlds.items() for f in world.findings] == []
    totals = sum((Counter(world.tally()) for world in worlds.values()), Counter())
    assert all(totals[name] for name in ("instances", "spot requests", "faults", "kills"))
    assert sum(len(world.limits_met) for world in worlds.values()) < totals["jobs"] / 10


def test_a_seed_always_tells_the_same_story():
    def story():
        lines = []
        run_seed(1, trace=lambda *line: lines.append(line))
        return lines

    assert story() == story()


def assert_some_seed_finds(*kinds):
    missing = set(kinds)
    for seed in range(_MOST_SEEDS_TO_FAIL):
        missing -= {finding.kind for finding in run_seed(seed, ()).findings}
        if not missing:
            return
    pytest.fail(f"no seed found: {missing}")


@pytest.mark.timeout(600)  # few seeds hold a job in an outage that outlasts the deadline
def test_without_rule_3_instances_of_held_jobs_run_on(monkeypatch):
    async def never(*_):
        return False

    monkeypatch.setattr(early_answers, "_acknowledge", never)
    assert_some_seed_finds("runs while held")


def test_without_rule_4_jobs_complete_and_instances_leak(monkeypatch):
    monkeypatch.setattr(merge, "_add_omitted", lambda *_: None)
    assert_some_seed_finds("completed alive", "leak")


def test_rows_of_stopped_instances_reach_freed_jobs(monkeypatch):
    monkeypatch.setattr(rows, "_leave_out_abandoned", lambda *_: None)
    assert_some_seed_finds("freed job")
