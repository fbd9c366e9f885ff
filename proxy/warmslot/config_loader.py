"""From a file and command-line options to a checked configuration."""

import asyncio
import copy
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warmslot import checksums, paths
from warmslot.config import overlays
from warmslot.config.document import Document, read_text
from warmslot.config.flag_keys import FlagKeys, move_flags
from warmslot.config.importing import is_llama_swap, is_presets
from warmslot.config.mistakes import ANY_MODEL, ConfigError, remove
from warmslot.config.reference import is_on_hub
from warmslot.config.schema import Config, ModelConfig
from warmslot.config.shared_prompts import read_shared_prompt
from warmslot.config.values import flattened, parse_address
from warmslot.errors import SetupError
from warmslot.plugin_manager.discovery import ChosenPlugin, choose_plugins, choose_server_plugins
from warmslot.plugin_manager.imports import files_imported_by, needs_restart
from warmslot.provision import folder_names, folders
from warmslot.provision.folder_entries import add_entries
from warmslot.provision.folder_names import FolderNames

MAX_ROUNDS = 100
SCAN_SECONDS = 1.0
SCAN_SHARE = 0.05
"""Of the time, that looking for new files may take."""


@dataclass(frozen=True)
class ResolvedConfig:
    """A configuration with its plugins imported and their settings checked."""

    config: Config
    folder: Path
    plugins: dict[str, list[ChosenPlugin]]
    server_plugins: list[ChosenPlugin]
    shared_prompts: dict[str, list[dict[str, Any]]]
    scan: folders.Scan = field(default_factory=folders.Scan)
    notes: list[str] = field(default_factory=list)
    """What the operator should be told."""
    unlisted: dict[str, str] = field(default_factory=dict)
    """More names that reach the models of `models_dir`."""
    names: FolderNames | None = None

    @property
    def named_files(self) -> set[Path]:
        """Saving one of them reloads the configuration."""
        files = (Path(origin) for origin in self._origins if Path(origin).is_absolute())
        prompts = {path for model in self.config.models.values() for path in model.shared_prompts}
        return prompts.union(*map(files_imported_by, files))

    @property
    def outdated_plugins(self) -> list[str]:
        """The installed ones whose code has changed since it was imported."""
        return [name for origin, name in self._origins.items() if needs_restart(origin)]

    @property
    def _origins(self) -> dict[str, str]:
        return {one.origin: one.name for chosen in (*self.plugins.values(), self.server_plugins) for one in chosen}


