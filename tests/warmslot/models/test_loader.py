"""Models that come from a folder, and models that can't start."""

from benchmarks.support import models
from tests.support.gguf_stubs import stub, write_tree
from tests.support.in_process import eventually
from warmslot import config_loader


def loads(warmslot):
    return {name: one.events["load"] for name, one in warmslot.engine.deployments.items() if one.events["load"]}


async def test_a_folder_is_followed_and_its_models_load_on_demand(whole_service, tmp_path, monkeypatch):
    monkeypatch.setattr(config_loader, "SCAN_SECONDS", 0.01)
    monkeypatch.setattr(config_loader, "SCAN_SHARE", 0.5)
    (folder := tmp_path / "models").mkdir()
    warmslot = await whole_service.start(models={}, models_dir="models")
    assert (await warmslot.chat("Hello"))[0] == 404

    write_tree(folder, [f"org{number % 9}/m{number}.gguf" for number in range(30)])
    await eventually(lambda: len(warmslot.engine.deployments) == 30)
    assert (len((await warmslot.get("/v1/models"))[1]["data"]), loads(warmslot)) == (30, {})
    assert (await warmslot.chat("Hello", model="org7/m7"))[1]["model"] == "m7"

    (folder / "org0/m0.gguf").unlink()
    await eventually(lambda: "m0" not in warmslot.engine.deployments)
    assert (await warmslot.chat("Hello", model="m7"))[0] == 200
    assert loads(warmslot) == {"m7": 1}


async def test_a_model_that_cannot_start_leaves_the_working_one_its_place(serve, tmp_path):
    write_tree(tmp_path, {"cut.gguf": stub()[:-100], "unknown.gguf": stub("no-such-architecture")})
    good = {"model": models.tiny_model(), "slots": 1, "context": 256, "args": "-t 1"}
    broken = {
        "flag": good | {"args": "--flash-atn on"},
        **{name: {"model": f"{name}.gguf"} for name in ("cut", "unknown")},
    }
    warmslot = await serve(models={"chat": good} | broken, max_loaded_models=1, llama_server=models.llama_server())

    async def refusal(model):
        status, answer = await warmslot.chat("Hello", model=model)
        assert status == 503
        return answer["error"]["message"]

    assert "Did you mean --flash-attn?" in await refusal("flag")
    assert "cut short" in await refusal("cut")
    await warmslot.reload(models={"chat": good | {"args": "--no-such-flag"}} | broken)
    assert (await warmslot.chat("Hello"))[0] == 200
    assert loads(warmslot) == {"chat": 1}

    # Only a load can show this one's fault. The other comes back unasked, and does not make way again.
    assert "no-such-architecture" in await refusal("unknown")
    await eventually(lambda: loads(warmslot) == {"chat": 2})
    warmslot.engine.registry.loader._entries[warmslot.engine.deployments["unknown"]].failed_at -= 60
    assert "no-such-architecture" in await refusal("unknown")
    assert (warmslot.deployment.local is not None, loads(warmslot)) == (True, {"chat": 2})
