"""Showing a reply to its watchers, and keeping what they take out of it out of its other fields.

A token's *details* are its `logprobs`, and every field of the server's that is not known to be free of its text.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from warmslot.pipeline.accumulator import DeltaAccumulator
from warmslot.plugin import JSON, Delta, Message, Reply, Stop
from warmslot.plugin.equivalence import meaning
from warmslot.plugin.texts import Rewrite, rewritten_by
from warmslot.plugin_manager.blame import GuardedWatcher, run_watchers

log = logging.getLogger(__name__)

_FREE_OF_TEXT = frozenset(
    {
        "generation_settings",
        "has_new_line",
        "id_slot",
        "model",
        "prompt",
        "stop_type",
        "stopping_word",
        "system_fingerprint",
        "timings",
        "tokens_cached",
        "tokens_evaluated",
        "tokens_predicted",
        "truncated",
        "warmslot",
    }
)


class Watchers:
    """Details wait until their text has passed the watchers unchanged. After a change, none are sent.

    A watcher may hold text back, and change it later, so what was written is compared with what was sent as a whole.
    """

    def __init__(self, watchers: Sequence[GuardedWatcher], rewrites: Sequence[Rewrite] = ()) -> None:
        """`rewrites` are what the request's texts went through."""
        self.stop: Stop | None = None
        """The first that a watcher returned."""
        self.is_rewritten = False
        self.is_undone = False
        """Whether `rewrites` turn what the client got back into what the model wrote, as with a mask."""
        self.withheld: set[str] = set()
        """The names of the fields that the client did not get."""
        self._unsent = ["", "", ""]
        self._decoders = [one for one in watchers if one.keeps_raw]
        self._others = [one for one in watchers if not one.keeps_raw]
        self._logprobs: list[JSON] = []
        self._extra: JSON = {}
        self._rewrites = rewrites
        self._written = DeltaAccumulator(chat=True) if rewrites else None
        self._sent: JSON = {}

    def show(self, delta: Delta, *, is_partial: bool) -> None:
        """Make the delta fit to send. `is_partial` means that the model has written text that it does not have yet."""
        server_fields = tuple(delta.extra)
        self._run(self._decoders, delta)
        written = _texts(delta)
        if self._written:
            self._written.add(Delta(delta.content, delta.reasoning, delta.tool_calls))
        self._run(self._others, delta)
        if not self.is_rewritten:
            self._compare(written, delta)
        if delta.logprobs or not _FREE_OF_TEXT.issuperset(server_fields):
            self._hold(delta, server_fields)
        if self.is_rewritten:
            self._extra = self._withhold(self._logprobs, self._extra)
            self._logprobs = []
        elif is_partial or any(self._unsent):
            return
        delta.logprobs = self._logprobs
        delta.extra = self._extra | delta.extra
        self._logprobs = []
        self._extra = {}

    def show_silence(self, delta: Delta) -> None:
        """What the watchers make of this empty delta is not sent."""
        self._run([*self._decoders, *self._others], delta)

    def undo(self, reply: Reply) -> None:
        """Make a rewritten reply what the model will see of it on the next turn, as that is what must be remembered.

        What a mask has hidden is so hidden again, and what a censor has taken out stays out.
        """
        if not (self._written and self.is_rewritten):
            return
        self._sent = {"content": reply.content, "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
        written = self._written.close().message
        try:
            returning = rewritten_by(self._rewrites, reply.message)
        except Exception:
            log.exception("A function that a plugin gave to `rewrite_text` failed on the reply")
            returning = Reply().message
        self.is_undone = _means_the_same(returning, written)
        kept = written if self.is_undone else returning
        reply.content = kept["content"]
        reply.reasoning = kept.get("reasoning_content", "")
        reply.tool_calls = kept.get("tool_calls", [])

    def as_sent(self, reply: Reply) -> Reply:
        """The client's reply, after `undo`."""
        return replace(reply, **self._sent) if self._sent else reply

    def close(self, reply: Reply) -> None:
        """A whole reply that was rewritten has no details, since those of one token hint at the next."""
        if self.is_rewritten:
            reply.extra = self._withhold(reply.logprobs, reply.extra)
            reply.logprobs = []

    def _run(self, watchers: Sequence[GuardedWatcher], delta: Delta) -> None:
        stop = run_watchers(watchers, delta)
        self.stop = self.stop or stop

    def _compare(self, written: Sequence[str], delta: Delta) -> None:
        for place, sent in enumerate(_texts(delta)):
            unsent = self._unsent[place] + written[place]
            self.is_rewritten |= not unsent.startswith(sent)
            self._unsent[place] = unsent.removeprefix(sent)
        if delta.finish_reason and any(self._unsent):
            self.is_rewritten = True

    def _hold(self, delta: Delta, server_fields: Collection[str]) -> None:
        self._logprobs += delta.logprobs
        delta.logprobs = ()
        for name in delta.extra.keys() & server_fields:
            value = delta.extra.pop(name)
            if isinstance(value, list):
                self._extra.setdefault(name, []).extend(value)
            else:
                self._extra[name] = value

    def _withhold(self, logprobs: Sequence[JSON], extra: JSON) -> JSON:
        """Note which details the client does not get. Returns the rest of `extra`."""
        if logprobs:
            self.withheld.add("logprobs")
        self.withheld |= extra.keys() - _FREE_OF_TEXT
        return {name: value for name, value in extra.items() if name in _FREE_OF_TEXT}


def _means_the_same(one: Message, other: Message) -> bool:
    return one.get("reasoning_content") == other.get("reasoning_content") and meaning(one, {}) == meaning(other, {})


def _texts(delta: Delta) -> tuple[str, str, str]:
    return delta.content, delta.reasoning, delta.call_text
