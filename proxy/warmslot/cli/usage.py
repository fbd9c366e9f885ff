"""`warmslot usage`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warmslot.cli import client
from warmslot.cli.common import ConfigOption
from warmslot.errors import RequestError, SetupError


def usage(
    config: ConfigOption = None,
    url: client.UrlOption = None,
    first: Annotated[str | None, typer.Option("--from", metavar="DAY", help="The first day, as 2026-01-31.")] = None,
    last: Annotated[str | None, typer.Option("--to", metavar="DAY", help="The last day.")] = None,
    name: Annotated[str | None, typer.Option(help="Only the key with this name.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    by: Annotated[str | None, typer.Option(metavar="LIST", help="Sum by some of day,name,model.")] = None,
    mine: Annotated[bool, typer.Option("--mine", help="Only the key's own, which needs no admin.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print what /admin/usage answers.")] = False,
) -> None:
    """Show requests and tokens by key, model and day.

    The key is WARMSLOT_API_KEY, or an admin key of --config.
    """
    import json

    from warmslot.usage import report

    given = zip(report.FILTERS, (first, last, name, model, by), strict=True)
    table = _fetch(config, url, {key: value for key, value in given if value is not None}, mine=mine)
    if as_csv:
        typer.echo(report.as_csv(table).encode(), nl=False)
    elif as_json:
        typer.echo(json.dumps(table, indent=2))
    else:
        _print(table)


def _fetch(config: Path | None, url: str | None, query: dict[str, str], *, mine: bool) -> Any:
    """From the state folder, if the configured Warmslot is not running."""
    from urllib.parse import urlencode

    from warmslot.config_loader import ConfigSource

    settings = ConfigSource(config).load().config
    try:
        return client.get(settings, url, f"/{'v1' if mine else 'admin'}/usage?{urlencode(query)}")
    except client.NotRunningError:
        from warmslot.models.resources import state_folder
        from warmslot.usage.report import report
        from warmslot.usage.store import UsageStore

        state = state_folder(settings)
        if url or mine or not UsageStore(state).exists():
            raise
    typer.echo(f"No Warmslot answers at {settings.listen.url}. These are the totals saved in {state}.", err=True)
    try:
        return report(UsageStore(state).read(), query)
    except RequestError as error:
        raise SetupError(error.message) from None


def _print(table: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    totals = table["totals"]
    shown = Table(box=None, show_footer=len(table["data"]) > 1)
    for index, column in enumerate(table["columns"]):
        footer = _cell(totals[column]) if column in totals else "" if index else "Total"
        title = column.removesuffix("_tokens").capitalize()
        shown.add_column(title, footer, justify="right" if column in totals else "left", overflow="fold")
    for row in table["data"]:
        shown.add_row(*map(_cell, row.values()))
    Console(markup=False, emoji=False).print(shown)
    if limit := table.get("tokens_per_day"):
        typer.echo(f"{table['tokens_today']:,} of today's {limit:,} tokens are used.")


def _cell(value: str | int) -> str:
    """A plugin may have taken a name from a client, so none may steer the terminal."""
    if isinstance(value, int):
        return f"{value:,}"
    return (value if value.isprintable() else repr(value)) or "-"
