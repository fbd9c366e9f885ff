"""`warmslot launch`, up to where the agent takes over. The real agents run in `benchmarks.clients.sessions`."""

import asyncio
import json
import os
import tomllib
from pathlib import Path

import pytest
from aiohttp import web
from typer.testing import CliRunner

from warmslot import checksums
from warmslot.cli import app
from warmslot.cli.agents import AGENTS

KEY = "a secret"


@pytest.fixture
async def launch(aiohttp_server, tmp_path, monkeypatch):
    async def answer(request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        if request.path == "/props":
            return web.json_response(
                {"default_generation_settings": {"n_ctx": {"org/lazy": 12000}[request.query["model"]]}}
            )
        other = {"id": "other", "context_length": 20000, "source_id": checksums.of_reference(str(tmp_path / "a.gguf"))}
        return web.json_response({"data": [{"id": "coder", "context_length": 40960}, {"id": "org/lazy"}, other]})

    endpoint = web.Application()
    endpoint.router.add_get("/{path:.*}", answer)
    server, started = await aiohttp_server(endpoint), []
    keys = [{"key": "root", "admin": True}, {"key": "graphs", "monitor": True}, {"key": KEY}]
    models = {"coder": {"model": "hf:org/coder", "aliases": ["quick"]}}
    config = {"listen": f"0.0.0.0:{server.port}", "api_keys": keys, "models": models}
    (tmp_path / "warmslot.yaml").write_text(json.dumps(config))
    for name in AGENTS:
        (tmp_path / name).touch(0o755)
    monkeypatch.delenv("WARMSLOT_API_KEY", raising=False)
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("WARMSLOT_HOME", str(tmp_path / "warmslot"))
    monkeypatch.setattr(os, "execve", lambda _, arguments, env: started.append((arguments[1:], env)))

    async def run(*arguments):
        command = ["launch", "--config", str(tmp_path / "warmslot.yaml"), *arguments]
        result = await asyncio.to_thread(CliRunner().invoke, app, command, catch_exceptions=False)
        return result.output if result.exit_code else started.pop()

    run.url = f"http://127.0.0.1:{server.port}"
    return run


@pytest.mark.parametrize("agent", AGENTS)
async def test_what_follows_the_name_is_the_agents_and_the_key_is_not_an_argument(launch, agent):
    own = ["--help", "-c", "a b", "--model", "x", "--", "$HOME"]
    arguments, env = await launch(agent, *own)
    assert arguments[-len(own) :] == own
    assert (env["WARMSLOT_API_KEY"], KEY in " ".join(arguments)) == (KEY, False)


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("--model a.gguf codex exec", "exec"),
        ("codex --model ./a.gguf --context 20000 exec", "exec"),
        ("codex --model=other -- --model x", "--model x"),
        ("codex --config a=b exec --model a.gguf --url u", "--config a=b exec --url u"),
    ],
)
async def test_our_options_may_follow_the_name_and_a_file_finds_its_running_model(launch, line, own):
    arguments, _ = await launch(*line.split())
    assert arguments[0] == '--config=model="other"'
    assert " ".join(arguments).endswith(f'_KEY" {own}')


async def test_claude_starts_in_its_normal_mode_unless_the_user_chose_one(launch, tmp_path):
    assert (await launch("claude", "-p"))[0] == ["--permission-mode", "default", "-p"]
    choice = '{"permissions": {"defaultMode": "auto"}}'
    for own in (["--permission-mode=auto"], ["--dangerously-skip-permissions"], ["--settings", choice]):
        assert (await launch("claude", *own))[0] == own
    (tmp_path / "home/.claude").mkdir(parents=True)
    (tmp_path / "home/.claude/settings.json").write_text(choice)
    assert (await launch("claude"))[0] == []


async def test_claude_gets_no_key_but_ours(launch, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    _, env = await launch("claude")
    names = ("BASE_URL", "AUTH_TOKEN", "API_KEY", "MODEL", "DEFAULT_HAIKU_MODEL")
    assert [env[f"ANTHROPIC_{name}"] for name in names] == [launch.url, KEY, "", "coder", "coder"]
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "40960"


async def test_an_alias_names_its_model(launch):
    _, env = await launch("--model", "quick", "claude")
    assert env["ANTHROPIC_MODEL"] == "coder"


async def test_a_model_whose_context_is_not_yet_known_is_asked(launch):
    arguments, _ = await launch("--model", "org/lazy", "codex")
    settings = tomllib.loads("\n".join(argument.removeprefix("--config=") for argument in arguments))
    assert (settings["model"], settings["model_context_window"]) == ("org/lazy", 12000)
    assert settings["model_providers"][settings["model_provider"]]["base_url"] == f"{launch.url}/v1"


async def test_settings_that_ours_stand_in_for_are_kept(launch, tmp_path, monkeypatch):
    (system := tmp_path / "system.json").write_text(policy := '{"permissions": {"deny": ["Shell"]}}')
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(system))
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", policy)
    text = Path((await launch("qwen"))[1]["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text()
    qwen, opencode = json.loads(text), json.loads((await launch("opencode"))[1]["OPENCODE_CONFIG_CONTENT"])
    assert qwen["permissions"] == opencode["permissions"] == {"deny": ["Shell"]}
    assert qwen["modelProviders"]["openai"][0]["generationConfig"]["contextWindowSize"] == 40960
    assert opencode["provider"]["warmslot"]["models"]["coder"]["limit"] == {"context": 40960, "output": 10240}
    assert (system.read_text(), KEY in text) == (policy, False)


async def test_each_mistake_is_named(launch, tmp_path, monkeypatch):
    assert "not one of claude, codex, opencode, qwen" in await launch("vim")
    assert "has no model `gpt`. It has: coder, org/lazy" in await launch("-m", "gpt", "claude")
    assert "context is 12,000. Start Warmslot with `--context 32768`" in await launch("-m", "org/lazy", "claude")
    assert "context is 4,096" in await launch("claude", "--context", "4096")
    assert "has no model `b.gguf`" in await launch("claude", "--url", launch.url, "--model", "b.gguf")
    (tmp_path / "codex").unlink()
    assert "npm install -g @openai/codex" in await launch("codex")
    monkeypatch.setenv("WARMSLOT_API_KEY", "wrong")
    assert "answered 401" in await launch("claude")
    (tmp_path / "a.gguf").touch()
    assert "answered 401" in await launch("claude", "--model", "a.gguf")
