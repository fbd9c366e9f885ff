"""After `forget`, no file holds the owner's words, and everyone else is as warm as before."""

import contextlib
import itertools
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, evaluated, prose, user
from tests.support.searching import contents
from warmslot.engine.forgetting.pending import FILE_NAME

KEYS = [
    {"key": "ops", "admin": True},
    {"key": "web", "name": "web", "user_header": "X-User"},
    {"key": "bob", "name": "bob"},
]
SENDERS = {
    "web/ann": {"Authorization": "Bearer web", "X-User": "ann"},
    "web/ann.b": {"Authorization": "Bearer web", "X-User": "ann.b"},
    "web": {"Authorization": "Bearer web"},
    "bob": {"Authorization": "Bearer bob"},
}
SYSTEM = {"role": "system", "content": prose("the same for all", 280)}
SERIALS = itertools.count(1001)
EXAMPLES = int(os.environ.get("FORGET_EXAMPLES", "3"))


def new_mark():
    return f"heliotrope{next(SERIALS)}zq"


def ask(warmslot, headers, mark, route="chat"):
    messages = [SYSTEM, user(f"Mind {mark} and {prose(mark, 120)}")]
    if route == "responses":
        return warmslot.ok("/v1/responses", {"input": messages, "max_output_tokens": 1}, headers)
    return warmslot.chat(messages, headers)


def spellings(warmslot, mark):
    tokens = warmslot.ok("/tokenize", {"content": f" {mark}"})["tokens"]
    return {"text": mark.encode(), "tokens": struct.pack(f"<{len(tokens)}i", *tokens)}


def found(needles, *machines):
    """Which spellings are in which files."""
    runtime = {Path(line[line.index("--host") + 1]).parent for one in machines for line in command_lines(one)}
    files = contents(*runtime, *(one.state for one in machines))
    return {(kind, path.name) for path, data in files.items() for kind, needle in needles.items() if needle in data}


def command_lines(warmslot):
    return [server.cmdline() for server in warmslot.servers()] if warmslot.process.poll() is None else []


def command(warmslot, *words):
    line = [sys.executable, "-m", "warmslot", "forget", *words, "--config", warmslot.config_path]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.fixture(scope="module", params=["here", pytest.param("on a worker", marks=pytest.mark.slow)])
def machines(request, tmp_path_factory):
    """The first takes the calls, and the last runs the model."""
    with contextlib.ExitStack() as stack:
        if request.param == "here":
            yield [stack.enter_context(Warmslot(tmp_path_factory.mktemp("one"), QUICK, api_keys=KEYS, key="ops"))]
            return
        worker = stack.enter_context(Warmslot(tmp_path_factory.mktemp("worker"), QUICK, api_keys=["w"], key="w"))
        models = {"chat": {"urls": [worker.url], "api_key": "w"}}
        yield [
            stack.enter_context(Warmslot(tmp_path_factory.mktemp("r"), models=models, api_keys=KEYS, key="ops")),
            worker,
        ]


TURNS = st.tuples(st.sampled_from(list(SENDERS)), st.booleans(), st.sampled_from(["chat", "responses"]))


@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, phases=[Phase.generate])
@given(turns=st.lists(TURNS, min_size=3, max_size=7, unique=True), unloads=st.booleans(), is_busy=st.booleans())
def test_no_file_holds_a_forgotten_word_and_the_others_stay_warm(machines, turns, unloads, is_busy):
    front, back = machines[0], machines[-1]
    name = turns[0][0]
    theirs, others = [], []
    for sender, is_narrowed, route in turns:
        headers = SENDERS[sender] | ({"X-Warmslot-Scope": "a.b"} if is_narrowed else {})
        mark = new_mark()
        ask(front, headers, mark, route)
        (theirs if name in (sender, sender.partition("/")[0]) else others).append((headers, mark))
    needles = [spellings(front, mark) for _, mark in theirs]
    if unloads:
        back.ok("/admin/unload", {})
        wait_for(lambda: {kind for kind, _ in found(needles[0], *machines)} == {"text", "tokens"}, "the blocks")

    with contextlib.ExitStack() as stack:
        if is_busy:
            body = {"messages": [user(f"Mind {theirs[0][1]} again")], "stream": True, **ENDLESS}
            stream = stack.enter_context(front.open("/v1/chat/completions", body, SENDERS[name]))
            stream.readline()
        front.ok("/admin/forget", {"name": name})
        assert not [finds for one in needles if (finds := found(one, *machines))]

    for headers, mark in others:
        assert evaluated(ask(front, headers, mark)) == 1
    back.ok("/admin/unload", {})  # Whatever a slot has kept is now saved.
    assert not [finds for one in needles if (finds := found(one, *machines))]
    assert evaluated(ask(front, theirs[0][0], theirs[0][1])) > 120


@pytest.mark.slow
def test_the_command_works_running_stopped_and_after_a_crash(tmp_path):
    marks = {name: new_mark() for name in ("web/ann", "web/ann.b", "bob")}
    with Warmslot(tmp_path, QUICK, api_keys=KEYS, key="ops") as warmslot:
        for name, mark in marks.items():
            ask(warmslot, SENDERS[name], mark, "responses")
        needles = {name: spellings(warmslot, mark) for name, mark in marks.items()}
        assert "stored responses: 1" in command(warmslot, "web/ann").stdout
    assert [bool(found(one, warmslot)) for one in needles.values()] == [False, True, True]

    assert json.loads(command(warmslot, "web/ann.b", "--json").stdout)["removed"]["responses"] == 1
    assert [bool(found(one, warmslot)) for one in needles.values()] == [False, False, True]
    mistyped = command(warmslot, "bobb")
    assert (mistyped.returncode, "No key or person" in mistyped.stderr) == (1, True)

    (tmp_path / "crash.py").write_text(CRASH)
    with Warmslot(tmp_path, QUICK, api_keys=KEYS, key="ops", plugins={"crash": {"path": "crash.py"}}) as warmslot:
        assert command(warmslot, "bob").returncode == 1
    assert found(needles["bob"], warmslot)
    with Warmslot(tmp_path, QUICK, api_keys=KEYS, key="ops") as warmslot:
        assert not found(needles["bob"], warmslot)
        wait_for(lambda: not (warmslot.state / FILE_NAME).exists(), "the order to be struck off")
        assert {row["name"] for row in warmslot.ok("/admin/usage")["data"]} == {"web", "(forgotten)"}


CRASH = """
import os
from warmslot.plugin import Plugin, hook

class Crash(Plugin):
    @hook
    def forget(self):
        os.kill(os.getpid(), 9)
"""
