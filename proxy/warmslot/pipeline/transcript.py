"""A reply that may come in parts, with a pause between them. Each part is a request of its own to the server."""

import time
from collections import Counter, defaultdict
from dataclasses import replace

from warmslot.llamacpp.views import Progress, SlotView, timing
from warmslot.plugin import JSON
from warmslot.prompts.resuming import CONTENT, REASONING, AssistantPrefill


class Transcript:
    """It outlives a lease. It notes the server's events, and makes those of a later part read as the same stream."""

    def __init__(self) -> None:
        self.raw = ""
        self.tokens = 0
        """What the earlier parts have written, and its length."""
        self.ids: list[int] = []
        """The tokens of a raw completion. The server sends none for a token that ends inside a character."""
        self.assistant_prefill: AssistantPrefill | None = None
        """Of a chat: what has the server go on from `raw`."""
        self.is_exact = True
        """False once the server has been given a text that the model did not write just so."""
        self.needs_promise = False
        """Whether the reply has turned out to be one that can't be paused."""
        self.has_calls = False
        self.overflows = 0
        self.part_tokens = 0
        """Those of the present part that have been passed on."""
        self.is_decoding = False
        """Whether the present part's prefill is done."""
        self._prefill: Progress | None = None
        self._part_prompt_tokens = 0
        self._milliseconds = 0.0
        self._decoding_since = 0.0
        self._received: defaultdict[object, list[str]] = defaultdict(list)
        self._named_calls: set[int] = set()
        self._unechoed: Counter[object] = Counter()
        self._upstream_id: str | None = None

    @property
    def prompt_tokens(self) -> int | None:
        """The server's count of the client's prompt."""
        return self._prefill.total if self._prefill else None

    def received(self, field: str) -> str:
        """All of a field that has been passed on."""
        return "".join(self._received[field])

    def add(self, event: JSON) -> JSON:
        progress = Progress.of(event.get("prompt_progress"))
        if progress:
            self._note_prefill(progress)
        elif count := count_in(event):
            self.part_tokens = count
        if event.get("choices"):
            self._add_chat(event)
        elif CONTENT in event and not progress:
            self._received[CONTENT].append(event[CONTENT])
            self.ids += event.get("tokens") or ()
        if not self.tokens:
            return event
        if progress:
            # The client has seen the prefill end. An echo may hold text that the last part did not get to send.
            del event["prompt_progress"]
            event["timings"] = {}
            if CONTENT in event:
                return {}
        for fields in (event, event.get("__verbose", {})):
            self._count_all_parts(fields)
        return event

    def end_part(self, written: str, tokens: int) -> None:
        self.raw += written
        self.tokens += tokens
        if self.assistant_prefill:
            self.assistant_prefill = self.assistant_prefill.extended(written)
        if self.is_decoding:
            self._milliseconds += 1000 * (time.monotonic() - self._decoding_since)
        self.part_tokens = 0
        self.is_decoding = False

    def whole(self, view: SlotView) -> SlotView:
        """The slot as if it had written all the parts."""
        if not self.tokens:
            return view
        decoded = view.decoded if view.is_busy else view.reply_tokens(self._part_prompt_tokens)
        return replace(
            view,
            prompt=None,
            decoded=self.tokens + decoded * self.is_decoding,
            raw_reply=None if view.raw_reply is None else self.raw + view.raw_reply,
            written=self.raw + view.written if view.written and self.part_tokens else None,
        )

    def _note_prefill(self, progress: Progress) -> None:
        self._part_prompt_tokens = progress.total
        self.is_decoding = progress.is_done
        self._decoding_since = time.monotonic()
        if not self.tokens:
            self._prefill = progress

    def _add_chat(self, event: JSON) -> None:
        if event.get("id") != self._upstream_id:
            # Each request sends the parsed reply from its start.
            self._upstream_id = event.get("id")
            self._unechoed = Counter({key: sum(map(len, pieces)) for key, pieces in self._received.items()})
        change = event["choices"][0]["delta"]
        if self.tokens and "role" in change:
            event["choices"][0].pop("logprobs", None)  # Only a request's first token has them without any text.
        for field in (REASONING, CONTENT):
            if change.get(field):
                change[field] = self._new(field, change[field])
        if change.get("tool_calls"):
            self.has_calls = True
            change["tool_calls"] = list(filter(None, map(self._new_of_call, change["tool_calls"])))

    def _new_of_call(self, piece: JSON) -> JSON | None:
        """A call keeps the id and the name that it was first sent with."""
        index = piece["index"]
        function = piece.get("function", {})
        if function.get("arguments"):
            function["arguments"] = self._new(index, function["arguments"])
        if not self.tokens or index not in self._named_calls:
            self._named_calls.add(index)
            return piece
        arguments = function.get("arguments")
        return {"index": index, "function": {"arguments": arguments}} if arguments else None

    def _new(self, key: object, text: str) -> str:
        echoed = min(self._unechoed[key], len(text))
        self._unechoed[key] -= echoed
        self._received[key].append(text[echoed:])
        return text[echoed:]

    def _count_all_parts(self, fields: JSON) -> None:
        assert self._prefill
        prompt_tokens = self._prefill.total
        if "timings" in fields:
            timings = fields["timings"]
            tokens = self.tokens + timings.get("predicted_n", 0)
            milliseconds = self._milliseconds + timings.get("predicted_ms", 0.0)
            timings |= self._prefill.timings() | timing("predicted", tokens, milliseconds)
        if usage := fields.get("usage"):
            usage["prompt_tokens"] = prompt_tokens
            usage["completion_tokens"] += self.tokens
        if "tokens_predicted" in fields:
            fields["tokens_predicted"] += self.tokens
        if "tokens_evaluated" in fields:
            fields["tokens_evaluated"] = prompt_tokens
        if "prompt" in fields:
            fields["prompt"] = fields["prompt"].removesuffix(self.raw)
        settings = fields.get("generation_settings", {})
        for name in ("n_predict", "max_tokens"):
            if settings.get(name, 0) > 0:
                settings[name] += self.tokens


def count_in(event: JSON) -> int:
    """The tokens that its request has generated. 0 if a later event of the same token will tell."""
    return int(event.get("tokens_predicted") or event.get("timings", {}).get("predicted_n", 0))
