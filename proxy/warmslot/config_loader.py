"""From a file and command-line options to a checked configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmslot.config.document import Document
from warmslot.config.schema import Config
from warmslot.config.shared_prompts import read_shared_prompt
from warmslot.config.values import parse_address
from warmslot.errors import SetupError
from warmslot.plugin_manager.discovery import ChosenPlugin, choose_plugins, choose_server_plugins


@dataclass(frozen=True)
class ResolvedConfig:
    """A configuration with its plugins imported and their settings checked."""

    config: Config
    folder: Path
    plugins: dict[str, list[ChosenPlugin]]
    server_plugins: list[ChosenPlugin]
    shared_prompts: dict[str, list[dict[str, Any]]]

    @property
    def named_files(self) -> set[Path]:
        """Saving one of them reloads the configuration."""
        origins = {Path(plugin.origin) for chosen in (*self.plugins.values(), self.server_plugins) for plugin in chosen}
        prompts = {path for model in self.config.models.values() for path in model.shared_prompts}
        return {origin for origin in origins if origin.is_absolute()} | prompts


@dataclass(frozen=True)
class ConfigSource:
    """What the command line said. `model` is served beside the file's models."""

    path: Path | None = None
    model: str | None = None
    listen: str | None = None
    model_name: str | None = None

    def load(self) -> ResolvedConfig:
        """With no file and no model, the result has no models."""
        document = Document.read(self.path) if self.path else Document()
        if self.model:
            self._add_model(document, self.model)
        config = document.validate(Config, document.data) if document.data or self.path else _no_models()
        if self.listen:
            try:
                config = config.model_copy(update={"listen": parse_address(self.listen)})
            except ValueError as error:
                raise SetupError(f"--listen: {error}") from None
        plugins = choose_plugins(config, document), choose_server_plugins(config, document)
        return ResolvedConfig(config, document.folder, *plugins, _shared_prompts(config, document))

    def _add_model(self, document: Document, reference: str) -> None:
        if reference.startswith("hf:"):
            name = reference.split(":")[1].rpartition("/")[2].removesuffix("-GGUF")
        else:
            name = Path(reference).stem
            reference = reference if reference.startswith("~") else str(Path(reference).absolute())
        # A file of the wrong shape is left for validation to report.
        if isinstance(document.data, dict) and isinstance(models := document.data.get("models") or {}, dict):
            document.data["models"] = {**models, self.model_name or name: {"model": reference}}


def _shared_prompts(config: Config, document: Document) -> dict[str, list[dict[str, Any]]]:
    bodies: dict[str, list[dict[str, Any]]] = {name: [] for name in config.models}
    for name, model in config.models.items():
        for index, path in enumerate(model.shared_prompts):
            try:
                bodies[name].append(read_shared_prompt(path))
            except ValueError as error:
                raise document.mistake(("models", name, "shared_prompts", index), str(error)) from None
    return bodies


def _no_models() -> Config:
    return Config.model_construct(models={})
