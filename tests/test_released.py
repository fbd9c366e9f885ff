"""Whatever a release has offered stays. Add to `released.json` at each release, and never take from it."""

import json
from pathlib import Path

import pytest

from tests.support import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("kind", ["python_api", "config_keys", "commands", "error_codes"])
def test_every_name_stays(kind):
    assert set(RELEASED[kind]) - set(getattr(surface, kind)()) == set()


async def test_every_route_metric_and_status_field_stays(in_process):
    proxy = await in_process.start()
    await proxy.reload(models=proxy.config["models"] | {"far": {"urls": [await in_process.bare_server()]}})
    await proxy.chat("Hello")
    await proxy.record(1)
    shown = {path: (await proxy.get(f"/admin/{path}"))[1] for path in ("status", "requests", "history")}
    assert set(RELEASED["status_fields"]) - surface.fields(shown) == set()
    assert set(RELEASED["metrics"]) - surface.metrics(await (await proxy.session.get("/metrics")).text()) == set()
    for method, path in map(str.split, RELEASED["routes"]):
        async with proxy.session.request(method, path, json={}) as response:
            assert f": {method} {path}" not in await response.text()
    assert ": GET /nowhere" in await (await proxy.session.get("/nowhere")).text()
