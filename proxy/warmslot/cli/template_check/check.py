"""Playing every scenario through one template, on a bare server and through Warmslot."""

import asyncio
import contextlib
import enum
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from warmslot.cli.template_check import scripted_model
from warmslot.cli.template_check.reference import Comparison, Reference
from warmslot.cli.template_check.reply_search import (
    Conversation,
    Step,
    UnguessedError,
    UnplayableError,
    cause_of,
    says,
    search_replies,
)
from warmslot.cli.template_check.scenarios import SCENARIOS, Scenario
from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp.binary import command_of
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON
from warmslot.service import Service

POLL_SECONDS = 0.005


class Mode(enum.StrEnum):
    BARE = "bare"
    NO_PAUSE = "no pause"
    KEEP = "keep_reasoning"
    PAUSE = "pause"


_SETTINGS = {
    Mode.NO_PAUSE: {"prefill": False},
    Mode.KEEP: {"prefill": False, "keep_reasoning": True},
    Mode.PAUSE: {},
}


@dataclass(frozen=True)
class Finding:
    scenario: Scenario

    skipped: str | None = None
    """Why the scenario was not played."""

    may_apply: bool = False
    """Whether that is a limit of this check, rather than of the template."""

    drifts: list[str] = field(default_factory=list)

    excess: dict[Mode, int | None] = field(default_factory=dict)
    """Tokens waited for beyond each new turn's own. None if a reply did not come back as it was spoken."""

    refusals: dict[Mode, str] = field(default_factory=dict)
    """Why, where a request was refused. The excess is None there too."""

    comparison: Comparison = field(default_factory=Comparison)
    """Of a bare server's prompts with those of transformers."""


async def check_template(template: str, llama_server: Path, scenarios: Sequence[Scenario] = SCENARIOS) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="warmslot-") as folder:
        model = scripted_model.write(Path(folder, "scripted.gguf"), template)
        async with _bare(model, llama_server) as bare, _proxy(model, llama_server) as proxy:
            reference = await asyncio.to_thread(Reference, template)
            return [
                replace(await _examine(scenario, bare, proxy), comparison=await reference.compare(scenario, bare))
                for scenario in scenarios
            ]


async def _examine(scenario: Scenario, bare: Client, proxy: Client) -> Finding:
    try:
        steps = await search_replies(scenario, bare)
    except UnplayableError as reason:
        return Finding(scenario, skipped=str(reason), may_apply=isinstance(reason, UnguessedError))
    finding = Finding(scenario, drifts=list(dict.fromkeys(step.drift for step in steps if step.drift)))
    for mode in Mode:
        try:
            finding.excess[mode] = await _play(scenario, steps, mode, bare if mode is Mode.BARE else proxy)
        except UpstreamError as error:
            finding.excess[mode] = None
            finding.refusals[mode] = cause_of(error)
    return finding


async def _play(scenario: Scenario, steps: Sequence[Step], mode: Mode, client: Client) -> int | None:
    conversation = Conversation(scenario)
    excess = 0
    for step in steps:
        answer = await client.post("/v1/chat/completions", conversation.body(step.text) | {"model": _name(mode)})
        reply = answer["choices"][0]["message"]
        if not says(reply, step.line):
            return None
        conversation.add(step.text, reply)
        if step is not steps[0]:
            excess += max(answer["timings"]["prompt_n"] - step.new_tokens, 0)
        if mode is Mode.PAUSE:
            await _pause(client)
    return excess


async def _pause(proxy: Client) -> None:
    def is_busy(model: JSON) -> bool:
        return bool(model["prefills"]) or model["servers"][0]["slots"][0]["state"] != "idle"

    while is_busy((await proxy.get("/admin/status"))["models"][_name(Mode.PAUSE)]):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


def _name(mode: Mode) -> str:
    return mode.name.lower()


@contextlib.asynccontextmanager
async def _bare(model: Path, llama_server: Path) -> AsyncIterator[Client]:
    argv = [*command_of(llama_server), "--model", str(model), "--parallel", "1", "--cache-ram", "0"]
    argv += [*scripted_model.ARGS, "--no-prefill-assistant"]
    server = Server("bare", Command(argv, environment({}), model.parent), model.parent)
    try:
        try:
            await server.start()
        except SetupError:
            assert server.process
            raise SetupError(f"The server does not take this template. {server.process.cause}") from None
        yield server.client
    finally:
        await server.stop()


@contextlib.asynccontextmanager
async def _proxy(model: Path, llama_server: Path) -> AsyncIterator[Client]:
    key = secrets.token_hex()
    models = {
        _name(mode): {
            "model": str(model),
            "slots": 1,
            "args": [*scripted_model.ARGS],
            "plugins": {"canonicalize": settings},
        }
        for mode, settings in _SETTINGS.items()
    }
    config = {"llama_server": str(llama_server), "state_dir": "state", "api_keys": [key], "models": models}
    path = model.with_name("warmslot.yaml")
    path.write_text(yaml.safe_dump(config))
    source = ConfigSource(path, listen="127.0.0.1:0")
    service = Service(source, source.load())
    running = asyncio.create_task(service.run())
    ready = asyncio.create_task(service.ready.wait())
    try:
        await asyncio.wait([running, ready], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        client = Client(service.url, key)
        try:
            yield client
        finally:
            await client.close()
    finally:
        ready.cancel()
        service.stop()
        await running
