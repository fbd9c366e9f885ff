import asyncio
import shlex
import threading
import time
from pathlib import Path

import pytest

from benchmarks.support import models
from benchmarks.support.serving import free_port
from tests.support.gguf_stubs import write_tree
from warmslot.cli import drop_in
from warmslot.cli.checking import checked
from warmslot.config.values import Address
from warmslot.config_loader import ConfigSource
from warmslot.errors import SetupError
from warmslot.llamacpp.options import Options


@pytest.fixture(scope="module")
def options():
    return asyncio.run(Options.of(models.current_server()))


@pytest.fixture
def configured(workplace, options):
    def run(line, **env):
        args = drop_in.command_line([*shlex.split(line), "\r"], env, options)
        return checked(ConfigSource(data=drop_in.configuration(args, options))).config

    return run


@pytest.mark.parametrize(
    ("line", "name", "args"),
    [
        ("-m models/chat.gguf -c 4096 -ngl 99 -fa on", "chat.gguf", "-c 4096 -ngl 99 -fa on"),
        ("--model=models/chat.gguf --ctx_size=512 -a one,two --jinja", "one", "--ctx-size 512 --jinja"),
        ("-hf org/a-GGUF:Q4_K_M --temp 0.6 --no-mmproj -hft secret", "org/a-GGUF:Q4_K_M", "--temp 0.6"),
        ("-hfr org/a -hff sub/a.gguf --slot-save-path s -sps 0.1 --metrics", "org/a:a.gguf", "--metrics"),
        ("-m 'models/my coder.gguf' --cache-ram -1 --no-context-shift --log-disable", "my coder.gguf", ""),
    ],
)
def test_command_lines(configured, line, name, args):
    assert {name: " ".join(model.args) for name, model in configured(line).models.items()} == {name: args}


def test_variables_come_before_the_flags(configured):
    env = {"MODEL": "models/chat.gguf", "PORT": "81", "HOST": "::", "JINJA": "0", "NO_UI": "1", "N_PARALLEL": "2"}
    config = configured("--port 82", LLAMA_API_KEY="k", **{f"LLAMA_ARG_{name}": value for name, value in env.items()})
    assert (str(config.listen), config.api_keys) == ("[::]:82", ["k"])
    assert config.models["chat.gguf"].args == ["--no-jinja", "--no-ui", "--parallel", "2"]


def test_the_router(configured, workplace):
    write_tree(workplace, ["models/see/see-Q4_0.gguf", "models/see/mmproj-F16.gguf"])
    Path("p.ini").write_text("[*]\nt = 2\n[chat]\ntop-k = 7")
    config = configured("--models-dir models --models-preset p.ini --models-max 2 -c 512")
    assert {name: (" ".join(model.args), bool(model.mmproj)) for name, model in config.models.items()} == {
        "chat": ("--threads 2 --top-k 7 -c 512", False),
        "my coder": ("--threads 2 -c 512", False),
        "see": ("--threads 2 -c 512", True),
    }
    assert (config.max_loaded_models, config.listen.port) == (2, 9931)
    assert not any(model.preload is not False for model in config.models.values())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-m gone.gguf", "no such file"),
        ("-m models/chat.gguf --no-mmap", "--load-mode none"),
        ("-m models/chat.gguf -fa -ngl 99", "-fa needs a value"),
        ("-m models/chat.gguf --draft-max 16", "--spec-draft-n-max"),
        ("-m models/chat.gguf --port ${PORT}", "--port needs a whole number"),
        ("-m models/chat.gguf --host a.sock", "one IP address"),
        ("-m models/chat.gguf --ssl-cert-file c.pem", "TLS"),
        ("--gpt-oss-20b-default", "-hf"),
    ],
)
def test_one_clear_message(configured, line, cause):
    with pytest.raises(SetupError) as mistake:
        configured(line)
    assert (cause in str(mistake.value), "\n" in str(mistake.value)) == (True, False)


def test_each_server_finds_its_own_state_again(tmp_path):
    def state(port, model="a"):
        return drop_in._own_state(tmp_path, model, Address("::", port))

    with state(1) as first, state(2) as second, state(3, "b") as other:
        assert len({first, second, other}) == 3
    with state(2) as again, state(4) as moved:
        assert (again, moved) == (second, first)


def test_a_server_waits_for_the_folder_of_one_that_has_just_left_its_address(tmp_path):
    address, has_folder = Address("127.0.0.1", free_port()), threading.Event()

    def saving():
        with drop_in._own_state(tmp_path, "a", address):
            has_folder.set()
            time.sleep(0.2)

    threading.Thread(target=saving).start()
    has_folder.wait(20)
    with drop_in._own_state(tmp_path, "a", address) as folder:
        assert list(folder.parent.iterdir()) == [folder]
