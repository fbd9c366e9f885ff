"""The `monitor` key, refused keys, and the dashboard."""

import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support.dashboard import DASHBOARD, TARGETS
from warmslot.api.built_in import BuiltInRoutes
from warmslot.plugin import Rights

KEYS = [{"key": "scrape", "monitor": True}, {"key": "ann-secret", "name": "ann"}, {"key": "boss", "admin": True}]
SCRAPE, ANN, BOSS = ({"x-api-key": entry["key"]} for entry in KEYS)


async def samples(proxy):
    text = await (await proxy.client.get("/metrics", headers=SCRAPE)).text()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_a_monitor_reads_status_and_metrics_and_nothing_else(serve):
    proxy = await serve(api_keys=KEYS, log_prompts=True)
    await proxy.chat("A secret", headers=ANN)
    built_in = BuiltInRoutes(proxy.engine)
    routes = [
        (one.method, one.path) for one in built_in.register_routes() if one.rights not in (Rights.NONE, Rights.PAGE)
    ]
    routes += [("POST", path) for path in (*built_in.register_dialects(), "/api/chat")]
    allowed = {}
    for method, path in routes:
        response = await proxy.client.request(method, path, headers=SCRAPE)
        if response.status != 403:
            allowed[path] = response.status
    assert allowed == dict.fromkeys(("/admin/status", "/admin/history", "/admin/view", "/metrics", "/slots"), 200)
    for path in allowed:
        text = await (await proxy.client.get(path, headers=SCRAPE)).text()
        assert not re.search(r"secret|\bann\b", text)
        assert (await proxy.client.get(path, headers=ANN)).status == 403


async def test_refused_keys_are_all_counted_and_a_few_are_logged_without_the_key(serve, caplog):
    proxy = await serve(api_keys=KEYS)
    for _ in range(5):
        await proxy.get("/v1/responses/mistyped?key=mistyped", {"Authorization": "Bearer mistyped"})
    await proxy.get("/mistyped")
    await proxy.get("/admin/status", ANN)
    counts = {"missing": 1, "wrong": 5, "forbidden": 1}
    assert (await proxy.get("/admin/status", SCRAPE))[1]["refused_keys"] == counts
    counted = [one for one in await samples(proxy) if one.name == "warmslot_refused_keys_total"]
    assert {one.labels["reason"]: one.value for one in counted} == counts
    assert [line for line in caplog.messages if line.startswith("Refused")] == [
        "Refused a call with a wrong key, from 127.0.0.1 to /v1/responses/{id} (1 since the start).",
        "Refused a call with no key, from 127.0.0.1 to an unknown route (1 since the start).",
        "Refused a call with a key that lacks the right, from ann to /admin/status (1 since the start).",
    ]
    records = (await proxy.get("/admin/requests", BOSS))[1]["data"]
    assert [record["status"] for record in records] == [403, 401, 401]
    assert "mistyped" not in str(records)


async def test_every_query_of_the_dashboard_names_real_metrics_and_their_labels(serve):
    proxy = await serve(api_keys=KEYS)
    await proxy.chat("Hi", headers=ANN)
    await proxy.record(1)
    stats = proxy.engine.request_log.stats["chat"]
    stats.missed_tokens["eviction"] = stats.stops["loop"] = 1
    labels = {sample.name: set(sample.labels) for sample in await samples(proxy)}

    for target in TARGETS:
        query = target["expr"]
        names = re.findall(r"warmslot_\w+", query)
        used = set(re.findall(r"\{(\w+)=", query)) | set(
            re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        )
        assert names
        assert all(used <= labels[name] for name in names), query
        assert set(re.findall(r"\{\{(\w+)", target.get("legendFormat", ""))) <= used, query
    (query,) = (one["query"] for one in DASHBOARD["templating"]["list"] if one["type"] == "query")
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert label in labels[name]
