"""Generated odd requests through each template in a folder, on a bare server and through Warmslot.

python -m benchmarks.repairs FOLDER
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.odd_histories import MARK, Generator
from benchmarks.support.serving import Bare, Warmslot
from warmslot.cli.template_check import scripted_model
from warmslot.plugin import JSON

CHAT = "/v1/chat/completions"
COLUMNS = "odd", "bare refuses", "bare loses text", "refused", "loses text", "unstable", "good", "good changed"
# A plugin that comes last, and tells the client what the model was given.
WITNESS = """
from warmslot.plugin import Plugin, hook

class Witness(Plugin):
    @hook
    def watch_reply(self, request, prompt):
        request.notes |= {"prompt": prompt.text, "messages": request.messages, "tools": request.body.get("tools")}
"""


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    faults: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The seeds of each."""

    def fault(self, column: str, cause: str, seed: int) -> None:
        self.counts[column] += 1
        self.faults[f"{column}: {cause}"].append(seed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repairs", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--seeds", type=int, default=100, help="odd requests for each template")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.jinja"))):
        parser.error(f"there is no .jinja file in {options.folder}")
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    print(f"| Template | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|", sep="\n")
    tallies = {}
    for path in paths:
        tallies[path.stem] = measure(path.read_text("utf-8-sig"), seeds)
        _print_row(path.stem, tallies[path.stem].counts)
    _print_row("All", sum((tally.counts for tally in tallies.values()), Counter[str]()))
    print()
    for name, tally in tallies.items():
        for fault, found in tally.faults.items():
            print(f"- {name}, {fault} (seeds {', '.join(map(str, found[:5]))}; {len(found)} in all)")


def measure(template: str, seeds: range) -> Tally:
    tally = Tally()
    with tempfile.TemporaryDirectory(prefix="warmslot-") as name:
        folder = Path(name)
        model = scripted_model.write(folder / "model.gguf", template)
        (witness := folder / "witness.py").write_text(WITNESS)
        keys = {"model": model, "slots": 1, "args": scripted_model.ARGS}
        with (
            Bare(folder, model, "--parallel", "1", *scripted_model.ARGS) as bare,
            Warmslot(folder, keys, plugins={"witness": {"path": witness}}) as warmslot,
        ):
            for seed in seeds:
                _try_odd(seed, bare, warmslot, tally)
                if seed % 4 == 0:
                    _try_good(seed, bare, warmslot, tally)
    return tally


def _try_odd(seed: int, bare: Any, warmslot: Any, tally: Tally) -> None:
    """The request, and then the turn after it."""
    generator = Generator(seed)
    body = generator.odd()
    tally.counts["odd"] += 1
    status, own = bare.call("/apply-template", body)
    if status != 200 or _ask(bare, body)[0] != 200:
        tally.counts["bare refuses"] += 1
    elif _lost(body, own["prompt"]):
        tally.counts["bare loses text"] += 1

    is_prefill = body["messages"][-1]["role"] in ("assistant", "model") and not body["messages"][-1].get("tool_calls")
    more = [generator.said("assistant")] * (not is_prefill) + [generator.said("user")]
    seen = []
    for one in (body, body | {"messages": body["messages"] + more}):
        status, answer = _ask(warmslot, one)
        if status != 200:
            tally.fault("refused", answer["error"]["message"].strip().splitlines()[-1][-120:], seed)
            return
        seen.append(answer["warmslot"])
    first, second = seen
    if lost := _lost(body, first["prompt"]) or _lost(body, second["prompt"]):
        tally.fault("loses text", f"of {lost}", seed)
    kept = first["messages"][: -1 if first["messages"][-1]["role"] == "assistant" else None]
    if (first["tools"], kept) != (second["tools"], second["messages"][: len(kept)]):
        tally.fault("unstable", "after an assistant prefill" if is_prefill else "the next turn differs", seed)


def _try_good(seed: int, bare: Any, warmslot: Any, tally: Tally) -> None:
    """What a bare server takes and shows whole has to get that server's own prompt."""
    body = Generator(seed, first_mark=1000).good()  # Or it could pass for a later turn of an odd one.
    status, own = bare.call("/apply-template", body)
    if status == 200 and not _lost(body, own["prompt"]):
        tally.counts["good"] += 1
        notes = _ask(warmslot, body)[1].get("warmslot", {})
        if notes.get("prompt") != own["prompt"]:
            tally.fault("good changed", ", ".join(notes.get("repaired", ["no repair"])), seed)


def _ask(endpoint: Any, body: JSON) -> tuple[int, JSON]:
    # A server that can't parse the stand-in's empty reply has still accepted the request.
    status, answer = endpoint.call(CHAT, body | {"max_tokens": 1})
    return 200 if status == 500 and "output that does not match" in answer["error"]["message"] else status, answer


def _lost(body: JSON, prompt: str) -> str:
    """The first message of which the prompt lacks a part."""
    for message in body["messages"]:
        if any(mark not in prompt for mark in MARK.findall(json.dumps(message))):
            return "a call" if message.get("tool_calls") else f"a message in the role {message['role']}"
    return ""


def _print_row(name: str, counts: Counter[str]) -> None:
    print(f"| {name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
