"""`python -m tests.simulation SEED` prints all that happens in a run. With `fleet` after it, on several machines."""

import sys

from tests.simulation.fleet import Fleet
from tests.simulation.world import World

world = (Fleet if "fleet" in sys.argv else World)(int(sys.argv[1]))
print(world.scenario, world.faults.kinds, *world.run().trace, sep="\n")
sys.exit(world.failure)
