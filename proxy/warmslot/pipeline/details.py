"""Keeping what a watcher took out of a reply out of its other fields.

A token's *details* are its `logprobs`, and every field of the server's that is not known to be free of its text.
"""

from collections.abc import Collection

from warmslot.plugin import JSON, Delta, Reply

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


class DetailGate:
    """Details wait until their text has passed the watchers unchanged. After a change, none are sent.

    A watcher may hold text back, and change it later, so what was written is compared with what was sent as a whole.
    """

    def __init__(self) -> None:
        self.is_rewritten = False
        self.withheld: set[str] = set()
        """The names of the fields that the client did not get."""
        self._unsent = ["", "", ""]
        self._server_fields: Collection[str] = ()
        self._logprobs: list[JSON] = []
        self._extra: JSON = {}

    def enter(self, delta: Delta) -> None:
        """Before the watchers see it."""
        self._server_fields = tuple(delta.extra)
        if not self.is_rewritten:
            self._unsent = [unsent + text for unsent, text in zip(self._unsent, _texts(delta), strict=True)]

    def leave(self, delta: Delta, *, is_partial: bool) -> None:
        """After the watchers. `is_partial` means that the model has written text which they have not yet been given."""
        self._compare(delta)
        if delta.logprobs or not _FREE_OF_TEXT.issuperset(self._server_fields):
            self._hold(delta)
        if self.is_rewritten:
            self._drop_held()
        elif is_partial or any(self._unsent):
            return
        delta.logprobs = self._logprobs
        delta.extra = self._extra | delta.extra
        self._logprobs = []
        self._extra = {}

    def close(self, reply: Reply) -> None:
        """A whole reply that was rewritten has no details, since those of one token hint at the next."""
        if not self.is_rewritten:
            return
        self._logprobs = reply.logprobs
        self._extra = reply.extra
        self._drop_held()
        reply.logprobs = self._logprobs
        reply.extra = self._extra

    def _compare(self, delta: Delta) -> None:
        for place, text in enumerate(_texts(delta)):
            self.is_rewritten |= not self._unsent[place].startswith(text)
            self._unsent[place] = self._unsent[place].removeprefix(text)
        if delta.finish_reason and any(self._unsent):
            self.is_rewritten = True

    def _hold(self, delta: Delta) -> None:
        self._logprobs += delta.logprobs
        delta.logprobs = ()
        for name in delta.extra.keys() & self._server_fields:
            value = delta.extra.pop(name)
            if isinstance(value, list):
                self._extra.setdefault(name, []).extend(value)
            else:
                self._extra[name] = value

    def _drop_held(self) -> None:
        if self._logprobs:
            self.withheld.add("logprobs")
        self.withheld |= self._extra.keys() - _FREE_OF_TEXT
        self._logprobs = []
        self._extra = {name: value for name, value in self._extra.items() if name in _FREE_OF_TEXT}


def _texts(delta: Delta) -> tuple[str, str, str]:
    return delta.content, delta.reasoning, delta.call_text
