"""What goes wrong, and what an operator does, while the clients are at work."""

import asyncio
import contextlib
import errno
import math
import os
import shutil

from tests.simulation import invariants
from tests.simulation.scenario import draw_layout, draw_shared_prompts
from warmslot.errors import RequestError
from warmslot.tasks import Tasks

MOMENTS = ("call", "call", "batch", "thread", "slow thread", "save", "restore", "grant")
DISRUPTIVE = ("kill", "hang", "bad_start", "restart", "damage")
"""These may fail a request. A file that is cut between its check and its restore ends the server."""
HARMLESS = ("reload", "unload", "erase", "forget", "expire", "remove_folder", "fill_disk", "break_disk")


class Faults:
    """Each run has only a few kinds, as some kinds hide the effects of others."""

    def __init__(self, world):
        self._world, self._random = world, (random := world.random)
        self.kinds = random.sample([*DISRUPTIVE, "kill", *HARMLESS], random.choice([0, 1, 2, 2, 3, 4]))
        self.leaving_share = random.choice([0, 0.2, 0.5])
        self.may_fail_requests = any(kind in DISRUPTIVE for kind in self.kinds)
        self.slow_share, self.moments = random.choice([0, 0.1, 0.5]), MOMENTS
        self.bad_starts, self.are_over = 0, False
        self.calls = Tasks()
        """An operator's."""

    async def run(self, traffic):
        world, random = self._world, self._random
        world.clock.slow_share = self.slow_share
        while self.kinds and not traffic.done() and world.counts["faults"] < 8:
            await asyncio.wait([traffic], timeout=random.expovariate(1))
            await self.a_moment()
            world.note("FAULT", kind := random.choice(self.kinds))
            world.counts.update(["faults", kind])
            await getattr(self, f"_{kind}")()

    async def stop(self):
        world, self.bad_starts = self._world, 0
        world.clock.slow_share, world.disk.is_full, world.disk.before = 0, False, lambda operation: None
        await self.calls.wait()

    def excuses(self, error):
        """A broken disk costs only misses, except that no server starts without its folder for snapshots."""
        lacks_folder = error.code == "model_unavailable" and os.strerror(errno.EIO) in error.message
        return self.may_fail_requests or (lacks_folder and not self.are_over)

    async def a_moment(self):
        moment = self._random.choice(self.moments)
        for _ in range(self._random.randint(1, 6) if moment in ("call", "batch") else 1):
            await self._world.clock.until(moment, 3)

    def started(self, process):
        if self.bad_starts:
            self.bad_starts -= 1
            self._random.choice([process.crash, process.freeze])()

    def _victims(self):
        """One process that lives, if any does."""
        alive = [process for process in self._world.processes if process.is_alive]
        return self._random.sample(alive, min(len(alive), 1))

    async def _kill(self):
        for process in self._victims():
            process.crash()

    async def _bad_start(self):
        self.bad_starts = self._random.randint(1, 2)
        await self._kill()

    async def _hang(self):
        for process in self._victims():
            seconds = self._random.choice([2, math.inf])
            process.server.stalled_until = max(process.server.stalled_until, self._world.clock.now + seconds)
            if self._random.random() < 0.3:
                process.freeze()

    async def _restart(self):
        await self._world.shut_down()
        self.bad_starts, self._world.disk.before = 0, lambda operation: None
        await self._world.start()

    async def _reload(self):
        scenario, random = self._world.scenario, self._random
        match random.choice(["plugins", "shared prompts", "layout"]):
            case "plugins":
                scenario.hook_seconds += 0.001
            case "shared prompts":
                scenario.shared_prompts = draw_shared_prompts(random)
            case "layout":
                scenario.layout = draw_layout(random)
        await self._world.engine.reconfigure(scenario.config(self._world.folder))

    async def _unload(self):
        registry = self._world.engine.registry
        self._call(registry.unload(registry.named(self._random.choice(self._world.scenario.models))))

    async def _erase(self):
        async def erase():
            with contextlib.suppress(RequestError):
                async with self._world.engine.using(None) as backend:
                    slot = self._random.choice(self._random.choice(backend.slots.scheduler.replicas).slots)
                    await backend.eraser.erase_slot(slot.replica.number, slot.id)

        self._call(erase())

    async def _forget(self):
        """The scope's clients stay away for a while, so that whatever is then found of them is a leftover."""
        world, scope = self._world, self._random.choice(self._world.scenario.scopes)

        async def forget():
            world.absent[scope] += 1
            try:
                report = await world.engine.forgetter.forget(scope, [scope])
                world.counts.update({f"forgotten {kind}": count for kind, count in report.removed.items()})
                for pause in () if report.problems else (0, 0.5, 10):
                    await asyncio.sleep(pause)
                    with world.disk.unwatched():
                        world.require_no(invariants.leftovers(world, scope))
            finally:
                world.absent[scope] -= 1

        self._call(forget())

    async def _expire(self):
        self._call(self._world.engine.forgetter._sweep(max_age=self._random.choice([0.01, 1, 5])))

    def _call(self, work):
        """An operator's client may leave too."""
        task = self.calls.spawn(work)
        if self._random.random() < self.leaving_share:
            self.calls.spawn(self.a_moment()).add_done_callback(lambda _: task.cancel())

    async def _damage(self):
        world, random = self._world, self._random
        with world.disk.unwatched(), contextlib.suppress(OSError, IndexError):
            # Nothing can tell that a file has changed between the server's last write and its answer.
            inventory = world.store._inventory
            unwritten = {inventory.file_tier(one).path(one).stem for one in inventory.writing}
            path = random.choice([path for path in world.snapshot_files() if path.stem not in unwritten])
            data, how = path.read_bytes(), random.choice(["flip", "cut", "remove"])
            if how == "remove":
                path.unlink()
            else:
                path.write_bytes(data[:-2] + b"!" * 2 * (how == "flip"))
                os.utime(path, (world.clock.now,) * 2)  # The file system's own clock may not have moved on.

    async def _remove_folder(self):
        world = self._world
        with world.disk.unwatched():
            shutil.rmtree(
                self._random.choice([world.store.folder, world.folder / "state/snapshots"]), ignore_errors=True
            )

    async def _fill_disk(self):
        self._world.disk.is_full = not self._world.disk.is_full

    async def _break_disk(self):
        share = self._random.choice([0, 0.05, 0.3, 1])

        def fail(operation):
            if self._random.random() < share:
                self._world.note("failed", operation)
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        self._world.disk.before = fail
