"""Whether each part of a request reaches the model as text, for each template in a folder.

python -m tests.long.fidelity FOLDER
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.support.forcing import witness
from benchmarks.support.serving import Warmslot
from tests.support import marked_chats


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.long.fidelity", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--seeds", type=int, default=12, help="chats for each template")
    parser.add_argument("--plain", action="store_true", help="give the model no tokens for the template's tags")
    options = parser.parse_args()
    templates = {path.stem: path.read_text("utf-8-sig") for path in sorted(options.folder.glob("*.jinja"))}
    if not templates:
        parser.error(f"there is no .jinja file in {options.folder}")

    faulty = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = {
            name: marked_chats.scripted(
                folder, name, template, has_tokens=not options.plain, canonicalize={"prefill": False}
            )
            for name, template in templates.items()
        }
        with Warmslot(folder, models=models, plugins=witness(folder), max_loaded_models=1) as server:
            for name, template in templates.items():
                seeds: dict[str, list[int]] = {}
                for seed in range(options.seeds):
                    for fault in marked_chats.faults(server, name, template, seed):
                        seeds.setdefault(fault, []).append(seed)
                faulty += bool(seeds)
                print(f"{name}: {seeds or 'whole'}", flush=True)
    print(f"{len(templates) - faulty} of {len(templates)} templates got all {options.seeds} chats whole.")
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
