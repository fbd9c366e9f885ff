"""The simulated machine. All that runs on it is Warmslot's real code."""

import contextlib
import functools
from pathlib import Path
from types import SimpleNamespace

from tests.simulation.process import Process, Session
from warmslot.launch.host import Host
from warmslot.llamacpp.advice import Hardware
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.runtime_folder import RuntimeFolder
from warmslot.llamacpp.supervisor import Server
from warmslot.provision.weights import Weights

BINARY = Path("/none/llama-server")


class SimulatedHost(Host):
    def __init__(self, world):
        self._world = world

    @contextlib.contextmanager
    def runtime_folder(self):
        folder = RuntimeFolder(self._world.folder)
        folder.is_in_ram = True
        folder.make()
        try:
            yield folder
        finally:
            folder.unlock()

    def find_binary(self, configured):
        return BINARY

    def fetch_weights(self, model, mmproj):
        return Weights(Path(model), mmproj=None, parts=[], size=1, metadata={}, sees=False, encoder=None)

    async def probe(self, binary, env):
        return Binary(binary, flags=frozenset(), gpus=[], cpu_features=None, log_flags=[])

    async def refusals(self, binary, args, env, folder):
        return []

    async def hardware(self):
        return Hardware(backend=None, gpus=[], vectors=[])

    def bucket(self, location):
        return self._world.bucket

    def capabilities_file(self, state, key):
        """The scenario says what the self-test would find."""
        return SimpleNamespace(read=lambda: self._world.scenario.capabilities, remove=lambda: None)

    def server(self, name, command, runtime, hang_seconds):
        connect = functools.partial(Client, open_session=lambda socket, key: Session(self._world, str(socket)))
        return Server(name, command, runtime, hang_seconds, start_process=self._start, connect=connect)

    async def _start(self, command, log):
        process = Process(self._world, command.argv)
        self._world.processes.append(process)
        self._world.faults.started(process)
        return process
