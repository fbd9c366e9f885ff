import os

import pytest

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import REQUIRED_FLAGS, Binary
from warmslot.llamacpp.log import ServerLog
from warmslot.llamacpp.metadata import read_metadata
from warmslot.llamacpp.process import Command, Process

LOG = """\
0.00.1 I main: loading
0.00.2 W slot update_slots: id  0 | task 4 | old: ... my secret
error in my secret's second line
0.00.3 W slot update_slots: id  0 | task 4 |        1     520
0.00.4 E cudaMalloc failed: out of memory
"""


async def test_the_cause_of_an_exit_comes_from_the_log_which_keeps_no_prompt(tmp_path):
    log = ServerLog()
    process = await Process.start(Command(["sh", "-c", 'printf %s "$0"; exit 3', LOG], os.environ, tmp_path), log)
    await process.ended
    assert process.cause == "llama-server exited with status 3:\n  cudaMalloc failed: out of memory"
    assert list(log.lines) == ["I main: loading", "E cudaMalloc failed: out of memory"]


@pytest.mark.parametrize(
    "entry",
    [
        '{"type":"log","time":1,"level":"warn","msg":"slot x: id 0 | task 4 | new: ... | a\\nsecret\\n"}',
        '{"type":"log","time":1,"level":"debug","msg":"request: secret' + "s" * 50_000 + '"}',
        "0.00.2 D srv log_server_r: request: {\n secret\n}",
        "0.00.2 W common_chat_peg_parse: unparsed peg-native output: a\nsecret",
        '0.00.2 W srv operator(): got exception: {"message":"secret"}',
        'parse: error parsing grammar: expecting name\n\nroot ::= "secret',
    ],
    ids=["json", "long json", "debug", "unparsed", "exception", "grammar"],
)
def test_no_kind_of_entry_quotes_a_request(tmp_path, entry):
    log = ServerLog(tmp_path / "copy.log")
    data = f'0.00.1 I before\n{entry}\n0.00.3 I after\n{{"type":"log","level":"error","msg":"last"}}\n'.encode()
    for start in range(0, len(data), 1000):
        log.feed(data[start : start + 1000])
    assert list(log.lines) == (tmp_path / "copy.log").read_text().splitlines() == ["I before", "I after", "E last"]


async def test_the_one_program_of_llama_app_is_run_as_a_server(tmp_path):
    path = tmp_path / "llama"
    path.write_text(f'#!/bin/sh\n[ "$1" = serve ] && echo --ctx-size {" ".join(REQUIRED_FLAGS)}\n')
    path.chmod(0o755)
    assert "--ctx-size" in (await Binary.probe(path, os.environ)).flags


@pytest.mark.parametrize(("output", "cause"), [("--ctx-size --kv-unified", "too old"), ("hello", "does not answer")])
async def test_a_binary_that_will_not_do_is_refused(tmp_path, output, cause):
    path = tmp_path / "llama-server"
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    with pytest.raises(SetupError, match=cause):
        await Binary.probe(path, os.environ)


def test_a_cut_header_is_reported(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF" + bytes(12) + b"\xff" * 20)
    with pytest.raises(SetupError, match="damaged"):
        read_metadata(tmp_path / "cut.gguf")
