"""`warmslot status`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from warmslot.cli import client
from warmslot.cli.common import ConfigOption
from warmslot.observability.units import count, counted, duration, prefilled, share, size

BAR_WIDTH = 24


def status(
    config: ConfigOption = None,
    url: client.UrlOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what /admin/status answers.")] = False,
) -> None:
    """Show what a running Warmslot is doing.

    The key is WARMSLOT_API_KEY, or an admin key of --config.
    """
    import json

    from warmslot.config_loader import ConfigSource

    state = client.get(ConfigSource(config).load().config, url, "/admin/status")
    typer.echo(json.dumps(state, indent=2) if as_json else "\n".join(_lines(state)))


def _lines(state: dict[str, Any]) -> Iterator[str]:
    totals = state["totals"]
    store = state["snapshots"]
    reused = totals["reused_tokens"]
    yield (
        f"Up {duration(state['uptime_seconds'])}: {counted(totals['requests'], 'request')}, "
        f"{counted(reused, 'token')} reused "
        f"({share(reused, reused + totals['evaluated_tokens'])}), {duration(totals['saved_seconds'])} of waiting saved"
    )
    memory, disk = (size(store[tier]["bytes"]) for tier in ("memory", "disk"))
    yield f"Snapshots: {store['count']}, {memory} in memory, {disk} on disk"
    if shared := store.get("shared"):
        state_of_store = shared["problem"] or f"{size(shared['bytes'])} of {size(shared['limit'])}"
        yield f"Shared in {shared['location']}: {state_of_store}; {shared['waiting']} to upload"
    for name, model in state["models"].items():
        outage = model.get("outage") or model["failure"]
        standing = "down" if outage and model["state"] != "loading" else model["state"]
        yield f"\n{name}: {standing}, {model['waiting']} queued, {counted(model['restarts'], 'restart')}"
        for title in ("misses", "stopped"):
            if model[title]:
                yield f"  {title}: {', '.join(f'{word} {times}' for word, times in model[title].items())}"
        if outage:
            yield f"  {outage}"
        for loss in model.get("lost", {}).values():
            yield f"  lost {loss}"
        for worker in model.get("nodes", ()):
            yield f"  {worker['url']}: {worker['failure'] or worker['kind']}"
        for number, server in enumerate(model.get("servers", ())):
            for slot in server["slots"]:
                bar = "#" * min(math.ceil(BAR_WIDTH * slot["tokens"] / model["context"]), BAR_WIDTH)
                doing = slot["state"] if server["up"] else "down"
                doing += f" {prefilled(slot)}" if doing == "prefill" else ""
                yield f"  slot {number}.{slot['id']} [{bar:<{BAR_WIDTH}}] {count(slot['tokens']):>7} {doing}"
