"""The machine that the harness gives the engine: stand-in models, in a temporary folder."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from warmslot.launch.host import Host
from warmslot.llamacpp.advice import Hardware
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.capabilities import Capabilities, CapabilitiesFile
from warmslot.llamacpp.encoders import Encoder
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import RuntimeFolder
from warmslot.llamacpp.supervisor import Server
from warmslot.plugin import JSON, ModelCard
from warmslot.provision.weights import Weights
from warmslot.testing.replies import Script
from warmslot.testing.server import BUILD, StandInServer

_POOLING: dict[tuple[str, ...], str] = {("embeddings",): "mean", ("rerank",): "rank"}


class StandInHost(Host):
    def __init__(self, folder: Path, template: str, script: Script) -> None:
        self._folder = folder
        self._template = template
        self._script = script
        self._cards: dict[str, ModelCard] = {}

    def add(self, card: ModelCard) -> JSON:
        """Returns the model's entry for the configuration."""
        file = self._folder / f"{len(self._cards)}.gguf"
        file.touch()
        self._cards[str(file)] = card
        args = ["--embeddings"] if {"text", "embeddings"} <= set(card.outputs) else []
        return {"model": str(file), "aliases": list(card.aliases), "context": card.context, "args": args}

    @contextlib.contextmanager
    def runtime_folder(self) -> Iterator[RuntimeFolder]:
        folder = RuntimeFolder(self._folder)
        folder.make()
        try:
            yield folder
        finally:
            folder.unlock()

    def find_binary(self, configured: Path | None) -> Path:
        return self._folder / "llama-server"

    def fetch_weights(self, model: str, mmproj: str | None) -> Weights:
        card = self._cards[model]
        pooling = _POOLING.get(tuple(card.outputs))
        encoder = Encoder(pooling, card.context, has_token_types=False) if pooling else None
        metadata = {"tokenizer.chat_template": self._template} | card.metadata
        return Weights(Path(model), None, [Path(model)], 1, metadata, sees=card.vision, encoder=encoder)

    async def probe(self, binary: Path, env: Mapping[str, str]) -> Binary:
        return Binary(binary, flags=frozenset(), gpus=[], cpu_features=None, log_flags=[])

    async def build(self, configured: Path | None) -> str:
        return BUILD

    async def refusals(self, binary: Path, args: Sequence[str], env: Mapping[str, str], folder: Path) -> list[str]:
        return []

    async def hardware(self) -> Hardware:
        return Hardware(backend=None, gpus=[], vectors=[])

    def capabilities_file(self, state: Path | None, key: str) -> CapabilitiesFile:
        """It says that every feature works, which spares the self-test."""
        file = CapabilitiesFile(self._folder, key)
        file.write(Capabilities(build=BUILD, token_bytes=8))
        return file

    def server(self, name: str, command: Command, runtime: Path, hang_seconds: float) -> Server:
        return StandInServer(name, command, runtime, self._script)
