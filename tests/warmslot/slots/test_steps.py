import asyncio
import json

import pytest

from tests.support.in_process import slot_states
from warmslot.config.shared_prompts import read_shared_prompt
from warmslot.plugin import Prompt, Request
from warmslot.slots import steps
from warmslot.slots.jobs import preamble_ends
from warmslot.slots.slices import Slice, _past

LONG = "".join(f"{number:04}" for number in range(1500))


@pytest.fixture
def gate(monkeypatch):
    """Each step waits for a ticket."""
    tickets, evaluate = asyncio.Semaphore(0), Slice.evaluate

    async def gated(*arguments, **options):
        await tickets.acquire()
        return await evaluate(*arguments, **options)

    monkeypatch.setattr(Slice, "evaluate", gated)
    monkeypatch.setattr(steps, "STEP_SECONDS", 0.01)
    return tickets


async def test_a_long_prompt_shows_its_progress_lets_a_chat_pass_and_is_counted_whole(serve, gate):
    proxy = await serve()
    body = {"prompt": LONG, "n_predict": 1, "stream": True, "return_progress": True}
    gate.release()
    async with proxy.client.post("/completion", json=body) as response:
        assert (await proxy.chat("Hello"))[0] == 200
        for _ in range(20):
            gate.release()
        events = [json.loads(line[6:]) async for line in response.content if line.strip()]
    shown = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    processed = [one["processed"] for one in shown]
    assert (processed, len(set(processed)) > 5, {one["total"] for one in shown}) == (sorted(processed), True, {1500})
    assert (events[-1]["timings"]["prompt_n"], events[-1]["timings"]["cache_n"]) == (1500, 0)


async def test_a_client_that_leaves_during_a_long_prompt_finds_its_steps_kept(serve, gate):
    proxy = await serve()
    leaving = asyncio.create_task(proxy.post("/completion", {"prompt": LONG, "n_predict": 1}))
    await proxy.until(lambda status: "prefill" in str(status["servers"]))
    leaving.cancel()
    await proxy.until(lambda status: not status["in_flight"])
    gate.release()
    assert (await proxy.record(1)).status == 499
    for _ in range(20):
        gate.release()
    assert 0 < (await proxy.post("/completion", {"prompt": LONG, "n_predict": 1}))[1]["timings"]["cache_n"] < 500


async def test_a_prompt_waits_for_others_no_longer_than_the_rest_of_it_would_take(serve, monkeypatch):
    monkeypatch.setattr(steps, "MAX_YIELDED_SECONDS", 1e6)
    proxy = await serve()
    stream = proxy.send("Go", max_tokens=1000, fake_pause=1)
    await proxy.until(lambda status: "decode" in slot_states(status))
    assert (await proxy.post("/completion", {"prompt": LONG, "n_predict": 1}))[1]["timings"]["prompt_n"] == 1500
    assert not stream.done()
    stream.cancel()


def test_tokens_are_found_in_the_text_whatever_the_tokenizer_adds_or_drops():
    text, at, ends = b"<|a|>Hi\x01 you", 0, []
    for piece in (b"<s>", b"<|a|>", b" Hi", b" you"):
        ends.append(at := _past(text, at, piece))
    assert ends == [0, 5, 7, 12]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "Hi".encode("utf-16"), "not UTF-8"),
        ("a.txt", b" \n", "no message"),
        ("a.json", b'{"messages": [{}]}', "messages: 0: role"),
        ("a.json", b"{,", "Invalid JSON"),
    ],
)
def test_a_bad_shared_prompt_is_named_with_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_shared_prompt(tmp_path / name)


@pytest.mark.parametrize(
    ("template", "ends"), [("{tools}|{system}|{user}", (9, 16)), ("{system}|{tools}|{user}", (16,))]
)
def test_the_preamble_ends_before_the_first_question_and_between_tools_and_a_system_prompt(template, ends):
    messages = [{"role": "system", "content": "Say Hi"}, {"role": "user", "content": "Hi"}]
    request = Request(body={"messages": messages, "tools": [{"function": {"name": "greet"}}]})
    assert preamble_ends(request, Prompt(template.format(tools="Hi greet", system="Say Hi", user="Hi"))) == ends
