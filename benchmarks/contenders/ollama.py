"""Ollama, with as many parallel requests as the others have slots."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders.base import Contender, UnableError
from benchmarks.rig import Rig
from benchmarks.support import programs, serving
from warmslot.plugin import JSON
from warmslot_plugins.ollama import VERSION

CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def ollama_program() -> Path:
    program: Path = programs.installed(f"ollama-{VERSION}", f"ollama =={VERSION} cpu*") / "ollama"
    return program


class Ollama(Contender):
    def __init__(self, rig: Rig, folder: Path, *, multiuser: bool = False) -> None:
        super().__init__(rig, folder)
        self._multiuser = multiuser

    def launch(self) -> Iterator[serving.Endpoint]:
        rig, port = self.rig, serving.free_port()
        if rig.template or rig.model.projector or rig.replicas > 1:
            raise UnableError("it takes no Jinja template, and runs one copy of a model")
        self._env = {"HOME": str(self.folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        settings = {"NUM_PARALLEL": rig.slots, "CONTEXT_LENGTH": rig.context, "MAX_LOADED_MODELS": 1, "DEBUG": 1}
        settings["MULTIUSER_CACHE"] = int(self._multiuser)
        env = self._env | {f"OLLAMA_{name}": str(value) for name, value in settings.items()}
        self._server = serving.Endpoint([ollama_program(), "serve"], port, self.folder / "ollama.log", env, health="/")
        yield self._server
        for threads, name in enumerate(rig.names, rig.threads):  # Equal models would share a runner, and never swap.
            lines = [f"FROM {rig.model.weights()}", f'TEMPLATE """{CHATML}"""', f"PARAMETER num_thread {threads}"]
            (self.folder / "Modelfile").write_text("\n".join(lines))
            create = [str(ollama_program()), "create", name]
            subprocess.run(create, cwd=self.folder, env=self._env, check=True, capture_output=True)

    def chat(self, body: JSON, session: str) -> JSON | None:
        """Its replies count cached tokens as evaluated, so the figure is read from its log."""
        if not (answer := super().chat(body, session)):
            return None
        pattern = rf"loading cache slot.* prompt={answer['usage']['prompt_tokens']} used=\d+ remaining=(\d+)"
        if not (found := re.findall(pattern, self._server.log)):
            raise UnableError("its log does not say what it evaluated")
        return answer | {"timings": {"prompt_n": int(found[-1])}}

    def work(self, waited: int) -> list[int]:
        return [waited]
