"""Fronts, and the nodes and bare servers behind them, each a process of its own."""

import base64
import contextlib
import io
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from benchmarks.support import models
from benchmarks.support.forcing import scripted_file, talk
from benchmarks.support.serving import Bare, Warmslot, free_port, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, TURN_MARKUP, Conversation, evaluated, prose, reused, user
from benchmarks.support.templates import assistant
from warmslot.cli.template_check import scripted_model

CHAT = "/v1/chat/completions"
HELLO = [user("Hello")]


class RuntimePaths(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def start(self, model=None, **settings):
        (folder := self._folder / str(free_port())).mkdir()
        return self.enter_context(Warmslot(folder, model, **settings))

    def node(self):
        return self.start(QUICK | {"slots": 4}, api_keys=["node"], key="node")

    def router(self, behind, **settings):
        return self.start(models={"chat": {"urls": [one.url for one in behind], "api_key": "node"}}, **settings)

    def bare(self, model, *args):
        return self.enter_context(Bare(self._folder, model, *args))


@pytest.fixture
def cluster(tmp_path):
    with RuntimePaths(tmp_path) as stack:
        yield stack


def served(nodes):
    return [len(node.ok("/admin/requests")["data"]) for node in nodes]


def test_two_routers_keep_conversations_on_their_nodes_through_growth_and_loss(cluster):
    nodes = [cluster.node() for _ in range(3)]
    routers = [cluster.router(nodes) for _ in range(2)]
    conversations = [Conversation(number, 60, system=prose("shared", 200)) for number in range(30)]
    chance = random.Random(1)

    def turn():
        chosen = [chance.choice(routers) for _ in conversations]
        with ThreadPoolExecutor(len(conversations)) as pool:
            return list(pool.map(lambda conversation, router: conversation.ask(router, 40), conversations, chosen))

    turn()
    wait_for(lambda: sum(served(nodes)) == 30, "the records")
    assert max(served(nodes)) <= 15
    floor = 40 + TURN_MARKUP - 1
    assert sum(evaluated(answer) for _ in range(2) for answer in turn()) <= 1.05 * 60 * floor

    nodes.append(cluster.node())
    for router in routers:
        router.config["models"]["chat"]["urls"].append(nodes[-1].url)
        assert router.reload()
    assert sum(evaluated(answer) > floor + 1 for answer in turn()) <= 10

    nodes[0].servers()[0].suspend()
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(turn)
        wait_for(lambda: nodes[0].ok("/warmslot/v1/peer")["busy"], "requests to reach the node")
        nodes[0].process.kill()
        assert len(answers.result()) == 30
    assert sum(router.status()["events"].get("failover", 0) for router in routers)


def test_a_router_passes_on_the_scope_the_notes_and_the_errors(cluster):
    router = cluster.router([cluster.node()], api_keys=["ann", "bob"], key="ann")
    secret = [user(prose("secret", 100))]
    router.chat(secret)
    assert reused(router.chat(secret)) > 100
    assert reused(router.chat(secret, {"Authorization": "Bearer bob"})) == 0

    *_, last = router.events(
        "/v1/chat/completions", {"messages": HELLO, "grammar": 'root ::= "[]" [ \\n]*', "ignore_eos": True}
    )
    assert last["warmslot"] == {"stopped": "whitespace"}
    status, answer = router.call("/v1/chat/completions", {"messages": [user(prose(0, 3000))], "stream": True})
    assert (status, answer["error"]["code"], answer["error"]["n_ctx"]) == (400, "context_length_exceeded", 2048)
    assert router.ok("/v1/models")["data"][0]["context_length"] == 2048


STOPPER = """
from warmslot.plugin import Plugin, hook

class Stopper(Plugin):
    @hook
    def rewrite_request(self, request):
        request.raw_stops += ("HALT",)
"""


def test_a_routers_stops_schemas_and_deletions_hold_on_its_node(cluster, tmp_path):
    (tmp_path / "stopper.py").write_text(STOPPER)
    node = cluster.node()
    router = cluster.router([node], api_keys=["ann"], key="ann", plugins={"stopper": {"path": tmp_path / "stopper.py"}})
    said = talk(router, "chat", HELLO, "Go on HALT more")
    assert (said.message["content"], said.answer["warmslot"]["stopped"]) == ("Go on ", "added_stop")

    form = {"name": "a", "strict": True, "schema": {"type": "integer", "enum": [3], "not": {"const": 3}}}
    body = {"messages": HELLO, "max_tokens": 40, "response_format": {"type": "json_schema", "json_schema": form}}
    status, answer = router.call(CHAT, body)
    assert (status, answer["error"]["code"]) == (422, "schema_violation")

    secret = {"input": prose("secret", 100), "max_output_tokens": 1}
    router.ok("/v1/responses", secret)
    stored = router.ok("/v1/responses", secret)
    assert stored["usage"]["input_tokens_details"]["cached_tokens"] > 100
    assert router.call(f"/v1/responses/{stored['id']}", method="DELETE")[0] == 200
    again = router.ok("/v1/responses", secret)
    assert again["usage"]["input_tokens_details"]["cached_tokens"] < 50

    node.stop()
    assert router.call(f"/v1/responses/{again['id']}", method="DELETE")[0] == 503
    assert router.call(f"/v1/responses/{again['id']}")[0] == 200


def test_a_frozen_node_is_left_and_a_stream_that_it_had_begun_ends_in_an_error(cluster):
    nodes = [cluster.node() for _ in range(2)]
    router = cluster.router(nodes)
    stream = router.events("/completion", {"prompt": "Go", **ENDLESS})
    next(stream)
    frozen = next(node for node in nodes if node.ok("/warmslot/v1/peer")["busy"])
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        assert all(router.chat([user(str(number))])["choices"] for number in range(4))
        assert list(stream)[-1]["error"]["code"] == "server_lost"
    finally:
        frozen.process.kill()


def test_with_no_node_up_the_cause_is_given(cluster):
    router = cluster.start(models={"chat": {"urls": [cluster.node().url], "api_key": "wrong"}})
    status, answer = router.call("/v1/chat/completions", {"messages": HELLO})
    assert (status, answer["error"]["code"]) == (503, "model_unavailable")
    assert "401" in answer["error"]["message"]


def test_bare_servers_get_affinity_and_failover_and_no_pins(cluster, tmp_path):
    servers = [cluster.bare(models.one_layer_model(), "-t", 1, "-c", 8192, "-np", 4, "-sps", 0.5) for _ in range(2)]
    router = cluster.router(servers)
    conversations = [Conversation(number, 100) for number in range(4)]
    for conversation in conversations:
        conversation.ask(router, id_slot=0)
    assert all(evaluated(conversation.ask(router, 20, id_slot=0)) <= 20 + TURN_MARKUP for conversation in conversations)
    assert not any("selected slot by id" in server.log for server in servers)
    servers[0].process.kill()
    assert Counter(router.chat([user(str(number))])["model"] for number in range(8)) == {"chat": 8}


def test_a_bare_server_gets_the_next_turn_prefilled(cluster, tmp_path):
    router = cluster.router([cluster.bare(scripted_file(tmp_path, "forgetful"), "-np", 1, *scripted_model.ARGS)])
    asked, answer = [user("Think first.")], prose("long", 30)
    talk(router, "chat", asked, f"<think>\nHm.\n</think>\n\n{answer}")
    second = talk(router, "chat", [*asked, assistant(answer), user("More.")])
    assert evaluated(second.answer) == len("More.<|end|>\n<|assistant|>\n")


@pytest.mark.parametrize("form", ["chat", "completion"])
def test_images_go_to_the_server_that_can_see(cluster, form):
    model = models.one_layer_model()
    router = cluster.router(
        [cluster.bare(model, "-t", 1), cluster.bare(model, "-t", 1, "--mmproj", models.tiny_projector())]
    )
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "PNG")
    fields = {"image_data": [{"id": 1, "data": base64.b64encode(picture.getvalue()).decode()}], "max_tokens": 1}
    for number in range(6):
        text = f"{number} [img-1]"
        path, body = ("/completion", {"prompt": text}) if form == "completion" else (CHAT, {"messages": [user(text)]})
        status, answer = router.call(path, body | fields)
        assert status == 200, (number, answer)


def test_the_other_routes_reach_a_node_too(cluster):
    router = cluster.router([cluster.node()])
    assert router.ok("/detokenize", router.ok("/tokenize", {"content": "Hello there"}))["content"] == "Hello there"
    assert "Hello" in router.ok("/apply-template", {"messages": HELLO})["prompt"]
    assert (
        router.ok("/v1/messages/count_tokens", {"messages": HELLO})["input_tokens"]
        == router.chat(HELLO)["usage"]["prompt_tokens"]
    )
    assert router.ok("/v1/responses", {"input": "Hello", "max_output_tokens": 1})["usage"]["output_tokens"] == 1
