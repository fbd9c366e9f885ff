import os
import re

import pytest

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import REQUIRED_FLAGS, Binary
from warmslot.llamacpp.log import ServerLog
from warmslot.llamacpp.metadata import read_metadata
from warmslot.llamacpp.process import Command, Process

BEGUN = "0.00.1 I slot launch_slot_: id  0 | task 4 | processing task, is_child = 0"
QUOTE = "0.00.2 E common_sampler_init: error initializing grammar sampler for grammar:"


async def run(folder, text, *, is_serving):
    log = ServerLog()
    process = await Process.start(Command(["sh", "-c", 'printf %s "$0"; exit 3', text], os.environ, folder), log)
    log.is_serving = is_serving
    await process.ended
    return process.cause.removeprefix("llama-server exited with status 3:\n  "), list(log.lines)


async def test_a_failed_start_shows_its_cause_whatever_the_words(tmp_path):
    cause, lines = await run(tmp_path, "0.00.1 I main: loading\n0.00.4 E unknown tensor `x`\n", is_serving=False)
    assert (cause, lines) == ("unknown tensor `x`", ["I main: loading", "E unknown tensor `x`"])


@pytest.mark.parametrize(
    ("last", "shown"),
    [
        (
            "./src/llama-context.cpp:1234: GGML_ASSERT(n > 0) failed",
            "llama-context.cpp:1234: GGML_ASSERT(n > 0) failed",
        ),
        ("0.00.4 E CUDA error: an illegal memory access was encountered", "CUDA error: an illegal memory access"),
        ("0.00.4 E ggml_vulkan: device lost on Vulkan0", "ggml_vulkan: device lost"),
        ("0.00.4 E ggml_metal_synchronize: error: command buffer 0 failed with status 5", "failed with status 5"),
        ("0.00.4 E error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", "Insufficient"),
        ("0.00.4 E alloc_buffer: 9 MiB on device 0: cudaMalloc failed: out of memory", "out of memory"),
        ("terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc", "bad_alloc"),
        ("terminate called after throwing an instance of 'std::runtime_error'\n  what():  secret", "runtime_error"),
    ],
)
async def test_a_crash_shows_its_cause_and_no_request(tmp_path, last, shown):
    quoted = f"{QUOTE}\nsecret.cpp:1: GGML_ASSERT(secret) failed\n"
    cause, lines = await run(tmp_path, f"{quoted}{BEGUN}\n{last}", is_serving=True)
    assert shown in cause
    assert "secret" not in str([cause, lines])


@pytest.mark.parametrize(
    "entry",
    [
        '{"type":"log","time":1,"level":"warn","msg":"slot x: id 0 | task 4 | new: ... | a\\nsecret\\n"}',
        '{"type":"log","time":1,"level":"debug","msg":"request: secret' + "s" * 50_000 + '"}',
        "0.00.2 D srv log_server_r: request: {\n secret\n}",
        "0.00.2 W slot update_slots: id  0 | task 4 |     4711     520",
        "0.00.2 W common_chat_peg_parse: unparsed peg-native output: a\nsecret",
        '0.00.2 W srv operator(): got exception: {"message":"secret"}',
        'parse: error parsing grammar: expecting name\n\nroot ::= "secret',
        f"{QUOTE}\nroot ::= secret\n\nGeneration prompt:\n'secret\n0.00.9 I secret'",
        "0.00.2 I srv  a_later_one: has a new line, about secret",
        "0.00.2 E srv    send_error: task id = 4, error: Failed to parse input at pos 3: secret",
    ],
    ids=["json", "long json", "debug", "tokens", "unparsed", "exception", "grammar", "prefill", "unknown", "error"],
)
def test_no_kind_of_entry_quotes_a_request(tmp_path, entry):
    log = ServerLog(tmp_path / "copy.log")
    log.is_serving = True
    data = f'{BEGUN}\n{entry}\n{{"type":"log","level":"error","msg":"srv decode: Compute error."}}\n'.encode()
    for start in range(0, len(data), 1000):
        log.feed(data[start : start + 1000])
    assert list(log.lines) == (tmp_path / "copy.log").read_text().splitlines()
    assert (log.lines[0], log.lines[-1]) == (BEGUN.partition(" ")[2], "E srv decode: Compute error.")
    assert not re.search("secret|4711", str(log.lines))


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
