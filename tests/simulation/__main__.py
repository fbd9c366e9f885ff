"""`python -m tests.simulation SEED` prints all that happens in a run."""

import sys

from tests.simulation.world import World

world = World(int(sys.argv[1]))
print(world.scenario, world.faults.kinds, *world.run().trace, sep="\n")
sys.exit(world.failure)
