"""What Warmslot relies on in llama-server, asked of the build under test, of 9222, and of both stand-ins."""

import contextlib
import os

import pytest

from benchmarks.support import fake_server, models
from benchmarks.support.forcing import scripted_file
from benchmarks.support.talk import ENDLESS, prose, user
from tests.simulation import template
from tests.simulation.host import BINARY
from tests.simulation.standalone import standalone_host
from warmslot.launch.host import Host
from warmslot.llamacpp import wrapper
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.capabilities import Capabilities, Feature, Resume
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.metadata import read_metadata
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.self_test import SelfTest
from warmslot.llamacpp.views import Progress
from warmslot.prefix.prefix import Prefix
from warmslot.slots.slices import Slice

CHAT = "/v1/chat/completions"
BINARIES = {
    "tested": lambda folder: models.llama_server(),
    "9222": lambda folder: models.conda_server(),
    "fake": fake_server.program,
    "simulated": lambda folder: BINARY,
}


@contextlib.asynccontextmanager
async def running(binary, folder, model=None, **resuming):
    """`resuming` says what kind of model a simulated server has."""
    model = model or models.one_layer_model()
    (folder / "t.jinja").write_text(wrapper.wrap(read_metadata(model)["tokenizer.chat_template"]))
    argv = [binary, "--model", model, "--parallel", 2, "--ctx-size", 8192, "--threads", 1, "--cache-ram", 0]
    argv += ["--slot-save-path", folder, "--chat-template-file", folder / "t.jinja", "--alias", "nickname"]
    env = os.environ | {"LLAMA_SERVER_SLOTS_DEBUG": "1"}
    with standalone_host(**resuming) if binary == BINARY else contextlib.nullcontext(Host()) as host:
        server = host.server("contract", Command(list(map(str, argv)), env, folder), folder, hang_seconds=30)
        try:
            await server.start()
            yield server
        finally:
            await server.stop()


@pytest.fixture(params=BINARIES)
async def server(request, tmp_path_factory, folder):
    async with running(BINARIES[request.param](folder), folder) as server:
        yield server


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("s")  # Short, as a socket's path must be.


async def events(server, path="/completion", *, leave_after=None, **body):
    seen = []
    body = ENDLESS | {"stream": True, "id_slot": 1, "n_predict": 3, "max_tokens": 3} | body
    await server.client.stream(path, body, lambda event: seen.append(event) or len(seen) == leave_after)
    return seen


async def idle_view(server):
    while (view := (await server.client.slots())[1]).is_busy:
        pass
    return view


async def test_it_passes_the_self_test(server, folder):
    capabilities = await SelfTest(server, folder, None, 48, is_wrapped=True).run()
    assert (capabilities.lost, capabilities.rewinds) == ({}, True)
    assert all(map(capabilities.has, Feature))
    assert capabilities.build


@pytest.mark.parametrize("saved", [Resume.CHECKPOINTS, Resume.END])
async def test_a_simulated_model_with_checkpoints_resumes_as_its_scenario_says(saved, folder):
    async with running(BINARY, folder, live=Resume.CHECKPOINTS, saved=saved) as server:
        found = await SelfTest(server, folder, None, 96, is_wrapped=True).run()
    assert (found.lost, found.live, found.saved) == ({}, Resume.CHECKPOINTS, saved)


@pytest.mark.parametrize("binary", [models.llama_server, models.conda_server])
async def test_a_model_whose_prompts_all_share_a_start_token_passes_it_too(binary, folder):
    async with running(binary(), folder, scripted_file(folder, "steady")) as server:
        assert (await SelfTest(server, folder, None, 48, is_wrapped=True).run()).lost == {}


