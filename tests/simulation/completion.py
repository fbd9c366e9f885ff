"""A request in a simulated server's slot, and the state that it leaves there."""

from dataclasses import dataclass, replace

from tests.simulation import template
from warmslot.llamacpp.capabilities import Feature, Resume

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

    def cut(self, tokens, call):
        kept = tuple(point for point in self.checkpoints if len(point) <= 4 * tokens)
        return State(self.text[: 4 * tokens], self.owners[:tokens], kept, call)

    def extended(self, text, scope):
        return replace(self, text=self.text + text, owners=self.owners + (scope,) * template.count(text))


class Completion:
    """The fields `tokens` and `thoughts` of a request say how long its answer and its reasoning are."""

    def __init__(self, call, kind):
        body = call.body
        self.call, self.scope, self._kind = call, call.scope, kind
        self._is_chat = "messages" in body
        prompt = template.render(body) if self._is_chat else body["prompt"]
        self.prompt = prompt if isinstance(prompt, str) else "".join(one.to_bytes(4).decode() for one in prompt)
        self.total, self.cached = template.count(self.prompt), 0
        self.pin, self.lora, self.is_cold = body.get("id_slot"), body.get("lora"), not body["cache_prompt"]
        self._reply = template.reply(self.prompt, body.get("tokens", 1), body.get("thoughts"))
        self._limit = max(body.get("n_predict", len(self._reply)), 1)
        self._decoded, self._has_ended = 0, False

    @property
    def is_prefill(self):
        return self.call.body.get("n_predict") == 0

    def start(self, slot, now):
        self._slot, self._started, self._evaluated = slot, now, now
        self._report(self.cached)

    def view(self, *, is_busy):
        progress = {"has_next_token": not self._has_ended, "n_decoded": self._decoded * is_busy}
        raw = "".join(self._reply[: self._decoded]).removesuffix(template.END)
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
            self._send(token)
        self._has_ended = token == template.END or self._decoded >= self._limit or state.tokens + 1 >= context
        if self._has_ended:
            self._end(now, is_whole=token == template.END)
        return self._has_ended

    def _report(self, processed):
        if self.call.body.get("return_progress"):
            progress = {"total": self.total, "cache": self.cached, "processed": processed}
            self._send("", prompt_progress=progress | {"time_ms": 1000 * (self._evaluated - self._started)})

    def _send(self, text, finish_reason=None, **fields):
        if not self.call.body.get("stream"):
            return
        if self._is_chat:
            delta = {"reasoning_content" if text == " hmm" else "content": text}
            self.call.send({"id": "chatcmpl-1", "choices": [{"delta": delta, "finish_reason": finish_reason}]} | fields)
        else:
            self.call.send({"content": text, "stop": bool(finish_reason), "tokens_predicted": self._decoded} | fields)

    def _end(self, now, *, is_whole):
        timings = {"cache_n": self.cached, "prompt_n": self.total - self.cached, "predicted_n": self._decoded}
        timings |= {"prompt_ms": 1000 * (self._evaluated - self._started)}
        timings |= {"predicted_ms": 1000 * (now - self._evaluated)}
        native = {} if self._is_chat else {"stop_type": "eos" if is_whole else "limit", "id_slot": self._slot}
        self._send("", "stop" if is_whole else "length", timings=timings, **native)
        self.call.end() if self.call.body.get("stream") else self.call.answer({})


class Embedding(Completion):
    """One input. Each takes any free slot, and reuses what is there, as on build 9222."""

    def __init__(self, call, text):
        self.call, self.scope, self.prompt, self.total = call, call.scope, text, template.count(text)
        self.pin, self.lora, self.is_cold = None, None, False

    def view(self, *, is_busy):
        return {"prompt": self.prompt}

    def next_text(self, held, budget):
        return self.prompt[4 * held :] if self.total <= budget else ""

    def advance(self, state, context, now):
        inputs = self.call.body["input"]
        self.call.results.append(self.prompt)
        if len(self.call.results) == len(inputs):
            self.call.answer({"data": [{"index": at, "embedding": [len(text)]} for at, text in enumerate(inputs)]})
        return True
