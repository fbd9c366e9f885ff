"""The manifests and discovery, against a real API server."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, user
from tests.support.kubernetes import ApiServer
from warmslot.config.schema import KubernetesService
from warmslot.config_loader import ConfigSource
from warmslot.remote.kubernetes import follow

FILES = sorted((Path(__file__).parents[2] / "deploy/kubernetes").glob("*.yaml"))
MANIFESTS = [manifest for path in FILES for manifest in yaml.safe_load_all(path.read_text())]
CONFIGS = {one["metadata"]["name"]: one["data"]["warmslot.yaml"] for one in MANIFESTS if one["kind"] == "ConfigMap"}
KEYS = {"NODE_KEY": "node", "CLIENT_KEY": "client", "CACHE_BUCKET": "s3://team/warmslot", "CACHE_SECRET": "secret"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        for manifest in MANIFESTS:
            server.apply(manifest)
        yield server


def endpoint_slice(name, node, *, ready=True, service="warmslot-node"):
    # The API refuses a loopback address as IPv4, but takes it as a name.
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "FQDN",
        "ports": [{"name": "http", "port": node.port}],
        "endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": ready}, "nodeName": name}],
    }


@pytest.mark.slow
def test_the_api_would_have_refused_a_misspelt_manifest(api):
    deployment = next(manifest for manifest in MANIFESTS if manifest["kind"] == "Deployment")
    with pytest.raises(AssertionError, match="replicaz"):
        api.apply(deployment | {"spec": deployment["spec"] | {"replicaz": 1}})


@pytest.mark.parametrize("name", ["warmslot-node", "warmslot-front"])
def test_the_configurations_in_the_manifests_load(name, tmp_path, monkeypatch):
    for variable, value in KEYS.items():
        monkeypatch.setenv(variable, value)
    (tmp_path / "warmslot.yaml").write_text(CONFIGS[name])
    assert list(ConfigSource(tmp_path / "warmslot.yaml").load().config.models) == ["chat"]


async def test_a_pod_of_a_dual_stack_service_is_listed_once(api, monkeypatch):
    # Only the listing is followed, so nothing connects to these addresses.
    families = {
        "a": ("IPv6", {"one": "2001:db8::1", "two": "2001:db8::2", "three": "2001:db8::3"}),
        "b": ("IPv4", {"one": "192.0.2.1", "two": "192.0.2.2"}),
    }
    for name, (family, pods) in families.items():
        endpoints = [
            {"addresses": [address], "nodeName": "shared", "targetRef": {"kind": "Pod", "name": pod, "uid": pod}}
            for pod, address in pods.items()
        ]
        piece = endpoint_slice(name, SimpleNamespace(port=80), service="dual")
        api.apply(piece | {"addressType": family, "endpoints": endpoints})
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig("warmslot-front")))
    updates = asyncio.Queue()
    following = asyncio.create_task(follow(KubernetesService(service="dual"), updates.put_nowait))
    try:
        assert set(await updates.get()) == {"http://192.0.2.1:80", "http://192.0.2.2:80", "http://[2001:db8::3]:80"}
    finally:
        following.cancel()
        await asyncio.wait([following])


@pytest.mark.slow
def test_a_front_follows_the_ready_nodes_and_outlasts_the_api(api, tmp_path_factory):
    def node():
        return Warmslot(tmp_path_factory.mktemp("node"), QUICK, api_keys=["node"], key="node")

    env = KEYS | {"KUBECONFIG": str(api.kubeconfig("warmslot-front"))}
    settings = yaml.safe_load(CONFIGS["warmslot-front"])
    with (
        node() as one,
        node() as two,
        Warmslot(tmp_path_factory.mktemp("front"), env=env, key="client", **settings) as front,
    ):

        def sees(*nodes):
            urls = {node.url for node in nodes}
            wait_for(lambda: {seen["url"] for seen in front.status()["nodes"] if seen["up"]} == urls, "the nodes")
            return front.call("/v1/chat/completions", {"messages": [user("Hello")], "max_tokens": 1})[0]

        assert sees() == 503
        api.apply(endpoint_slice("elsewhere", two, service="another"))
        api.apply(endpoint_slice("one", one))
        assert sees(one) == 200
        api.apply(endpoint_slice("two", two))
        assert sees(one, two) == 200
        api.apply(endpoint_slice("one", one, ready=False))
        assert sees(two) == 200

        api.process.kill()
        wait_for(lambda: "Can't read the EndpointSlices" in front.log, "the warning")
        assert sees(two) == 200
        api.start()
        api.apply(endpoint_slice("one", one))
        api.call("DELETE", api.path(endpoint_slice("two", two)))
        assert sees(one) == 200
