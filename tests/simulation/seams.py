"""Where the simulation takes the place of the outside world. All else is the real code."""

import contextlib
import logging
import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.simulation.process import SCOPE, Process, Session
from warmslot.llamacpp.advice import Machine
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.runtime_folder import RuntimeFolder
from warmslot.models.deployment import Deployment
from warmslot.pipeline.context import RequestContext
from warmslot.plugin_manager.database import Database
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.provision.weights import Weights
from warmslot.scheduler.state import Job
from warmslot.slots.lease import SlotLease
from warmslot.slots.prefill import Prefiller
from warmslot.slots.slot_manager import SlotManager

UNORDERED = (Job, SlotLease, Client, RequestContext, Deployment, HookRunner)
"""Classes whose instances the real code keeps in sets, and goes through."""


@contextlib.contextmanager
def seams(world):
    scenario, evaluate, release, init = world.scenario, Prefiller.evaluate, SlotManager.release, SlotLease.__init__

    async def start(command, log):
        world.processes.append(process := Process(world, command.argv))
        world.faults.started(process)
        return process

    @contextlib.contextmanager
    def runtime_folder():
        (folder := RuntimeFolder(world.folder)).make()
        try:
            yield folder
        finally:
            folder.unlock()

    async def in_its_scope(self, piece, *arguments):
        """A slot's last conversation may be prefilled in the task of the request that evicts it."""
        token = SCOPE.set(piece.content.scope)
        try:
            return await evaluate(self, piece, *arguments)
        finally:
            SCOPE.reset(token)

    def checked_release(self, slot, job, *arguments):
        release(self, slot, job, *arguments)
        world.note("released", slot.replica.number, slot.id, slot.content and slot.content.tokens, repr(slot.scope))
        if self.pins:
            world.check_beliefs()

    def announced_grant(self, slots, ctx, model, job, plan):
        init(self, slots, ctx, model, job, plan)
        world.note("granted", plan.slot.replica.number, plan.slot.id, ctx.request.id, plan.reused, job.content.tokens)
        world.clock.announce("grant")

    self_test = SimpleNamespace(read=lambda: scenario.capabilities, remove=lambda: None)
    stand_ins = {
        "aiohttp.UnixConnector": lambda socket, **_: socket,
        "aiohttp.ClientSession": lambda connector, **_: Session(world, connector),
        "warmslot.llamacpp.supervisor.Process": SimpleNamespace(start=start),
        "warmslot.llamacpp.binary.Binary.probe": _returning(Binary(Path("/none/server"), frozenset(), [], None, [])),
        "warmslot.llamacpp.advice.Machine.inspect": _returning(Machine(None, [], [])),
        "warmslot.models.vetting.refusals": _returning([]),
        "warmslot.launch.launcher.CapabilitiesFile": lambda *_: self_test,
        "warmslot.models.local.find_llama_server": lambda _: Path("/none/server"),
        "warmslot.provision.weights.Weights.fetch": lambda model, _: Weights(Path(model), None, [], 1, {}, False, None),
        "warmslot.models.resources.runtime_folder": runtime_folder,
        "warmslot.models.resources.Database": lambda _, limit: Database(None, limit),
        "warmslot.slots.prefill.Prefiller.evaluate": in_its_scope,
        "warmslot.slots.slot_manager.SlotManager.release": checked_release,
        "warmslot.slots.lease.SlotLease.__init__": announced_grant,
        "warmslot.tasks.SLICE_SECONDS": math.inf,
        "warmslot.engine.core.SETTLE_SECONDS": scenario.patience,
        "warmslot.models.local.SAVE_SECONDS": scenario.patience,
        "warmslot.cache.store.QUIET_SECONDS": scenario.quiet_seconds,
        "warmslot.cache.store.SWEEP_SECONDS": min(scenario.quiet_seconds, 5),
    }
    with contextlib.ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in))
        for name in ("warmslot", "asyncio"):
            stack.enter_context(mock.patch.multiple(logging.getLogger(name), handlers=[world], propagate=False))
        yield


def _returning(value):
    async def stand_in(*_):
        return value

    return stand_in
