"""A model's LoRA adapters.

The server can change their scales for everyone, but would then reuse what it had evaluated with the old ones. So
the scales are kept here, and go with each request, as a `lora` of the client's own would.
"""

from collections.abc import Mapping
from pathlib import PurePath

from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.slots.backend import LocalBackend


async def list_adapters(engine: Engine, model: str | None) -> list[JSON]:
    async with engine.using(model) as backend:
        adapters: list[JSON] = await backend.get("/lora-adapters")
        chosen = {one["id"]: one for one in engine.find(model).adapters}
    return [one | {"path": PurePath(one["path"]).name} | chosen.get(one["id"], {}) for one in adapters]


async def set_adapters(engine: Engine, model: str | None, scales: Mapping[int, float]) -> None:
    """As on a bare server, an adapter that is left out gets a scale of 0."""
    async with engine.using(model) as backend:
        if not isinstance(backend, LocalBackend):
            raise RequestError("The model runs elsewhere. Ask there.", status=409, code="remote_model")
        at_launch = {one["id"]: one["scale"] for one in await backend.get("/lora-adapters")}
        if unknown := scales.keys() - at_launch.keys():
            raise RequestError(f"The model has no adapter {min(unknown)}.", code="invalid_value", param="id")
        wanted = {number: float(scales.get(number, 0)) for number in at_launch}
        chosen = [{"id": number, "scale": scale} for number, scale in wanted.items()]
        engine.find(model).adapters = [] if wanted == at_launch else chosen
