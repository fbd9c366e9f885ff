"""llama-server by itself. Several are taken in turn, as a plain load balancer would."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.contenders.base import Contender
from benchmarks.rig import Rig
from tests.support import models, serving


class Bare(Contender):
    def __init__(self, rig: Rig, folder: Path, tuning: Sequence[str] = ()) -> None:
        super().__init__(rig, folder)
        self._tuning = tuning

    def launch(self) -> Iterator[serving.Endpoint]:
        rig = self.rig
        args = ["--parallel", rig.slots, "--ctx-size", rig.slots * rig.context, *rig.args, *self._tuning]
        if rig.model.projector:
            args += ["--mmproj", rig.model.projector()]
        if len(rig.names) > 1:
            yield self._router(list(map(str, args)))
            return
        for _ in range(rig.replicas):
            yield serving.Bare(self.folder, rig.model.weights(), "--alias", "chat", *args, binary=self.logs.binary)

    def work(self, waited: int) -> list[int]:
        # The router's servers share one log. A bare server evaluates nothing that its replies don't report.
        return [waited] if len(self.rig.names) > 1 else super().work(waited)

    def _router(self, args: list[str]) -> serving.Endpoint:
        """llama-server's own way of swapping models."""
        presets, port = self.folder / "models.ini", serving.free_port()
        presets.write_text("".join(f"[{name}]\nmodel = {self.rig.model.weights()}\n" for name in self.rig.names))
        command = [models.llama_server(), "--models-preset", presets, "--models-max", "1", "--port", str(port), *args]
        return serving.Endpoint(command, port, self.folder / "router.log")
