"""The examples in `deploy/`, with a real Caddy and a real Prometheus."""

import ssl
from urllib.parse import urlencode

import openai
import pytest
import yaml

from benchmarks.support import programs
from benchmarks.support.serving import Endpoint, Warmslot, free_port, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, user
from tests.support.dashboard import DEPLOY, TARGETS

pytestmark = pytest.mark.slow

KEYS = [{"key": "web", "name": "web", "user_header": "X-User", "admin": True}, {"key": "scrape", "monitor": True}]
# Caddy would otherwise take fixed ports, and add its authority to the system's.
CONTAINED = "{\nadmin off\nskip_install_trust\nauto_https disable_redirects\ndefault_bind 127.0.0.1\n}\n"


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    plugins = {"loop_guard": {"max_tokens": 1500}}
    with Warmslot(tmp_path_factory.mktemp("warmslot"), QUICK, key="web", api_keys=KEYS, plugins=plugins) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def caddy(warmslot, tmp_path_factory):
    """Its address, and its authority's certificate."""
    folder, port = tmp_path_factory.mktemp("caddy"), free_port()
    (folder / "Caddyfile").write_text(f"{CONTAINED}import {DEPLOY / 'Caddyfile'}\n")
    env = {"WARMSLOT_SITE": f"localhost:{port}", "WARMSLOT_ADDRESS": f"127.0.0.1:{warmslot.port}"}
    env |= dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(folder))
    program = programs.installed("caddy-2.11", "caddy 2.11.*") / "caddy"
    process = Endpoint([program, "run", "--config", folder / "Caddyfile"], port, folder / "log", env)
    try:
        wait_for(lambda: "certificate obtained" in process.log, "Caddy's certificate")
        yield f"localhost:{port}", folder / "caddy/pki/authorities/local/root.crt"
    finally:
        process.stop()


def test_a_stream_passes_through_tls_as_it_is_written_and_ends_when_its_client_leaves(warmslot, caddy):
    site, authority = caddy
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=authority))
    client = openai.OpenAI(base_url=f"https://{site}/v1", api_key="web", http_client=trusting)
    asked = {"model": "chat", "messages": [user("Hi")], "extra_headers": {"X-User": "ann"}, "extra_body": ENDLESS}
    with client.chat.completions.create(**asked, stream=True) as stream:
        first = next(stream)
    record = warmslot.record({"id": first.id})
    assert (record["caller"], record["status"]) == ("web/ann", 499)


def test_prometheus_has_an_answer_to_every_query_of_the_dashboard(warmslot, caddy, tmp_path):
    site, authority = caddy
    config = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
    (job,) = config["scrape_configs"]
    job |= {"tls_config": {"ca_file": str(authority)}, "scrape_interval": "1s"}
    job["static_configs"][0]["targets"] = [site]
    job["authorization"]["credentials_file"] = "key"
    (tmp_path / "key").write_text("scrape\n")
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [programs.installed("prometheus-2.34", "prometheus 2.34.*") / "prometheus"]
    command += [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    command += [f"--web.listen-address=127.0.0.1:{port}"]

    def answer(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "1m").replace("$__range", "6h")
        return prometheus.ok("/api/v1/query?" + urlencode({"query": query}))["data"]["result"]

    warmslot.chat([user("Hi")], **ENDLESS)
    conversation = Conversation("miss", system="Be brief.")
    conversation.ask(warmslot)
    conversation.messages[0]["content"] = "Be kind."
    assert warmslot.record(conversation.ask(warmslot))["miss"]
    with Endpoint(command, port, tmp_path / "log", health="/-/ready") as prometheus:
        for target in TARGETS:
            wait_for(lambda: answer(target["expr"]), target["expr"])  # noqa: B023
