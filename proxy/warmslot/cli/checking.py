"""Every mistake in a configuration, with those that only its llama-server and its models' files can show."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from warmslot.config.document import Document
from warmslot.config.mistakes import ConfigError, KeyPath, Mistake
from warmslot.config.reference import is_on_hub
from warmslot.config.schema import ModelConfig
from warmslot.config.values import NO_PROJECTOR
from warmslot.config_loader import ConfigSource, ResolvedConfig
from warmslot.errors import SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp.flags import UserFlags
from warmslot.llamacpp.options import Options
from warmslot.models.vetting import faults
from warmslot.provision import gguf_files
from warmslot.provision.server import present_llama_server


def checked(source: ConfigSource) -> ResolvedConfig:
    """Nothing is downloaded or loaded. What could not be checked for that reason is among the notes."""
    setup, document = source.salvage()

    async def find(setup: ResolvedConfig) -> list[Mistake]:
        return [*_file_mistakes(setup, document), *[one async for one in _server_mistakes(setup, document)]]

    mistakes = document.mistakes + (asyncio.run(find(setup)) if setup else [])
    if mistakes or not setup:
        raise ConfigError(mistakes)
    return setup


def _file_mistakes(setup: ResolvedConfig, document: Document) -> list[Mistake]:
    found = []
    scanned = {str(one.model) for one in setup.scan.found}
    for name, model in setup.config.models.items():
        for key, file in {"model": model.model, "mmproj": model.mmproj}.items():
            if file and file != NO_PROJECTOR and not is_on_hub(file) and model.model not in scanned:
                try:
                    gguf_files.check(Path(file), is_thorough=True)
                except SetupError as error:
                    found.append(document.place(("models", name, key), str(error)))
    return found


async def _server_mistakes(setup: ResolvedConfig, document: Document) -> AsyncIterator[Mistake]:
    answers: dict[str, list[tuple[str, str]]] = {}
    for at, model in _entries(setup, document):
        configured = model.llama_server or setup.config.llama_server
        question = repr((configured, model.args, model.env, model.devices))
        try:
            if question not in answers:
                binary = present_llama_server(configured)
                if not binary:
                    setup.notes.append("No flag was checked: there is no llama-server yet. `warmslot server install`")
                    return
                await Options.of(binary, environment(model.env))
                answers[question] = [fault async for fault in faults(model, binary, setup.folder)]
            for key, message in answers[question]:
                yield document.place((*at, key), message)
        except SetupError as error:
            answers[question] = []
            yield document.place((*(at if model.llama_server else ()), "llama_server"), str(error))


def _entries(setup: ResolvedConfig, document: Document) -> Iterator[tuple[KeyPath, ModelConfig]]:
    """Each local model with the place of its flags. Flags that contradict a key are still checked for the rest."""
    for name, model in setup.config.models.items():
        at: KeyPath = ("models", name)
        if setup.config.models_dir and at not in document.args:
            at = ("folder_defaults",)
        with contextlib.suppress(ValueError):  # Validation has reported that.
            args = document.args.get(at, model.args)
            UserFlags.parse(args)
            if not model.is_remote:
                yield at, model.model_copy(update={"args": args})