@dataclass(frozen=True)
class ConfigSource:
    """What the command line said. `model` is served beside the file's models."""

    path: Path | None = None
    model: str | None = None
    listen: str | None = None
    model_name: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    """A configuration that is in no file. It names a folder's models as llama-server's router does."""
    names: FolderNames | None = None
    """Those in force, if this is a reload."""
    preset: str | None = None
    context: int | None = None
    flags: Sequence[str] = ()
    """llama-server's. They and `context` are for `model`, or with no `model` for each that runs here."""

    def load(self) -> ResolvedConfig:
        """With no file and no model, the result has no models."""
        setup, document = self.salvage()
        if document.mistakes or not setup:
            raise ConfigError(document.mistakes)
        return setup

    def salvage(self) -> tuple[ResolvedConfig | None, Document]:
        """What is left when every mistake is taken out, and the document that lists them."""
        document = self._read()
        data = document.data
        if isinstance(data, dict):
            for name, entry in _models(data).items():
                move_flags(document, ("models", name), entry)
            move_flags(document, ("folder_defaults",), data.get("folder_defaults"))
            overlays.add_preset(data)
        for _ in range(MAX_ROUNDS):
            try:
                return self._resolve(document), document
            except ConfigError as error:
                earlier = list(document.mistakes)
                document.mistakes += [
                    one for one in error.mistakes if not any(one.follows_from(other, data) for other in earlier)
                ]
                if not remove(data, error.mistakes):
                    break
        return None, document

    def _read(self) -> Document:
        document = _read_ours(self.path) if self.path else Document(data=copy.deepcopy(self.data))
        data = document.data
        # A file of the wrong shape is left for validation to report.
        if not _can_take_models(data):
            return document
        if self.preset:
            data["preset"] = self.preset
        model = self.model or FlagKeys.parse(self.flags).model.get("model")
        if model:
            overlays.add_options(data, self._add_model(data, model), self.context, self.flags)
        elif self.context or self.flags:
            for entry in overlays.local_entries(data):
                overlays.add_options(data, entry, self.context, self.flags)
        return document

    def _add_model(self, data: dict[str, Any], model: str) -> dict[str, Any]:
        """Returns the entry that holds its keys."""
        is_path = not is_on_hub(model)
        reference = str(Path(os.path.expanduser(model)).absolute()) if is_path else model  # noqa: PTH111
        if is_path and Path(reference).is_dir():
            data["models_dir"] = [*flattened(data.get("models_dir") or []), reference]
            return overlays.folder_defaults(data)
        entry = {"model": reference}
        data["models"] = _models(data) | {self.model_name or _name_of(reference): entry}
        return entry

    def _resolve(self, document: Document) -> ResolvedConfig:
        data = document.data
        scan = folders.Scan()
        unlisted = {}
        names = self.names
        if _can_take_models(data) and data.get("models_dir"):
            keys = ("models_dir", "folder_defaults", "state_dir", "cache")
            own = document.validate(Config, {key: data.get(key) for key in keys})
            document.validate(ModelConfig, own.folder_defaults | {"model": ANY_MODEL}, ("folder_defaults",))
            data = data | {"models": dict(_models(data))}
            scan = folders.scan(own.models_dir)
            names = FolderNames(scan, self._names_record(own), self.names, as_router=bool(self.data))
            unlisted = add_entries(data, names, document.folder)
        if self.path or data.get("models") or data.get("models_dir"):
            config = document.validate(Config, data)
        else:  # The default model is still to be fetched, and its options are checked before that.
            stand_in = {"default": data.get("folder_defaults", {}) | {"model": ANY_MODEL}}
            config = document.validate(Config, data | {"models": stand_in}).model_copy(update={"models": {}})
        if self.listen:
            try:
                config = config.model_copy(update={"listen": parse_address(self.listen)})
            except ValueError as error:
                raise SetupError(f"--listen: {error}") from None
        notes = [*map(str, document.notes), *(f"Skipped: {why}" for why in dict.fromkeys(scan.skipped.values()))]
        if not config.models:
            notes += [f"{folder} has no model yet. One that is put there is served." for folder in config.models_dir]
        return ResolvedConfig(
            config=config,
            folder=document.folder,
            plugins=choose_plugins(config, document),
            server_plugins=choose_server_plugins(config, document),
            shared_prompts=_shared_prompts(config, document),
            scan=scan,
            notes=notes,
            unlisted=unlisted,
            names=names,
        )

    def _names_record(self, config: Config) -> Path:
        """A state folder has one user. The home is shared, so there each file or folder that is served has its own."""
        if config.state_dir and config.cache.uses_disk:
            return config.state_dir / folder_names.FOLDER / "names.json"
        served = (self.path or config.models_dir[0]).absolute()
        return paths.home() / folder_names.FOLDER / f"{checksums.of_bytes(os.fsencode(served))}.json"


async def follow_folders(in_force: Callable[[], ResolvedConfig], on_change: Callable[[], None]) -> None:
    """Call `on_change` whenever `models_dir` has come to hold other files."""
    seen = in_force().scan
    pause = SCAN_SECONDS
    while True:
        await asyncio.sleep(pause)
        if roots := in_force().config.models_dir:
            started = time.monotonic()
            scan = await asyncio.to_thread(folders.scan, roots)
            pause = max(SCAN_SECONDS, (time.monotonic() - started) / SCAN_SHARE)
            if scan not in (seen, in_force().scan):
                on_change()
            seen = scan


def _shared_prompts(config: Config, document: Document) -> dict[str, list[dict[str, Any]]]:
    bodies: dict[str, list[dict[str, Any]]] = {name: [] for name in config.models}
    mistakes = []
    for name, model in config.models.items():
        for index, path in enumerate(model.shared_prompts):
            try:
                bodies[name].append(read_shared_prompt(path))
            except ValueError as error:
                mistakes.append(document.place(("models", name, "shared_prompts", index), str(error)))
    if mistakes:
        raise ConfigError(mistakes)
    return bodies


def _name_of(reference: str) -> str:
    if is_on_hub(reference):
        return reference.split(":")[1].rpartition("/")[2].removesuffix("-GGUF")
    return Path(reference).stem


def _read_ours(path: Path) -> Document:
    if path.is_dir():
        raise SetupError(f"{path} is a folder, not a configuration. To serve its models: warmslot serve --model {path}")
    text = read_text(path)
    advice = f"`warmslot import {path} > warmslot.yaml` turns it into one of Warmslot's."
    if is_presets(text):
        raise SetupError(f"{path} holds the presets of llama-server's router. {advice}")
    document = Document.parse(path, text)
    if is_llama_swap(document.data):
        raise SetupError(f"{path} is a configuration of llama-swap. {advice}")
    return document


def _can_take_models(data: object) -> bool:
    return isinstance(data, dict) and isinstance(data.get("models") or {}, dict)


def _models(data: dict[str, Any]) -> dict[str, Any]:
    models = data.get("models")
    return models if isinstance(models, dict) else {}
