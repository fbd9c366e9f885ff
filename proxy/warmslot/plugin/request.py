"""A request, its caller, and the prompt that it becomes."""

import functools
import math
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from warmslot.errors import RequestError
from warmslot.plugin.messages import JSON, Message

MAX_PLACES = 16
MAX_NOT_ENFORCED = 256
MAX_USER_CHARS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Who is asking."""

    id: str = ""
    """What its limits are counted under. It is never shown."""

    name: str = ""
    """What records and logs show, and what usage is counted under."""

    scope: str = ""
    """Callers with the same scope share a cache. From `authenticate`, an empty one means a cache of its own."""

    admin: bool = False

    monitor: bool = False
    """Whether it may read the status and metrics, and do nothing else."""

    max_concurrent: int | None = None
    requests_per_minute: int | None = None

    tokens_per_day: int | None = None
    """Evaluated and generated, by all callers of this name together."""

    weight: float = 1.0
    """Its share of a busy model's work, beside those of the others that wait."""

    background: bool = False
    """Whether its requests use only what others leave, and are paused for them."""

    has_people: bool = False
    """Whether it is a key with a `user_header`. Its limits then hold for all of its people together."""

    person: "Caller | None" = None
    """Whom that header names in this call: a name, `KEY_NAME/PERSON`, with a scope and limits of its own."""

    @property
    def asker(self) -> "Caller":
        """The person, or else the caller itself. Records and usage bear its name."""
        return self.person or self

    def __post_init__(self) -> None:
        if not 0 < self.weight < math.inf:
            raise ValueError(f"A caller's weight must be above 0, not {self.weight}")


@dataclass(frozen=True, slots=True)
class Schema:
    """A JSON Schema as the client sent it. The body has a simpler one, which the server can compile."""

    encoded: bytes

    param: str
    """Where it stood in the request."""

    is_strict: bool = False
    """Whether a reply that breaks it is an error. Otherwise the breach is reported."""


async def _unserved(plugin: object, outer: "Request", wanted: "Request") -> None:
    raise RequestError("A plugin can embed or chat only for a client's request.", status=500, code="plugin_error")


@dataclass(slots=True, eq=False, kw_only=True)
class Request:
    """One reply that a client wants. With `n` above 1, each choice is a request of its own."""

    body: JSON
    """OpenAI chat fields, or for a completion llama-server's native ones. Unknown fields travel along."""

    kind: Literal["chat", "completion", "pooling"] = "chat"
    """Pooling is embedding or reranking. Only `read_files`, `request_started` and `prioritize` get such a request."""

    model: str = ""

    requested_model: str = ""
    """The name that the client used, which may be an alias."""

    vision: bool = False
    """Whether the model that the client named can see."""

    max_tokens: int | None = None
    """The reply's limit, whichever field the client used. One that a plugin writes in `body` is moved here."""

    limit_reason: str | None = None
    """Why `max_tokens` is lower than the client asked. See `limit`."""

    choices: int = 1
    """How many replies the client's call asks for. Each has a request of its own."""

    allowed_tools: list[str] | None = None
    """The only tools that may be called, from an object `tool_choice`. The prompt still shows them all."""

    response_schemas: list[Schema] = field(default_factory=list)
    """What the answer is checked against. A plugin that replaces or lifts the body's schema empties this."""

    tool_schemas: dict[str, Schema] = field(default_factory=dict)
    """What the arguments of a call are checked against, by the function's name."""

    raw_stops: tuple[str, ...] = ()
    """Stop strings for all that the model writes in a chat. Those in `body` apply to its answer alone."""

    slot_hint: int | None = None
    """The client's `id_slot`. Warmslot chooses the slot, and prefers the one that this number last got."""

    scope: str = ""
    """Whose request this is. Nothing that was learnt in one scope may show in another."""

    caller: Caller = field(default_factory=Caller)
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    headers: Mapping[str, str] = field(default_factory=dict)

    stored_conversation: str = ""
    """In the Responses API, the `id` of its conversation's first request, if any of the conversation is stored.

    Deleting one of its responses erases what plugins wrote or found in `storage` for it, apart from plain numbers.
    """

    notes: JSON = field(default_factory=dict)
    """What the client should be told. It appears in the response's `warmslot` field."""

    pinned: list[str] = field(default_factory=list)
    """Texts that a plugin has put at the start or end of old messages. A trim that drops the message keeps them."""

    shared_ends: tuple[str, ...] = ()
    """Texts of the messages after which other conversations are likely to part. Each may get a resume point."""

    state: dict[object, Any] = field(default_factory=dict)
    """Where a plugin keeps things from one hook to the next, under its own instance as the key."""

    hold: Callable[[int], None] = lambda size: None
    """Counts bytes that a part has grown to, such as a file's text, against the body's limit. It may refuse them."""

    is_confidential: bool = False
    """Set this to keep the client's own text off the disk: the Responses API then stores it in memory only."""

    rewrites: tuple[Callable[[str], str], ...] = ()
    """The functions that `rewrite_text` has applied. What Warmslot adds to the request later must pass them too."""

    made_by: tuple[type, ...] = ()
    """For a request that a hook made: its plugin's class, after any that led to it. None of them sees the request."""

    inner_call: Callable[[object, "Request", "Request"], Awaitable[Any]] = _unserved
    """What `Plugin.chat` and `Plugin.embed` go through."""

    @property
    def messages(self) -> list[Message]:
        """The chat messages, to be changed in place. A completion has none."""
        return self.body["messages"] if self.kind == "chat" else []

    @property
    def user(self) -> str:
        """Tells apart those who share a caller: by person, scope header, or else the body's `user`. It may be empty."""
        if self.caller.person:
            return self.caller.person.scope
        return self.scope if self.scope != self.caller.scope else str(self.body.get("user") or "")[:MAX_USER_CHARS]

    def limit(self, tokens: int, reason: str) -> None:
        """Lower `max_tokens`. A reply that runs into this limit has `reason` in `warmslot.stopped`."""
        if self.max_tokens is None or tokens < self.max_tokens:
            self.max_tokens = tokens
            self.limit_reason = reason

    def report_repair(self, repair: str, place: str) -> None:
        """Tell the client, in `warmslot.repaired`, what was changed and where. Only the first places are listed."""
        places = self.notes.setdefault("repaired", {}).setdefault(repair, [])
        if len(places) < MAX_PLACES and place[:100] not in places:
            places.append(place[:100])

    def report_not_enforced(self, place: str) -> None:
        """Tell the client, in `warmslot.not_enforced`, that the reply is not held to what stands there."""
        places = self.notes.setdefault("not_enforced", [])
        if len(places) < MAX_NOT_ENFORCED and place not in places:
            places.append(place)


@dataclass(frozen=True)
class Prompt:
    """The text that the model reads."""

    history: str
    """Everything before the reply. For a completion, the whole prompt."""

    opening: str = ""
    """What the template writes to start the reply, and any assistant prefill. It can't be rewritten."""

    @functools.cached_property
    def text(self) -> str:
        return self.history + self.opening
