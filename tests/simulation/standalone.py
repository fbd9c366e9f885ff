"""The simulation's server by itself, on a real event loop, so that the contract tests can ask it."""

import contextlib
from dataclasses import replace

from tests.simulation.host import SimulatedHost
from tests.simulation.world import World
from warmslot.llamacpp.capabilities import Resume


class _Empty(World):
    """It has no engine, no clients and no faults."""

    def check_beliefs(self):
        pass

    def require(self, condition, otherwise):
        if not condition:
            self.failure = otherwise


@contextlib.contextmanager
def standalone_host(live=Resume.ANYWHERE, saved=Resume.ANYWHERE):
    """Its servers have every feature. What a server requires of its caller in a seed's run, it requires here too."""
    world = _Empty(0)
    capabilities = replace(world.scenario.capabilities, lost={}, live=live, saved=saved)
    world.scenario = replace(world.scenario, capabilities=capabilities, token_seconds=0, transfer_seconds=0)
    world.folder = ""
    yield SimulatedHost(world)
    assert not world.failure, world.failure
