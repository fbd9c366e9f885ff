"""Install the clients, then run them and the servers in a network namespace that has only loopback."""

import dataclasses
from pathlib import Path
from typing import Annotated

import orjson
import typer

from benchmarks.clients.conversation import Outcome, converse
from benchmarks.clients.drivers import DRIVERS
from benchmarks.isolation import isolate
from benchmarks.packages import PACKAGES, installed
from benchmarks.support import models

HEADER = ["Client", "Route", "Works", "Reused (tokens evaluated)", "Bare: works", "Bare: reused (tokens evaluated)"]


def main(
    client: Annotated[list[str] | None, typer.Option("--client", "-c", help=f"Any of {', '.join(DRIVERS)}.")] = None,
    installs: Annotated[Path | None, typer.Option(file_okay=False, help="Where the clients are installed.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures.")] = None,
) -> None:
    """Hold a three-turn conversation from each real client, with Warmslot and with a bare llama-server."""
    if unknown := [name for name in client or () if name not in DRIVERS]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(DRIVERS)}", param_hint="--client")
    programs = {name: installed(name, installs) for name in client or DRIVERS}
    models.llama_server()
    isolate()

    results = {}
    for name, folder in programs.items():
        results[name] = ours, bare = converse(DRIVERS[name], folder, {}), converse(DRIVERS[name], folder, None)
        typer.echo(f"{name}: {ours.problem or 'works'}; bare: {bare.problem or 'works'}", err=True)
    typer.echo(_report(results))
    if json_file:
        figures = {
            name: dict(zip(("warmslot", "bare"), map(dataclasses.asdict, pair), strict=True))
            for name, pair in results.items()
        }
        json_file.write_bytes(orjson.dumps(figures, option=orjson.OPT_INDENT_2))
    raise typer.Exit(any(ours.problem for ours, _ in results.values()))


def _report(results: dict[str, tuple[Outcome, Outcome]]) -> str:
    rows, notes = [HEADER, ["---"] * len(HEADER)], []
    for name, (ours, bare) in results.items():
        rows.append([f"{name} {PACKAGES[name].version}", ", ".join(ours.paths), *_cells(ours), *_cells(bare)])
        for number, one in enumerate(ours.follow_ups, 1):
            if miss := one.miss:
                notes.append(f"- {name}, follow-up {number}: missed {miss['tokens']} tokens, as {miss['detail']}.")
            elif one.is_cold:
                notes.append(f"- {name}, follow-up {number}: a miss that Warmslot did not explain.")
        if ours.ignored:
            notes.append(f"- {name}: reported as ignored: {', '.join(ours.ignored)}.")
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [table, "\n".join(notes)]))


def _cells(outcome: Outcome) -> list[str]:
    shares = (
        f"{one.cached_tokens / one.prompt_tokens:.1%} ({one.prompt_tokens - one.cached_tokens})"
        for one in outcome.follow_ups
        if one.prompt_tokens
    )
    return ["no" if outcome.problem else "yes", ", ".join(shares)]


if __name__ == "__main__":
    typer.run(main)
