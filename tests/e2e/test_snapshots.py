"""Snapshots across restarts, and what happens to bad ones."""

import json
import resource
import shutil
import stat
import subprocess
import sys

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, Conversation, prose, reused, user

ONE_SLOT = QUICK | {"slots": 1}
SCORED = {"logprobs": True, "top_logprobs": 3}


def scores(answer):
    return [top["logprob"] for top in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def manifests(folder):
    return {path: json.loads(path.read_text()) for path in folder.glob("state/snapshots/v1/*.json")}


def blocks_of(path, manifest):
    return [path.with_name(f"{name}.kv") for name, _, _ in manifest["recipe"]["blocks"]]


def cache_command(warmslot, *words):
    command = [sys.executable, "-m", "warmslot", "cache", *words, "--config", warmslot.config_path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_conversations_are_warm_after_a_restart_until_the_cache_is_cleared(tmp_path):
    people = [Conversation(f"person {number}", 300) for number in range(3)]
    with Warmslot(tmp_path, QUICK) as warmslot:
        for person in people:
            person.ask(warmslot)
    for path in (warmslot.state, *(warmslot.state / "snapshots").rglob("*"), *warmslot.state.glob("*.sqlite")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    with Warmslot(tmp_path, QUICK | {"args": "--threads 2"}) as warmslot:
        assert all(person.is_warm(warmslot) for person in people)
        assert "Another Warmslot" in cache_command(warmslot, "clear").stderr
    listing = cache_command(warmslot, "list").stdout
    assert "3 snapshots" in listing
    assert "river" not in listing
    assert cache_command(warmslot, "clear").returncode == 0
    with Warmslot(tmp_path, QUICK) as warmslot:
        assert reused(people[0].ask(warmslot)) == 0


def test_other_flags_do_not_get_the_snapshots(tmp_path):
    person = Conversation("person")
    with Warmslot(tmp_path, QUICK) as warmslot:
        person.ask(warmslot)
    with Warmslot(tmp_path, QUICK | {"args": "--rope-freq-base 5000"}) as warmslot:
        assert reused(person.ask(warmslot)) == 0


def test_bad_snapshots_give_the_right_answer_and_crash_nothing(tmp_path):
    def zero(path):
        data = bytearray(path.read_bytes())
        data[5000:-100] = bytes(len(data) - 5100)
        path.write_bytes(data)

    damages = {
        "cut": lambda path: path.write_bytes(path.read_bytes()[:2000]),
        "zeroed": zero,
        "foreign": lambda path: shutil.copy(file_of("whole"), path),
        "missing": lambda path: path.unlink(),
        "whole": lambda path: None,
    }
    prompts = {name: [user(prose(name, 300))] for name in damages}

    def file_of(name):
        """The block of its first 256 positions."""
        text = prompts[name][0]["content"]
        return next(blocks_of(path, one)[1] for path, one in manifests(tmp_path).items() if text in one["text"])

    with Warmslot(tmp_path, ONE_SLOT) as warmslot:
        expected = {name: scores(warmslot.chat(prompt, **SCORED)) for name, prompt in prompts.items()}
    with Warmslot(tmp_path, ONE_SLOT) as warmslot:
        for name, damage in damages.items():
            damage(file_of(name))
        for name, prompt in prompts.items():
            answer = warmslot.chat(prompt, **SCORED)
            assert scores(answer) == pytest.approx(expected[name], abs=0.1), name
            assert (reused(answer) > 300) == (name == "whole")
        assert warmslot.status()["servers"][0]["restarts"] == 0


@pytest.mark.parametrize("missing_bytes", [100, 100_000])
def test_a_full_disk_costs_only_the_snapshot(tmp_path, missing_bytes):
    # A limit on file size fails a write as a full disk does, once its signal is ignored.
    wrapper = tmp_path / "server"
    wrapper.write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec "{models.llama_server()}" "$@"\n')
    wrapper.chmod(0o755)
    plugins = {"canonicalize": {"prefill": False}}  # Idle prefill would make some snapshots larger than others.
    with Warmslot(tmp_path, ONE_SLOT, llama_server=wrapper, cache={"memory": 0}, plugins=plugins) as warmslot:
        first, second, third = ([user(prose(name, 300))] for name in "abc")
        warmslot.chat(first)
        expected = scores(warmslot.chat(second, **SCORED))
        (size,) = (manifest["size"] for manifest in wait_for(lambda: manifests(tmp_path), "a snapshot").values())
        warmslot.servers()[0].rlimit(resource.RLIMIT_FSIZE, (size - missing_bytes, resource.RLIM_INFINITY))
        warmslot.chat(third)
        answer = warmslot.chat(second, **SCORED)
        assert reused(answer) < 100
        assert scores(answer) == pytest.approx(expected, abs=0.1)
        assert "snapshot was not saved" in warmslot.log
        assert warmslot.status()["servers"][0]["restarts"] == 0


def test_a_save_cut_short_by_sigkill_leaves_nothing(tmp_path):
    """The server is killed by the write itself, part of the way through, and Warmslot just after."""
    kept, lost = Conversation("kept", 100), Conversation("lost", 600)
    with Warmslot(tmp_path, ONE_SLOT, cache={"memory": 0}) as warmslot:
        kept.ask(warmslot)
        lost.ask(warmslot)
        ((whole, manifest),) = wait_for(lambda: manifests(tmp_path), "a snapshot").items()
        warmslot.servers()[0].rlimit(resource.RLIMIT_CORE, (0, 0))
        warmslot.servers()[0].rlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        assert kept.is_warm(warmslot)
        warmslot.process.kill()
    # What SIGKILL leaves when it comes before Warmslot has seen the save fail.
    (whole.parent / "half.kv").write_bytes(whole.read_bytes()[:2000])
    (whole.parent / "half.part").write_text('{"format": 1, "mod')
    with Warmslot(tmp_path, ONE_SLOT) as warmslot:
        assert set(warmslot.state.glob("snapshots/*/*")) == {whole, *blocks_of(whole, manifest)}
        assert reused(kept.ask(warmslot)) > 100
        assert reused(lost.ask(warmslot)) < 100


def test_with_disk_off_nothing_is_written(tmp_path):
    with Warmslot(tmp_path, ONE_SLOT, cache={"disk": 0}) as warmslot:
        first, second = Conversation("first"), Conversation("second")
        first.ask(warmslot)
        second.ask(warmslot)
        assert first.is_warm(warmslot)
    assert not warmslot.state.exists()


def test_a_second_warmslot_is_kept_out_of_the_state_folder(tmp_path):
    (tmp_path / "other").mkdir()
    with Warmslot(tmp_path, QUICK) as first:
        second = Warmslot(tmp_path / "other", QUICK, state_dir=first.state)
        assert second.process.wait(60) == 1
        assert "Another Warmslot is using" in second.log
