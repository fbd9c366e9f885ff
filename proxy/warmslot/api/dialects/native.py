"""llama-server's own `/completion` and `/infill`."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from warmslot.api.dialects.base import BuiltInDialect, event
from warmslot.plugin import JSON, Delta, Reply, Request, Typed
from warmslot.validation.generation import ResponseFields


class Selection(Typed):
    response_fields: ResponseFields = Field([])


class Native(BuiltInDialect):
    def translate(self, body: JSON, origin: Request) -> JSON:
        # Applied here, because the proxy needs fields that the client may not.
        self._fields = Selection.read(body).response_fields
        body.pop("response_fields", None)
        origin.kind = "completion"
        return body

    def whole(self, replies: Sequence[Reply]) -> JSON | list[JSON]:
        results = []
        for index, reply in enumerate(replies):
            tokens = reply.extra.get("tokens", []) if self.requests[index].body.get("return_tokens") else []
            scores = {"completion_probabilities": reply.logprobs} if reply.logprobs else {}
            results.append(self._final(index, reply, {"content": reply.content, "tokens": tokens, **scores}))
        return results[0] if len(results) == 1 else results

    def keep_alive(self) -> bytes:
        return event({"index": 0, "content": "", "tokens": [], "stop": False})

    def delta(self, index: int, delta: Delta) -> bytes:
        if not (delta.content or delta.extra):
            return b""
        scores = {"completion_probabilities": delta.logprobs} if delta.logprobs else {}
        return event({"index": index, "content": delta.content, "tokens": [], "stop": False, **delta.extra, **scores})

    def end_choice(self, index: int, reply: Reply) -> bytes:
        return event(self._final(index, reply, {"content": "", "tokens": []}))

    def _final(self, index: int, reply: Reply, fields: JSON) -> JSON:
        # What a reply that we cut lacks.
        counts = {"tokens_predicted": reply.generated_tokens, "tokens_evaluated": reply.prompt_tokens}
        result = {"index": index, "stop": True, "stop_type": "limit", **counts, **reply.extra, **fields}
        result |= {"model": self.requests[index].model, **self.notes(index)}
        if not self._fields:
            return result
        return {path: found[0] for path in self._fields if (found := _look_up(result, path))}


class Infill(Native):
    infill = True


def _look_up(value: Any, path: str) -> list[Any]:
    for key in path.split("/"):
        if not isinstance(value, dict) or key not in value:
            return []
        value = value[key]
    return [value]
