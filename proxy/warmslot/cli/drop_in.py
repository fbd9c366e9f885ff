"""`warmslot-server`: Warmslot, with llama-server's command line."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from warmslot import checksums, paths
from warmslot.config.document import read_text
from warmslot.config.flag_keys import FlagKeys
from warmslot.config.importing import presets
from warmslot.config.mistakes import ConfigError
from warmslot.config.reference import PREFIX, is_on_hub
from warmslot.config.values import DEFAULT_ADDRESS, Address
from warmslot.errors import SetupError
from warmslot.llamacpp.binary import command_of
from warmslot.llamacpp.flags import normalized, value_of, without
from warmslot.llamacpp.options import Options
from warmslot.observability import logs
from warmslot.platform import event_loop, require_support
from warmslot.provision import find_llama_server

log = logging.getLogger("warmslot.server")

BINARY_VARIABLE = "WARMSLOT_LLAMA_SERVER"
SAVING_SECONDS = 30
_NESTED = "WARMSLOT_SERVER_IS_ABOVE"
_QUESTIONS = {"-h", "--help", "--usage", "--version", "--list-devices", "-cl", "--cache-list", "--completion-bash"}


def main() -> None:
    """Take llama-server's place, with its flags and its `LLAMA_ARG_*` and `LLAMA_API_KEY` variables.

    `WARMSLOT_LLAMA_SERVER` names the real binary, which is otherwise found or installed. That binary answers `--help`,
    `--version` and `--list-devices`, and gives the default port: 9931 in build 11669, and 8080 in older ones.
    """
    logs.configure("text")
    try:
        require_support()
        _run(sys.argv[1:])
    except ConfigError as error:
        # There is no file to point at.
        sys.exit("\n".join(dict.fromkeys(mistake.message for mistake in error.mistakes)))
    except SetupError as error:
        sys.exit(str(error))


def _run(argv: list[str]) -> None:
    if os.environ.get(_NESTED):
        raise SetupError(f"That llama-server is warmslot-server itself. Name the real one in {BINARY_VARIABLE}.")
    os.environ[_NESTED] = "1"
    chosen = os.environ.get(BINARY_VARIABLE)
    binary = find_llama_server(Path(chosen).absolute() if chosen else None)
    if _QUESTIONS.intersection(argv):
        os.execv(binary, [*command_of(binary), *argv])
    options = asyncio.run(Options.of(binary))
    args = command_line(argv, os.environ, options)
    os.environ.update(_hub_variables(args))
    _serve(configuration(args, options) | ({"llama_server": str(binary)} if chosen else {}))


def _serve(data: dict[str, Any]) -> None:
    # These take a second to import, for which `--version` and a mistake need not wait.
    from warmslot.cli.checking import checked
    from warmslot.config_loader import ConfigSource
    from warmslot.service import Service

    source = ConfigSource(data=data)
    setup = checked(source)
    models = {name: model.model for name, model in setup.config.models.items()}
    what = str(setup.config.models_dir or models)
    with _own_state(setup.config.state_dir or paths.instances(), what, setup.config.listen) as state:
        source = replace(source, data=source.data | {"state_dir": str(state)})
        event_loop.run(Service(source, source.load()).run_until_signalled())


def command_line(argv: list[str], env: Mapping[str, str], options: Options) -> list[str]:
    """The flags that the variables stand for, and then `argv`, which prevails."""
    args = []
    for name, value in env.items():
        if name.startswith("LLAMA_") and name in options and value.strip():
            try:
                args += options.setting(name, value.strip())[1]
            except ValueError as error:
                raise SetupError(f"{name}: {error}") from None
        elif name.startswith("LLAMA_ARG_") and name not in options:
            log.warning("%s is ignored: this llama-server has no such variable.", name)
    # A script that was saved on Windows leaves a carriage return on the last word of each line.
    return list(normalized([*args, *(word.rstrip("\r") for word in argv if word.strip() or not word)]))


def configuration(args: list[str], options: Options) -> dict[str, Any]:
    """With no model, llama-server is a router: it serves its presets, its folder, or else the Hub's cache."""
    preset_file = value_of(args, "--models-preset")
    keys = FlagKeys.parse(without(args, ("--models-preset", "-hft", "--hf-token")))
    if keys.mistakes:
        raise SetupError("\n".join(keys.mistakes))
    port = re.search(r"--port PORT.*default: (\d+)", options.help)
    data: dict[str, Any] = {"listen": str(keys.address(Address(DEFAULT_ADDRESS.host, int(port[1]) if port else 8080)))}
    keys.host = keys.port = None
    model = keys.model.get("model")
    if model and Path(model).is_dir():
        keys.shared["models_dir"] = [keys.model.pop("model")]
    elif model:
        name = next(iter(keys.model.get("aliases", ())), None) or _usual_name(model)
        data["models"] = {name: {}}
        keys.shared.pop("models_dir", None)
        keys.add_to(data["models"][name], name, data)
    if "models" not in data:
        data |= _router(keys, preset_file, options)
    for note in dict.fromkeys(keys.notes):
        log.warning("%s", note)
    return data


