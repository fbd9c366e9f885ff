"""llama-cpp-python's server, with its RAM cache on."""

import json
from collections.abc import Iterator

from benchmarks.contenders.base import Contender, UnableError
from benchmarks.packages import installed
from benchmarks.support import serving
from warmslot.plugin import JSON

# Its replies don't say what was evaluated, so that is counted here, and put in each reply's id.
LAUNCHER = """
import llama_cpp
from llama_cpp.server.__main__ import main

evaluate, complete, batches = llama_cpp.Llama.eval, llama_cpp.Llama.create_chat_completion, []

def counting(self, tokens):
    batches.append(len(tokens))
    return evaluate(self, tokens)

def telling(self, **fields):
    batches.clear()
    return complete(self, **fields) | {"id": f"evaluated-{batches[0]}"}

llama_cpp.Llama.eval, llama_cpp.Llama.create_chat_completion = counting, telling
main()
"""


class PythonServer(Contender):
    def launch(self) -> Iterator[serving.Endpoint]:
        rig = self.rig
        if rig.template or rig.model.projector:
            raise UnableError("it parses no reasoning or calls from a template")
        model = {"model": str(rig.model.weights()), "n_ctx": rig.context, "cache": True, "verbose": False}
        model |= {"n_threads": rig.threads, "n_threads_batch": rig.threads, "logits_all": False}
        for _ in range(rig.replicas):
            config = self.folder / f"{(port := serving.free_port())}.json"
            models = [model | {"model_alias": name} for name in rig.names]
            config.write_text(
                json.dumps({"host": "127.0.0.1", "port": port, "interrupt_requests": False, "models": models})
            )
            command = [installed("llama-cpp-python") / "python", "-c", LAUNCHER, "--config_file", config]
            yield serving.Endpoint(command, port, config.with_suffix(".log"), health="/v1/models")

    def chat(self, body: JSON, session: str) -> JSON | None:
        answer = super().chat(body, session)
        return answer and answer | {"timings": {"prompt_n": int(answer["id"].removeprefix("evaluated-"))}}

    def work(self, waited: int) -> list[int]:
        return [waited]
