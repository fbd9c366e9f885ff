"""llama-server by itself. Several are taken in turn, as a plain load balancer would."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.contenders.base import Contender
from benchmarks.rig import Rig
from benchmarks.support import serving
from warmslot.plugin import JSON


class Bare(Contender):
    def __init__(self, rig: Rig, folder: Path, tuning: Sequence[str] = ()) -> None:
        super().__init__(rig, folder)
        self._tuning = tuning
        self._loaded = rig.names[0]

    def launch(self) -> Iterator[serving.Endpoint]:
        rig = self.rig
        args = ["--parallel", rig.slots, "--ctx-size", rig.slots * rig.context, *rig.args, *self._tuning]
        if rig.model.projector:
            args += ["--mmproj", rig.model.projector()]
        for _ in range(rig.replicas):
            yield serving.Bare(self.folder, rig.model.weights(), "--alias", "chat", *args, binary=self.logs.binary)

    def chat(self, body: JSON, session: str) -> JSON | None:
        if body["model"] != self._loaded:  # As its router mode and llama-swap do, by starting another process.
            self._loaded = body["model"]
            self.restart()
        return super().chat(body, session)