def _router(keys: FlagKeys, preset_file: str | None, options: Options) -> dict[str, Any]:
    if built_in := [flag for flag in keys.args if re.fullmatch(r"--(?!spec-).*-(default|spec)", flag)]:
        raise SetupError(f"{built_in[0]} names a model that only llama-server knows. Name it with -hf or -m.")
    path = Path(preset_file or "")
    draft = presets.convert(path, read_text(path) if preset_file else "", options, keys.args)
    keys.notes += draft.left_out
    keys.model.pop("aliases", None)
    data: dict[str, Any] = (
        draft.shared | {"models": draft.models} | {key: None for key in keys.shared if key in draft.shared}
    )
    for name, entry in {**draft.models, "": data.setdefault("folder_defaults", {})}.items():
        replace(keys, args=entry.get("args", [])).add_to(entry, name, data)
    if not (data.get("models_dir") or draft.models):
        cache = _hub_cache()
        if not cache.is_dir():
            raise SetupError("Name a model with -m FILE or -hf ORG/REPO, or a folder of them with --models-dir.")
        data["models_dir"] = [str(cache)]
    return data


def _usual_name(model: str) -> str:
    return model.removeprefix(PREFIX) if is_on_hub(model) else Path(model).name


def _hub_variables(args: list[str]) -> dict[str, str]:
    variables = {
        "HF_TOKEN": value_of(args, "-hft", "--hf-token"),
        "HF_HUB_OFFLINE": "1" * ("--offline" in args),
        "HF_HUB_CACHE": os.environ.get("LLAMA_CACHE"),
    }
    return {name: value for name, value in variables.items() if value}


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


@contextlib.contextmanager
def _own_state(root: Path, what: str, address: Address) -> Iterator[Path]:
    """A state folder that no running server has, of those that have served `what`.

    The one last used at this address comes first. Any other will do, since llama-swap hands out ports anew.
    """
    from warmslot.platform.sockets import free_port

    root /= checksums.of_bytes(what.encode(errors="surrogateescape"))
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        known = sorted(mark.parent for mark in root.glob("*/address") if mark.read_text() == str(address))
        # If the address is free, whoever holds its folder has stopped serving, and is saving its conversations.
        is_saving = known and address.port and free_port(*address)
        patience = time.monotonic() + (SAVING_SECONDS if is_saving else 0)
        for folder in itertools.chain(known, (root / str(number) for number in itertools.count())):
            folder.mkdir(mode=0o700, exist_ok=True)
            with contextlib.suppress(filelock.Timeout):
                claim = filelock.FileLock(folder / "claim", mode=0o600).acquire(max(patience - time.monotonic(), 0))
                break
        (folder / "address").write_text(str(address))
    except OSError as error:
        raise SetupError(f"Can't keep conversations in {root}: {error.strerror}") from None
    with claim:
        yield folder


if __name__ == "__main__":
    main()
