"""A request in a simulated server's slot, and the state that it leaves there."""

import zlib
from dataclasses import dataclass, replace

from tests.simulation import template
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.text import common_length

LAST_BATCH = 4
"""A model with checkpoints makes one this far from a prompt's end, and one a micro-batch before that."""


@dataclass(frozen=True)
class State:
    text: str = ""

    owners: tuple[str | None, ...] = ()
    """For each token, the scope that had it evaluated."""

    checkpoints: tuple[str, ...] = ()

    call: object = None
    """The last that added to it."""

    is_dropped: bool = False

    @property
    def tokens(self):
        return len(self.owners)

    def shared_with(self, prompt):
        """In tokens. A text may end in a short token, as a real one ends with a whole word."""
        return self.tokens if prompt.startswith(self.text) else common_length(self.text, prompt) // 4

    def reused_by(self, task):
        text = task.prompt[: 4 * task.cached]
        kept = tuple(point for point in self.checkpoints if len(point) <= len(text))
        return State(text, self.owners[: task.cached], kept, task.call)

    def extended(self, text, scope):
        return replace(self, text=self.text + text, owners=self.owners + (scope,) * template.count(text))


class Completion:
    """The fields `tokens` and `thoughts` of a request say how long its answer and its reasoning are."""

    def __init__(self, call, kind, alias):
        body = call.body
        self.call = call
        self.scope = call.scope
        self._kind = kind
        self._alias = alias
        self._is_chat = "messages" in body
        prompt = template.render(body) if self._is_chat else body["prompt"]
        self.prompt = prompt if isinstance(prompt, str) else "".join(one.to_bytes(4).decode() for one in prompt)
        self.total = template.count(self.prompt)
        self.cached = 0
        self.pin = body.get("id_slot")
        self.lora = body.get("lora")
        self.is_cold = not body.get("cache_prompt", True)
        tokens = body["n_predict"] if body.get("ignore_eos") else body.get("tokens", 1)
        self._reply = template.reply(self.prompt, tokens, body.get("thoughts"))
        self._limit = max(body.get("n_predict", len(self._reply)), 1)
        self._decoded = 0
        self.has_ended = False

    @property
    def is_prefill(self):
        return self.call.body.get("n_predict") == 0

    def start(self, slot, now):
        self._slot, self._started, self._evaluated = slot, now, now
        for token in template.begun(self.prompt) if self.call.body.get("echo") else ():
            if not token.startswith("<"):
                self._send(token)
        self._report(self.cached)

    @property
    def written(self):
        return "".join(self._reply[: self._decoded]).removesuffix(template.END)

    def view(self, last_reply, *, is_busy):
        """Until a running reply has text, and after it is abandoned, the slot shows the last one that ended."""
        progress = {"has_next_token": not self.has_ended, "n_decoded": self._decoded * is_busy}
        raw = self.written if is_busy and self.written else last_reply
        shown = {"generated": raw} if self._kind.has(Feature.RAW_REPLIES) else {}
        return {"next_token": [progress], "prompt": self.prompt, **shown}

    def is_cancelled(self):
        """A closed connection is noticed only when something is written to it."""
        return self.call.has_failed_write

    def next_text(self, held, budget):
        if self._decoded:
            return self._reply[self._decoded - 1]
        stops = [self.total - LAST_BATCH - self._kind.micro_batch, self.total - LAST_BATCH]
        stops = [stop for stop in stops if stop > held and self._kind.live is not Resume.ANYWHERE]
        return self.prompt[4 * held : 4 * min(held + max(budget, 0), self.total, *stops)]

    def advance(self, state, context, now):
        """After a batch. Returns whether it has ended."""
        if not self._decoded:
            self._evaluated = now
            self._report(state.tokens)
        if state.tokens < self.total:
            return False
        token, self._decoded = self._reply[self._decoded], self._decoded + 1
        if not token.startswith("<"):
            timings = {"timings": {"predicted_n": self._decoded}} if self.call.body.get("timings_per_token") else {}
            self._send(token, **self._scores(state), **timings)
        self.has_ended = token == template.END or self._decoded >= self._limit or state.tokens + 1 >= context
        if self.has_ended:
            self._end(now, is_whole=token == template.END)
        return self.has_ended

    def _scores(self, state):
        """They depend on all that the slot holds, so that the self-test would see a wrong state."""
        if not self.call.body.get("n_probs"):
            return {}
        logprob = -(zlib.crc32(state.text.encode()) % 1000) / 100
        return {"completion_probabilities": [{"top_logprobs": [{"logprob": logprob}]}]}

    def _report(self, processed):
        if self.call.body.get("return_progress"):
            progress = {"total": self.total, "cache": self.cached, "processed": processed}
            self._send("", prompt_progress=progress | {"time_ms": 1000 * (self._evaluated - self._started)})

    def _send(self, text, finish_reason=None, **fields):
        if not self.call.body.get("stream"):
            return
        if self._is_chat:
            delta = {"reasoning_content" if text == " hmm" else "content": text}
            choice = {"delta": delta, "finish_reason": finish_reason}
            self.call.send({"id": f"chatcmpl-{self._started}", "choices": [choice]} | fields)
        else:
            self.call.send({"content": text, "stop": bool(finish_reason), "tokens_predicted": self._decoded} | fields)

    def _end(self, now, *, is_whole):
        timings = {"cache_n": self.cached, "prompt_n": self.total - self.cached, "predicted_n": self._decoded}
        timings |= {"prompt_ms": 1000 * (self._evaluated - self._started)}
        timings |= {"predicted_ms": 1000 * (now - self._evaluated)}
        fields = {"timings": timings, "model": self._alias}
        if not self._is_chat:
            stop_type = "eos" if is_whole else "limit"
            fields |= {"stop_type": stop_type, "id_slot": self._slot, "tokens_evaluated": self.total}
        elif self.call.body.get("stream_options", {}).get("include_usage"):
            fields["usage"] = {"prompt_tokens": self.total, "completion_tokens": self._decoded}
        self._send("", "stop" if is_whole else "length", **fields)
        if self.call.body.get("stream"):
            self.call.end()
        else:
            self.call.answer({})


class Embedding(Completion):
    """One input. Each takes any free slot, and reuses what is there, as on build 9222."""

    pin = None
    lora = None
    is_cold = False
    written = ""

    def __init__(self, call, text):
        self.call = call
        self.scope = call.scope
        self.prompt = text
        self.total = template.count(text)

    def view(self, last_reply, *, is_busy):
        return {"prompt": self.prompt}

    def next_text(self, held, budget):
        return self.prompt[4 * held :] if self.total <= budget else ""

    def advance(self, state, context, now):
        inputs = self.call.body["input"]
        self.call.results.append(self.prompt)
        if len(self.call.results) == len(inputs):
            self.call.answer({"data": [{"index": at, "embedding": [len(text)]} for at, text in enumerate(inputs)]})
        return True
