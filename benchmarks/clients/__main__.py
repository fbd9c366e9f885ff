"""Install the clients, then run them and the servers in a network namespace that has only loopback."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import orjson
import typer

from benchmarks.clients.conversation import Outcome, converse
from benchmarks.clients.drivers import DRIVERS
from benchmarks.clients.packages import PACKAGES, installed
from tests.support import models
from warmslot import paths

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
HEADER = ["Client", "Route", "Works", "Reused (tokens evaluated)", "Bare: works", "Bare: reused (tokens evaluated)"]


def main(
    client: Annotated[list[str] | None, typer.Option("--client", "-c", help=f"Any of {', '.join(DRIVERS)}.")] = None,
    installs: Annotated[Path | None, typer.Option(file_okay=False, help="Where the clients are installed.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures.")] = None,
    inside: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Hold a three-turn conversation from each real client, with Warmslot and with a bare llama-server."""
    if unknown := [name for name in client or () if name not in DRIVERS]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(DRIVERS)}", param_hint="--client")
    root = (installs or paths.home() / "benchmark-clients").resolve()
    programs = {name: installed(name, root) for name in client or DRIVERS}
    models.llama_server()
    if not inside:
        _enter_namespace()
    _raise_loopback()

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


def _enter_namespace() -> None:
    try:
        subprocess.run([*UNSHARE, "true"], check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit("No network namespace could be made with `unshare`. The clients are never run outside one.")
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-m", "benchmarks.clients", *sys.argv[1:], "--inside"])


def _raise_loopback() -> None:
    """A new namespace has no address at all, not even loopback's."""
    if subprocess.run(["ip", "-oneline", "address"], check=True, capture_output=True).stdout:
        sys.exit("This is not a fresh network namespace. The clients are never run outside one.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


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
