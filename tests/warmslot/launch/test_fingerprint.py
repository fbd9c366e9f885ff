"""Which changes of a model's files its snapshots outlive."""

import json
import os
import shutil
import signal
import threading
from unittest.mock import AsyncMock

import pytest

from benchmarks.support import fake_server, models
from tests.support import first_release
from tests.support.in_process import eventually
from tests.support.snapshots import listed
from warmslot.launch import fingerprint
from warmslot.launch.fingerprint import LaunchFiles
from warmslot.llamacpp.state_flags import bearing_on_state

STORY = "The river runs past the mill. " * 40


def change_a_weight(path):
    """As `mv` would put it there, with the same size and date."""
    other = shutil.copy2(path, path.with_name("other"))
    with other.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    shutil.copystat(path, other)
    other.replace(path)


def test_files_are_known_by_their_content_and_their_role(tmp_path):
    def identity(model="model", adapter="adapter", *args):
        args = ["--model", model, "--lora-scaled", f"{adapter}:0.5", *args]
        return LaunchFiles(tmp_path / "server", args, {}, [], tmp_path).by_content(tmp_path / "state")

    for name in ("server", "model", "adapter"):
        (tmp_path / name).write_text(name)
    first = identity()
    os.utime(shutil.copy(tmp_path / "model", tmp_path / "moved, too"), (0, 0))
    assert identity("moved, too") == identity("model", "adapter", "-t", "2") == first
    seen = {first, identity("adapter", "model"), identity("model", "adapter", "-ctk", "q8_0")}
    for name in ("server", "model", "adapter"):
        change_a_weight(tmp_path / name)
        seen.add(identity())
    assert len(seen) == 6


@pytest.mark.parametrize(
    ("args", "bearing"),
    [
        ("--temp 0.6 --mlock -ngl 99 --spec-type ngram-simple,none --reasoning-budget-message --lora", ""),
        ("--top-k 4 --not-yet-known 3 -ctk q8_0 --seed -1 -fa", "--not-yet-known 3 -ctk q8_0 -fa"),
        ("--spec-type ngram-mod,draft-mtp -md draft", "--spec-type draft-mtp -md draft"),
    ],
)
def test_only_flags_that_are_known_to_leave_the_state_alone_are_left_out(args, bearing):
    assert " ".join(bearing_on_state(args.split())) == bearing


LOADED_FILES = ["server", "libggml-cpu.so", "projector", "a:b", "vector", "draft-00002-of-00002.gguf"]


@pytest.mark.parametrize("changed", LOADED_FILES)
def test_a_write_to_any_file_that_a_server_loads_is_noticed_though_its_date_is_put_back(tmp_path, changed):
    for name in LOADED_FILES:
        (tmp_path / name).write_text("old")
    args = ["--mmproj", "projector", "--lora-scaled", "a:b:0.5,other:1", "--control-vector", "other,vector"]
    files = LaunchFiles(tmp_path / "server", [*args, "-md", "draft-00001-of-00002.gguf"], {}, [], tmp_path)
    assert not files.have_changed()
    path = tmp_path / changed
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.have_changed()


@pytest.mark.parametrize(("args", "is_used"), [([], True), (["--cache-reuse", "8"], False), (["--swa-full"], False)])
async def test_an_earlier_releases_snapshot_is_not_used_if_its_flags_may_have_made_it_inexact(
    in_process, tmp_path, monkeypatch, args, is_used
):
    monkeypatch.setattr("warmslot.launch.host.refusals", AsyncMock(return_value=[]))
    first_release.copy_state(tmp_path / "state", models.one_layer_model(), fake_server.program(tmp_path), args)
    monkeypatch.setattr(fake_server, "program", lambda folder: folder / "fake-server")
    warmslot = await in_process.start({"args": args})
    (manifest,) = tmp_path.glob("state/snapshots/v1/*.json")
    _, answer = await warmslot.post("/completion", {"prompt": json.loads(manifest.read_text())["text"], "n_predict": 1})
    assert (answer["timings"]["cache_n"] > 0) == is_used


@pytest.fixture
def model(tmp_path):
    return shutil.copy(models.one_layer_model(), tmp_path / "chat.gguf")


async def is_warm(warmslot, story=STORY):
    status, answer = await warmslot.chat(story)
    assert status == 200, answer
    return answer["timings"]["cache_n"] > 200


async def test_a_server_that_restarts_on_other_weights_gets_no_old_snapshot(serve, model):
    warmslot = await serve({"model": model, "slots": 1})
    assert [await is_warm(warmslot, text) for text in (STORY, "Other", STORY, "Other")] == [False, False, True, False]
    await warmslot.record(4)
    # This request is under way when the server dies, and so is tried again before the model is loaded anew.
    (server,) = warmslot.deployment.servers
    os.killpg(server.process.pid, signal.SIGSTOP)
    waiting = warmslot.send(STORY)
    await eventually(lambda: server.client.open_calls)
    change_a_weight(model)
    server.process.kill()
    status, answer = await waiting
    assert (status, answer["timings"]["cache_n"]) == (200, 0)
    assert not await is_warm(warmslot)
    assert warmslot.deployment.events["load"] == 2


async def test_a_touched_model_keeps_its_snapshots_and_no_reply_waits_for_its_digest(serve, model, monkeypatch):
    may_read, content_digest = threading.Event(), fingerprint.content_digest
    monkeypatch.setattr(fingerprint, "content_digest", lambda *given: may_read.wait(60) and content_digest(*given))
    warmslot = await serve({"model": model})
    store = warmslot.engine.resources.store

    assert not await is_warm(warmslot)
    may_read.set()
    await eventually(lambda: warmslot.deployment.local.launched.identity._by_content)
    await warmslot.post("/admin/unload", {})

    os.utime(model, (0, 0))
    may_read.clear()
    assert not await is_warm(warmslot, "Other")
    may_read.set()
    await eventually(
        lambda: {one.fingerprint for one in listed(store)} == {warmslot.deployment.local.launched.fingerprint}
    )
    assert await is_warm(warmslot)
