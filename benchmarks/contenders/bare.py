"""llama-server by itself. Several are taken in turn, as a plain load balancer would."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.contenders.base import Contender
from benchmarks.rig import Rig
from tests.support import serving


class Bare(Contender):
    def __init__(self, rig: Rig, folder: Path, tuning: Sequence[str] = ()) -> None:
        super().__init__(rig, folder)
        self._tuning = tuning

    def launch(self) -> Iterator[serving.Endpoint]:
        rig = self.rig
        args = ["--parallel", rig.slots, "--ctx-size", rig.slots * rig.context, *rig.args, *self._tuning]
        if rig.model.projector:
            args += ["--mmproj", rig.model.projector()]
        for _ in range(rig.replicas):
            yield serving.Bare(self.folder, rig.model.weights(), *args, binary=self.logs.binary)
