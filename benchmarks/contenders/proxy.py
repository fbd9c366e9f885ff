"""Warmslot, on its defaults but for what the rig says."""

from collections.abc import Iterator

from benchmarks.contenders.base import Contender
from benchmarks.support import serving


class Warmslot(Contender):
    def launch(self) -> Iterator[serving.Endpoint]:
        rig = self.rig
        model = {
            "model": rig.model.weights(),
            "mmproj": rig.model.projector() if rig.model.projector else None,
            "slots": rig.slots,
            "context": rig.context,
            "replicas": rig.replicas,
            "args": rig.args,
        }
        models = dict.fromkeys(rig.names, model)
        self._proxy = serving.Warmslot(
            self.folder, llama_server=self.logs.binary, models=models, max_loaded_models=1, plugins=rig.plugins
        )
        yield self._proxy

    def declare(self, system: str) -> None:
        (self.folder / "system.txt").write_text(system)
        self._proxy.config["models"]["chat"]["shared_prompts"] = ["system.txt"]
        self.keeps_users_apart = self._proxy.reload()
        serving.wait_for(lambda: "a shared prompt of" in self._proxy.log, "the shared prompt", 600)
