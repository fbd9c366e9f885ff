"""Install the agents, then run them and the servers in a network namespace that has only loopback."""

import dataclasses
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import orjson
import typer

from benchmarks.clients.sessions import agents
from benchmarks.clients.sessions.agents import ARGUMENTS, SESSIONS, Session
from benchmarks.clients.sessions.measure import Result, measure, replay
from benchmarks.clients.tap import Exchange, Tap
from benchmarks.isolation import isolate
from benchmarks.packages import PACKAGES, installed
from benchmarks.support import models, programs, serving

MODELS = {"plain": models.tiny_model, "hybrid": models.hybrid_model}


def main(
    client: Annotated[list[str] | None, typer.Option("--client", "-c", help=f"Any of {', '.join(ARGUMENTS)}.")] = None,
    installs: Annotated[Path | None, typer.Option(file_okay=False, help="Where the agents are installed.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures.")] = None,
) -> None:
    """Start new sessions of each real agent, in one folder and then in several, with Warmslot and a bare server."""
    if unknown := [name for name in client or () if name not in ARGUMENTS]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(ARGUMENTS)}", param_hint="--client")
    node = programs.installed("nodejs-22", "nodejs 22.*")  # Qwen Code needs it.
    folders = {name: [installed(name, installs), node] for name in client or ARGUMENTS}
    files = {kind: build() for kind, build in MODELS.items()}
    models.llama_server()
    isolate()

    results: dict[str, list[Result]] = {}
    for name, path in folders.items():
        with tempfile.TemporaryDirectory() as scratch:
            results |= _run(name, path, files, Path(scratch))
    typer.echo(_report(results))
    if json_file:
        figures = {row: list(map(dataclasses.asdict, sessions)) for row, sessions in results.items()}
        json_file.write_bytes(orjson.dumps(figures, option=orjson.OPT_INDENT_2))
    raise typer.Exit(any(one.problem for row, sessions in results.items() if "Warmslot" in row for one in sessions))


def _run(agent: str, path: list[Path], files: dict[str, Path], folder: Path) -> dict[str, list[Result]]:
    """The agent talks to the first endpoint. The others get the very same requests."""
    recorded: dict[Session, list[Exchange]] = {}

    def hold(session: Session, endpoint: serving.Endpoint) -> list[Exchange]:
        if session in recorded:
            return replay(recorded[session], endpoint)
        tap = Tap(endpoint.port)
        with tap.running():
            if failure := agents.hold(session, agent, path, tap.url, folder / "home"):
                sys.exit(f"{agent} failed: {failure}")
        return recorded.setdefault(session, tap.exchanges)

    results: dict[str, list[Result]] = {}
    for (kind, model), server in itertools.product(files.items(), ("Warmslot", "bare")):
        row = f"{agent} {PACKAGES[agent].version}, {kind}, {server}"
        results[row] = measure(
            hold, agents.sessions_of(agent), model, folder / f"{kind}-{server}", is_bare=server == "bare"
        )
        typer.echo(f"{row}: {', '.join(f'{one.share:.1%}' for one in results[row])}", err=True)
    return results


def _report(results: dict[str, list[Result]]) -> str:
    header = ["Agent, model, server", "Tokens of a session", *(one.column for one in SESSIONS if one.column)]
    rows, notes = [header, ["---"] * len(header)], []
    for row, sessions in results.items():
        shown = [one for session, one in zip(SESSIONS, sessions, strict=False) if session.column]
        cells = [f"{one.share:.1%} ({one.prompt_tokens - one.cached_tokens:,})" for one in shown]
        rows.append([row, f"{sessions[0].prompt_tokens:,}", *cells, *["-"] * (len(SESSIONS) - len(sessions))])
        notes += [f"- {row}, session {number}: {one.problem}." for number, one in enumerate(sessions, 1) if one.problem]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    legend = "Cells are the share of all prompt tokens that was reused, and the tokens evaluated."
    return "\n\n".join([table, legend, "\n".join(notes) or "Each prompt held its own folder and no other."])


if __name__ == "__main__":
    typer.run(main)
