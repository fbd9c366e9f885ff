"""Turning the server's events into deltas, and deltas into a reply."""

from collections.abc import Sequence

from warmslot.llamacpp.views import Progress
from warmslot.pipeline.json_list import JsonList
from warmslot.plugin import JSON, Delta, Reply

_CHAT_ENVELOPE = ("id", "object", "created", "model")


def held_text(reply: Reply) -> str:
    """What a reply left in its slot. Without the raw reply its markup is missing, so only a plain one will match."""
    return reply.reasoning + reply.content if reply.raw is None else reply.raw


class DeltaAccumulator:
    """Collects one reply. Events are taken apart in place, and what is left of them is passed on."""

    def __init__(self, *, chat: bool, timings: bool = False) -> None:
        """`timings` is whether the client wants them with each token of a chat."""
        self._logprobs = JsonList()
        self.reply = Reply(logprobs=self._logprobs)
        self.finished = False
        self.pieces: list[str] = []
        """The content and reasoning as they came, before any watcher. This shows where the model split its tokens."""
        self.read = self._read_chat if chat else self._read_completion
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._shows_timings = timings
        self._counted: int | None = None
        self._echo: JSON | None = None
        self._calls: dict[int, JSON] = {}

    def hold_echo(self, event: JSON) -> int:
        """An echoed assistant prefill comes with a progress event, and goes out with the first token.

        Returns the length of its content.
        """
        change = event["choices"][0]["delta"] if event.get("choices") else {}
        if change.get("content") or change.get("reasoning_content"):
            self._echo = change
        return len(change.get("content") or "")

    def note_pieces(self, delta: Delta) -> None:
        self.pieces += filter(None, (delta.reasoning, delta.content))

    def add(self, delta: Delta) -> None:
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.content:
            self._content.append(delta.content)
        if delta.tool_calls:
            self._add_calls(delta.tool_calls)
        if delta.logprobs:
            self._logprobs.extend(delta.logprobs)
        if tokens := delta.extra.get("tokens"):
            self.reply.extra.setdefault("tokens", []).extend(tokens)

    def mark_of_cut_call(self) -> Delta | None:
        """Clients read no arguments as `{}`, so a call that was cut before its arguments gets an open brace."""
        index = max(self._calls, default=None)
        if index is None or self._calls[index]["arguments"]:
            return None
        return Delta(tool_calls=[{"index": index, "function": {"arguments": "{"}}])

    def close(self) -> Reply:
        reply = self.reply
        reply.content = "".join(self._content)
        reply.reasoning = "".join(self._reasoning)
        reply.tool_calls = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": "".join(call["name"]), "arguments": "".join(call["arguments"])},
            }
            for call in self._calls.values()
        ]
        return reply

    def _add_calls(self, pieces: Sequence[JSON]) -> None:
        for piece in pieces:
            call = self._calls.setdefault(piece["index"], {"id": "", "name": [], "arguments": []})
            call["id"] = piece.get("id") or call["id"]
            for field, text in piece.get("function", {}).items():
                if field in ("name", "arguments") and text:
                    call[field].append(text)

    def _read_chat(self, event: JSON) -> Delta | None:
        reply = self.reply
        for key in _CHAT_ENVELOPE:
            event.pop(key, None)
        choices = event.pop("choices", None)
        if not choices or choices[0].get("finish_reason"):
            if choices:
                reply.finish_reason = choices[0]["finish_reason"]
            self._conclude(event, event.pop("usage", None))
            if not choices:
                return None
            event = {}
        choice = choices[0]
        change = choice["delta"]
        if self._echo and "role" not in change:
            change |= {field: text + (change.get(field) or "") for field, text in self._echo.items()}
            self._echo = None
        content = change.get("content")
        reasoning = change.get("reasoning_content")
        calls = change.get("tool_calls")
        logprobs = choice.get("logprobs")
        if not (content or reasoning or calls or logprobs):
            return None
        if not self.finished:
            self._count(event.get("timings") if self._shows_timings else event.pop("timings", None))
            if fingerprint := event.get("system_fingerprint"):
                reply.extra["system_fingerprint"] = fingerprint
        scores = logprobs["content"] if logprobs else ()
        return Delta(content or "", reasoning or "", calls or (), scores, reply.generated_tokens, event)

    def _count(self, timings: JSON | None) -> None:
        """A token that shows nothing has no event. One that shows much has several, of which the last has timings."""
        if timings and "predicted_n" in timings:
            self.reply.generated_tokens = self._counted = timings["predicted_n"]
        else:
            self.reply.generated_tokens = 1 + (self._counted or self.reply.generated_tokens)

    def _read_completion(self, event: JSON) -> Delta | None:
        reply = self.reply
        event.pop("index", None)
        content = event.pop("content", "")
        scores = event.pop("completion_probabilities", ())
        reply.generated_tokens = event.get("tokens_predicted", reply.generated_tokens)
        if not event.pop("stop", False):
            # A completion has no parser, so a token that shows nothing has spelled nothing.
            return Delta(content, logprobs=scores, generated=reply.generated_tokens, extra=event, unparsed="")
        reply.finish_reason = "stop" if event.get("stop_type") in ("eos", "word") else "length"
        event.pop("tokens", None)
        self._conclude(event, None)
        return Delta(content, logprobs=scores, generated=reply.generated_tokens) if content else None

    def _conclude(self, event: JSON, usage: JSON | None) -> None:
        reply = self.reply
        self.finished = True
        reply.extra |= event
        if usage:
            reply.prompt_tokens = usage["prompt_tokens"]
            reply.generated_tokens = usage["completion_tokens"]
        if counts := Progress.of_timings(event.get("timings")):
            reply.prompt_tokens = counts.total
            reply.cached_tokens = counts.cached
            reply.generated_tokens = event["timings"].get("predicted_n", reply.generated_tokens)