@pytest.mark.parametrize("binary", [models.llama_server, models.conda_server])
async def test_half_a_character_fails_no_call_that_wants_no_reply(binary, folder, monkeypatch):
    """Such a call samples one token all the same, and 9222 answers 500 if that is not text."""
    async with running(binary(), folder) as server:
        client, send = server.client, server.client._request
        tail = (await client.post("/tokenize", {"content": "🦩"}))["tokens"][-1]
        monkeypatch.setattr(
            client, "_request", lambda path, body, _: send(path, body | {"logit_bias": [[tail, 99]]}, _)
        )
        await client.overwrite(1)
        piece = Slice(text := prose(0, 50), Prefix("", text.encode(), 50))
        reports = await piece.evaluate(client, 1, Capabilities(), reuse=False)
    assert reports[-1].total == reports[-1].processed >= 50


async def test_progress_runs_from_the_reused_tokens_to_the_whole_prompt(server):
    first = (await events(server, prompt=prose(0, 50)))[-1]
    seen = await events(server, prompt=f"{prose(0, 50)} {prose(1, 50)}", return_progress=True)
    steps = [Progress.of(event["prompt_progress"]) for event in seen if "prompt_progress" in event]
    counts = Progress.of_timings(seen[-1]["timings"])
    assert steps[0].processed == steps[0].cached == counts.cached >= first["tokens_evaluated"] - 1
    assert steps[-1].processed == steps[-1].total == counts.total
    assert (seen[-1]["id_slot"], seen[-1]["model"]) == (1, "nickname")


async def test_an_idle_slot_shows_a_finished_reply_and_not_an_abandoned_one(server, request):
    seen = await events(server, CHAT, messages=[user("Hello")], stream_options={"include_usage": True})
    text = "".join(choice["delta"].get("content") or "" for event in seen for choice in event["choices"])
    view = await idle_view(server)
    assert (view.raw_reply, view.reply_tokens(seen[-1]["usage"]["prompt_tokens"])) == (text, 3)
    is_simulated = request.node.callspec.params["server"] == "simulated"
    ending = template.END + template.OPENING if is_simulated else "<|im_end|>\n<|im_start|>assistant\n"
    assert view.prompt.endswith(f"Hello{ending}")

    await events(server, prompt="Go", n_predict=4000, leave_after=2, fake_pause=0.01)
    view = await idle_view(server)
    assert (view.prompt, view.raw_reply, view.written) == ("Go", None, text)


async def test_a_snapshot_resumes_in_another_slot_and_junk_is_refused(server, folder):
    held = (await events(server, prompt=prose(2, 60), n_predict=0))[-1]["tokens_evaluated"]
    saved = await server.client.post("/slots/1?action=save", {"filename": "one"})
    assert (saved["n_saved"], saved["n_written"]) == (held, (folder / "one").stat().st_size)
    await server.client.post("/slots/0?action=restore", {"filename": "one"})
    assert (await events(server, prompt=f"{prose(2, 60)} and more", id_slot=0))[-1]["timings"]["cache_n"] == held

    (folder / "junk").write_bytes(bytes(100))
    with pytest.raises(UpstreamError) as refusal:
        await server.client.post("/slots/0?action=restore", {"filename": "junk"})
    assert refusal.value.status == 400


async def test_a_stand_ins_idle_slot_has_the_current_builds_fields(folder):
    async def shown(binary):
        async with running(binary, folder) as server:
            total = (await events(server, prompt="Hello there"))[-1]["tokens_evaluated"]
            await idle_view(server)
            view = (await server.client.get("/slots"))[1]
        reply = view["next_token"][0]
        return view.keys(), (reply["n_decoded"], reply["has_next_token"], view["n_prompt_tokens"] - total)

    real_keys, real = await shown(models.current_server())
    for binary in (fake_server.program(folder), BINARY):
        keys, counts = await shown(binary)
        assert keys <= real_keys
        assert counts == real == (0, False, 2)
    assert (await Binary.probe(fake_server.program(folder), os.environ)).flags <= (
        await Binary.probe(models.current_server(), os.environ)
    ).flags
