"""llama-server's own `/completion` and `/infill`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warmslot.api.dialects.base import MAX_CHOICES, Dialect, event, fan_out
from warmslot.plugin import JSON, Delta, Reply, Request
from warmslot.validation.chat import MAX_PARTS, check_prompt, check_size
from warmslot.validation.fields import expect, invalid, objects, optional


def split_prompts(body: JSON) -> list[JSON]:
    """Take the prompts out of a body. An array with a token id in it is one prompt; any other is several."""
    prompt = body.pop("prompt", None)
    if not isinstance(prompt, list) or any(isinstance(part, int) for part in prompt):
        check_prompt(prompt, "prompt")
        return [{"prompt": prompt}]
    if not 1 <= len(prompt) <= MAX_CHOICES:
        raise invalid("prompt", f"must hold from 1 to {MAX_CHOICES} prompts")
    for index, one in enumerate(prompt):
        check_prompt(one, f"prompt[{index}]")
    return [{"prompt": one} for one in prompt]


class Native(Dialect):
    def parse(self, body: JSON, origin: Request) -> list[Request]:
        # Applied here, because the proxy needs fields that the client may not.
        self._fields = [expect(path, str, "response_fields[]") for path in optional(body, "response_fields", list, [])]
        body.pop("response_fields", None)
        prompts = split_prompts(body)
        return fan_out(body, replace(origin, kind="completion"), prompts)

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
        return event({"index": index, "content": delta.content, "stop": False, **delta.extra, **scores})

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
    def parse(self, body: JSON, origin: Request) -> list[Request]:
        for field in ("input_prefix", "input_suffix", "prompt"):
            body[field] = optional(body, field, str, "")
        texts = [body["input_prefix"], body["input_suffix"], body["prompt"]]
        body["input_extra"] = optional(body, "input_extra", list, [])
        for name, chunk in objects(body["input_extra"], "input_extra", MAX_PARTS):
            texts.append(expect(chunk.get("text"), str, f"{name}.text"))
            texts.append(expect(chunk.get("filename", ""), str, f"{name}.filename"))
        check_size(texts, "input_prefix + input_suffix + input_extra")
        return super().parse(body, origin)


def _look_up(value: Any, path: str) -> list[Any]:
    for key in path.split("/"):
        if not isinstance(value, dict) or key not in value:
            return []
        value = value[key]
    return [value]
