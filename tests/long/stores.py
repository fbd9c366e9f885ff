"""Each file operation of each store fails in turn. A case that goes wrong raises."""

from benchmarks.tables import markdown
from tests.simulation.store_faults import MODES, Life
from tests.support import file_faults


def main():
    survived = file_faults.run(step=1)
    operations = len(Life().run().operations)
    for mode in MODES:
        for nth in range(1, operations + 1):
            Life(nth, mode).run()
    survived["snapshots"] = len(MODES) * operations
    print(markdown(["Store", "Faults survived"], survived.items()))


if __name__ == "__main__":
    main()
