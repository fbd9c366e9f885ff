"""The machine on which the servers run."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from warmslot.cache.shared.bucket import Bucket, ObjectStore
from warmslot.errors import SetupError
from warmslot.llamacpp.advice import Hardware
from warmslot.llamacpp.binary import Binary, build_of
from warmslot.llamacpp.capabilities import CapabilitiesFile
from warmslot.llamacpp.flag_check import refusals
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import RuntimeFolder, runtime_folder
from warmslot.llamacpp.supervisor import Server
from warmslot.platform.machine import Memory
from warmslot.provision import find_llama_server
from warmslot.provision.server import present_llama_server
from warmslot.provision.weights import Weights


class Host:
    """All that the engine asks of programs, model files and hardware. The simulation gives the engine its own."""

    def runtime_folder(self) -> contextlib.AbstractContextManager[RuntimeFolder]:
        return runtime_folder()

    def find_binary(self, configured: Path | None) -> Path:
        """Blocks, for as long as an install takes."""
        return find_llama_server(configured)

    def fetch_weights(self, model: str, mmproj: str | None) -> Weights:
        """Blocks, for as long as a download takes."""
        return Weights.fetch(model, mmproj)

    async def probe(self, binary: Path, env: Mapping[str, str]) -> Binary:
        return await Binary.probe(binary, env)

    async def build(self, configured: Path | None) -> str:
        """Of the binary that a load would run. Empty if there is none yet."""
        with contextlib.suppress(SetupError, OSError):
            if binary := await asyncio.to_thread(present_llama_server, configured):
                return await asyncio.to_thread(build_of, binary)
        return ""

    async def refusals(self, binary: Path, args: Sequence[str], env: Mapping[str, str], folder: Path) -> list[str]:
        return await refusals(binary, args, env, folder)

    async def hardware(self) -> Hardware:
        return await Hardware.inspect()

    def memory(self) -> Memory:
        return Memory.inspect()

    def bucket(self, location: str) -> Bucket:
        return ObjectStore(location)

    def capabilities_file(self, state: Path | None, key: str) -> CapabilitiesFile:
        return CapabilitiesFile(state, key)

    def server(self, name: str, command: Command, runtime: Path, hang_seconds: float) -> Server:
        return Server(name, command, runtime, hang_seconds)
