"""The manifests and discovery, against a real API server."""

from pathlib import Path

import pytest
import yaml

from tests.support.kubernetes import ApiServer
from tests.support.serving import Warmslot, wait_for
from tests.support.talk import QUICK, user
from warmslot.config.loading import Source

FILES = sorted((Path(__file__).parents[2] / "deploy/kubernetes").glob("*.yaml"))
MANIFESTS = [manifest for path in FILES for manifest in yaml.safe_load_all(path.read_text())]
CONFIGS = {one["metadata"]["name"]: one["data"]["warmslot.yaml"] for one in MANIFESTS if one["kind"] == "ConfigMap"}
KEYS = {"NODE_KEY": "node", "CLIENT_KEY": "client"}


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


def test_the_api_would_have_refused_a_misspelt_manifest(api):
    deployment = next(manifest for manifest in MANIFESTS if manifest["kind"] == "Deployment")
    with pytest.raises(AssertionError, match="replicaz"):
        api.apply(deployment | {"spec": deployment["spec"] | {"replicaz": 1}})


@pytest.mark.parametrize("name", ["warmslot-node", "warmslot-front"])
def test_the_configurations_in_the_manifests_load(name, tmp_path, monkeypatch):
    for variable, value in KEYS.items():
        monkeypatch.setenv(variable, value)
    (tmp_path / "warmslot.yaml").write_text(CONFIGS[name])
    assert list(Source(tmp_path / "warmslot.yaml").load().config.models) == ["chat"]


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
