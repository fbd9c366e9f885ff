"""How each template in a folder breaks prefixes, on a bare server and through Warmslot.

python -m benchmarks.census FOLDER
"""

import argparse
import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.support import models
from warmslot.cli.template_check.check import Finding, Mode, check_template
from warmslot.cli.template_check.scenarios import SCENARIOS
from warmslot.errors import SetupError

LEGEND = f"Each cell: tokens waited for beyond the new turns' own, as {' / '.join(Mode)}. `!`: wrong or refused."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--llama-server", type=Path)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.jinja"))):
        parser.error(f"there is no .jinja file in {options.folder}")
    llama_server = options.llama_server or models.llama_server()
    logging.disable(logging.WARNING)  # Warnings would be about the stand-in model.

    print(LEGEND, "", *_heading(["Template", *(scenario.key for scenario in SCENARIOS)]), sep="\n")
    census: dict[str, list[Finding]] = {}
    for path in paths:
        try:
            findings = census[path.stem] = asyncio.run(check_template(path.read_text("utf-8-sig"), llama_server))
        except SetupError as error:
            print(_row([path.stem, str(error).splitlines()[0]]))
        else:
            print(_row([path.stem, *map(_cell, findings)]), flush=True)
    print("", *totals([finding for findings in census.values() for finding in findings]), sep="\n")
    print("", *exceptions(census), sep="\n")
    print("", *unlike_transformers(census), sep="\n")


def totals(findings: Sequence[Finding]) -> Iterator[str]:
    """How many templates waited for the new turns only."""
    yield from _heading(["Scenario", "Templates", *Mode])
    played = [finding for finding in findings if not finding.skipped]
    groups = {f"{one.key}: {one.title}": [f for f in played if f.scenario is one] for one in SCENARIOS}
    for name, group in (groups | {"All": played}).items():
        yield _row([name, len(group), *(sum(finding.excess[mode] == 0 for finding in group) for mode in Mode)])


def unlike_transformers(census: Mapping[str, Sequence[Finding]]) -> Iterator[str]:
    """The templates that the server renders otherwise, with how many scenarios that shows in."""
    yield from _heading(["Template", "Differs", "Matters", "Refused by transformers"])
    for name, findings in census.items():
        comparisons = [finding.comparison for finding in findings]
        differing = sum(bool(one.differences) for one in comparisons)
        refused = sum(bool(one.refusal) for one in comparisons)
        if differing or refused:
            yield _row([name, differing, sum(one.matters for one in comparisons), refused])


def exceptions(census: Mapping[str, Sequence[Finding]]) -> Iterator[str]:
    """Every case that was not played, was refused, or that `keep_reasoning` or a pause does not mend."""
    for name, findings in census.items():
        causes: dict[str, list[str]] = {}
        for finding in findings:
            if finding.skipped:
                causes.setdefault(f"not played: {finding.skipped}", []).append(finding.scenario.key)
                continue
            for mode, refusal in finding.refusals.items():
                causes.setdefault(f"refused ({mode}): {refusal}", []).append(finding.scenario.key)
            if modes := [mode for mode in (Mode.KEEP, Mode.PAUSE) if finding.excess[mode] != 0]:
                cause = f"waits with {' and '.join(modes)}: {', '.join(finding.drifts)}"
                causes.setdefault(cause, []).append(finding.scenario.key)
        yield from (f"- {name} ({', '.join(keys)}): {cause}" for cause, keys in causes.items())


def _cell(finding: Finding) -> str:
    return "/".join("!" if tokens is None else str(tokens) for tokens in finding.excess.values()) or "-"


def _heading(names: Sequence[str]) -> list[str]:
    return [_row(names), "|" + "---|" * len(names)]


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    main()
