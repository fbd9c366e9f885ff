"""Every workload, by name. To add one, write a function that takes a `Scene` and list it here."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import thinker
from benchmarks.rig import MODELS, Model, Rig
from benchmarks.workloads import branches, groups, roleplay, solo, tools, traces
from benchmarks.workloads.base import Workload

__all__ = ["Workload", "catalogue", "replays"]


def catalogue(rig: Rig, thinking_template: Path = thinker.TEMPLATE) -> dict[str, Workload]:
    """Each runs on `rig`, changed only where the workload calls for it."""
    thinking = replace(rig, model=Model(lambda: thinker.model(rig.model.weights())), template=thinking_template)
    trimming = replace(rig, plugins={"overflow": {"policy": "trim"}})
    clocks = replace(rig, plugins={"volatile_text": {"clocks": True}})
    return {
        "team": Workload(groups.TEAM, rig),
        "team-keys": Workload(groups.TEAM_WITH_KEYS, rig),
        "agents": Workload(groups.AGENTS, rig),
        "crowd": Workload(groups.CROWD, rig),
        "rush": Workload(groups.RUSH, rig),
        "strangers": Workload(groups.STRANGERS, rig),
        "sessions": Workload(branches.sessions, replace(rig, slots=1)),
        "new_session": Workload(branches.new_session, replace(rig, slots=1)),
        "second_thoughts": Workload(branches.second_thoughts, rig),
        "side": Workload(solo.side, replace(rig, slots=1)),
        "replicas": Workload(groups.TEAM, replace(rig, replicas=2)),
        "replicas-rush": Workload(groups.RUSH, replace(rig, replicas=2)),
        "restart": Workload(groups.RESTART, rig),
        "swap": Workload(groups.SWAP, replace(rig, names=("one", "two"))),
        "chat": Workload(groups.CHAT, rig),
        "overflow": Workload(solo.overflow, trimming),
        "overflow-pause": Workload(partial(solo.overflow, pause=solo.PAUSE_SECONDS), trimming),
        # A model cut short samples nonsense, which splits into tokens as no real reply does.
        "sampled": Workload(solo.sampled, replace(rig, model=MODELS["full"])),
        "sampled-pause": Workload(partial(solo.sampled, pause=5), replace(rig, model=MODELS["full"])),
        "thinking": Workload(solo.thinking, thinking),
        "tools": Workload(tools.tools, thinking),
        "clock": Workload(solo.clock, clocks),
        "clock-pause": Workload(partial(solo.clock, pause=solo.PAUSE_SECONDS), clocks),
        "authors-note": Workload(roleplay.authors_note, replace(rig, plugins={"volatile_text": {"learn": True}})),
        "sliding": Workload(roleplay.sliding, trimming),
    }


def replays(rig: Rig, template: Path, folder: Path) -> dict[str, Workload]:
    """`folder` holds the traces."""
    rig = replace(
        rig,
        model=Model(partial(thinker.model, rig.model.weights())),
        slots=2,
        context=thinker.CONTEXT,
        template=template,
    )
    return {
        "claude-code": Workload(partial(traces.claude_code, folder=folder), rig),
        "tau-bench": Workload(partial(traces.tau_bench, folder=folder), rig),
    }
