"""Workloads at a small scale, on real servers."""

from dataclasses import replace

import pytest

from benchmarks import thinker
from benchmarks.replay import replay
from benchmarks.rig import Model, Rig
from benchmarks.support import models
from benchmarks.workloads import Workload, groups, tools


def counts(workload):
    return [result.counts for result in replay(workload, ["warmslot", "bare"], seed=1)]


def test_a_team_waits_for_new_tokens_only_and_its_system_prompt_is_evaluated_once():
    warmslot, bare = counts(Workload(replace(groups.TEAM, system_tokens=400, opening_tokens=100, turns=2)))
    assert warmslot.floor == bare.floor == 4 * 2 * (40 + 12)
    assert warmslot.waited_ratio <= 1.05
    assert 1 <= warmslot.work_ratio <= 1.1
    assert bare.waited_ratio > 2


def test_strangers_who_outnumber_the_slots_wait_no_longer_than_on_the_bare_server():
    warmslot, bare = counts(Workload(replace(groups.STRANGERS, users=6, system_tokens=150, turns=2)))
    assert warmslot.floor <= warmslot.waited <= min(bare.waited, 1.05 * warmslot.floor)


@pytest.mark.slow
def test_generated_tool_calls_are_not_evaluated_again(monkeypatch):
    monkeypatch.setattr(tools, "TURNS", 1)
    warmslot, bare = counts(
        Workload(
            tools.tools, Rig(model=Model(lambda: thinker.model(models.one_layer_model())), template=thinker.TEMPLATE)
        )
    )
    assert warmslot.waited_ratio <= 1.05
    assert bare.waited_ratio > 1.1
