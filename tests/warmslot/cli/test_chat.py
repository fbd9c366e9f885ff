import asyncio
import json
import re

from typer.testing import CliRunner

from warmslot.cli import app


async def chat(proxy, lines, *options, key="ann"):
    arguments = ["chat", "--url", proxy.url, "--max-tokens", "3", *options]
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, lines, {"WARMSLOT_API_KEY": key})


async def test_each_turn_says_what_it_reused_and_mistakes_are_named(serve):
    proxy = await serve(api_keys=["ann"])
    result = await chat(proxy, "Hello\r\n\nMore\n/clear\nHello\n/bye\nUnsent\n", "--system", "Be brief.")
    await proxy.record(3)
    records = proxy.engine.request_log.recent
    shown = [tuple(map(int, counts)) for counts in re.findall(r"reused (\d+) of (\d+)", result.stderr)]
    assert shown == [(record.cached_tokens, record.prompt_tokens) for record in records]
    first, second, cleared = records
    assert second.cached_tokens > first.prompt_tokens == cleared.prompt_tokens
    assert [len(reply.split()) for reply in result.stdout.splitlines()] == [3, 3, 3]

    for failed, named in [
        (await chat(proxy, "", key="wrong"), "WARMSLOT_API_KEY"),
        (await chat(proxy, "a" * 20_000), "maximum context length"),
    ]:
        assert (failed.exit_code, named in failed.stderr) == (1, True)


async def test_a_named_key_of_the_configuration_will_do(serve, tmp_path):
    keys = [{"key": "graphs", "monitor": True}, {"key": "ann", "name": "ann"}]
    proxy = await serve(api_keys=keys)
    config = tmp_path / "client.yaml"
    config.write_text(json.dumps({"api_keys": keys, "models": {"chat": {"model": "hf:org/chat"}}}))
    result = await chat(proxy, "Hello\n", "--config", str(config), key=None)
    assert result.exit_code == 0, result.stderr
