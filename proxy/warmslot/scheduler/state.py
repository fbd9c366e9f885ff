"""The scheduler's view of servers and slots. A `Job` is what is asked, and its `Grant` is how far it has got."""

import asyncio
import bisect
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from warmslot.cache.snapshot import Snapshot
from warmslot.plugin import SlotOption
from warmslot.prefix.prefix import START, Point, Prefix, Selector


class State(enum.IntEnum):
    """The states of a lease, in their order. It skips those that it has no work for."""

    GRANTED = enum.auto()

    EVICTING = enum.auto()
    """It is freeing room in the KV cache, which the scheduler already counts as free. Later leases wait for that."""

    RESTORING = enum.auto()
    PREFILL = enum.auto()
    DECODE = enum.auto()

    PAUSED = enum.auto()
    """In place of settling: it is giving up its room, and the reply will go on in another lease."""

    SETTLING = enum.auto()
    """The reply is over, but the server may work on it for a moment longer."""

    RELEASED = enum.auto()


class Action(enum.IntEnum):
    """What a prefill does at a cut."""

    YIELD = enum.auto()
    """Let other requests run."""

    SAVE = enum.auto()
    """Save a snapshot, as a resume point for prompts that part here."""

    SHARE = enum.auto()
    """At the prompt's end: save it for the jobs that wait for it, and only then generate."""


class Cut(NamedTuple):
    """A place where a prefill stops."""

    length: int
    """In bytes of the prompt."""

    action: Action

    tokens: int = 0
    """The same place in tokens, if they have been counted."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Job:
    """A claim on a slot."""

    content: Prefix
    arrived: float = 0.0
    max_tokens: int = 0
    score: Callable[[SlotOption], float] = lambda option: 0.0
    priority: Callable[[], float] = lambda: 0.0

    reserved_tokens: int = 0
    """The share of a unified KV cache that it starts with."""

    can_pause: bool = False

    is_background: bool = False
    """It uses only what other jobs leave."""

    can_leave: bool = False
    """Whether its request can let go of the model, if someone waits for another that needs the room."""

    is_resumed: bool = False
    """Its reply was paused, and `content` ends with what that has written."""

    promised_tokens: int = 0
    """For a reply that can't be paused: the most of a unified KV cache that it may come to need."""

    no_cache: bool = False
    """The client wants nothing reused."""

    shift_tokens: int = 0
    """With `--cache-reuse`: the shortest run of tokens that the server moves back, to close a gap in the prompt."""

    hint: int | None = None
    """The client's own `id_slot`. It means to replace what its last request with that number left."""

    home: "Replica | None" = None
    """The replica whose own RAM cache may have its conversation."""

    is_retry: bool = False
    """A second try runs by itself, so that it has the whole KV cache, and can crash nobody else."""

    is_pooling: bool = False
    """Embeddings and their kin. The server spreads their inputs over any slots, so they share it only in one scope."""

    is_chore: bool = False
    """Brief work on an idle slot, which no request has asked for: a save, an erase or an idle prefill."""

    is_early: bool = False
    """A save or a restore in a lull. It blocks the server, so others are placed only once its outcome is known."""

    cuts: tuple[Cut, ...] = ()
    """Where its prefill must stop."""

    can_branch: bool = False
    """Whether the scheduler may add cuts that save a resume point."""

    can_step: bool = False
    """Whether its prefill goes in steps if it is long."""

    preamble: tuple[int, ...] = ()
    """Where its tools end, and its system prompt. After those, conversations part."""

    rewritten_from: int = 0
    """Where the template is likely to start rewriting, some turns from now."""


@dataclass(slots=True, eq=False)
class Replica:
    number: int

    kv_capacity: int | None = None
    """Tokens in a unified KV cache. None when each slot has its own."""

    up: bool = False
    slots: list["Slot"] = field(default_factory=list)
    grants: list["Grant"] = field(default_factory=list)

    rests_until: float = 0.0
    """Until when background prompts leave the server to the other replies."""

    foreground_at: float = -math.inf
    """When a job that is no background one last started."""

    @property
    def running(self) -> list["Grant"]:
        return [grant for grant in self.grants if grant.is_running]

    @property
    def staying(self) -> list["Grant"]:
        return [grant for grant in self.running if not grant.must_pause.is_set()]

    @property
    def foreground(self) -> list["Grant"]:
        return [grant for grant in self.running if not grant.job.is_background]

    @property
    def is_prefilling(self) -> bool:
        return any(grant.is_prefilling for grant in self.grants)

    @property
    def is_pooling(self) -> bool:
        return any(grant.job.is_pooling for grant in self.grants)


@dataclass(slots=True, eq=False)
class Slot:
    replica: Replica
    id: int

    content: Prefix | None = None
    """While the slot is granted, what it is going to hold."""

    grant: "Grant | None" = None
    last_used: float = -math.inf
    hint: int | None = None

    scope: str | None = None
    """Whose tokens the slot may hold, whether or not `content` is known. None when it is surely empty."""


@dataclass(slots=True, kw_only=True)
class Plan:
    """How a job gets its slot."""

    slot: Slot

    displaced: Prefix | None
    """What the slot holds before the job."""

    start: Point = START
    """Where the prompt resumes, with the tokens as its holder counts them."""

    reused: int = 0
    cost: float = 0.0

    images: int = 0
    """How many the server will have to encode."""

    source: Snapshot | Slot | None = None
    """What to restore first. A slot has to be saved for that."""

    save: bool = False
    """Whether `displaced` is worth a snapshot."""

    skips_save: bool = False
    """It would be, but for what the save costs."""

    branches: list[int] = field(default_factory=list)
    """The lengths at which a resume point is worth making."""

    is_own_branch: bool = False
    """Whether the prompt parts from an earlier one of its own conversation."""

    clears_all: bool = False
    """Whether the server's other slots would slow the job by more than emptying them costs."""

    cleared: list["Grant"] = field(default_factory=list)
    """Idle slots to be saved and emptied, to make room in a unified KV cache, or for pooling."""


@dataclass(slots=True, eq=False)
class Grant:
    """The scheduler's record of a lease. The lease and its prefill keep it up to date."""

    job: Job
    plan: Plan
    state: State = State.GRANTED

    content: Prefix = field(init=False)
    """The job's, with the server's own count and checkpoints once those are known."""

    reserved_tokens: int = field(init=False)
    promised_tokens: int = field(init=False)
    must_pause: asyncio.Event = field(default_factory=asyncio.Event)
    unevaluated: int = 0
    unencoded: int = 0
    generated: int = 0

    cuts: list[Cut] = field(init=False)
    """Where its prefill has still to stop, in order."""

    sent: int = 0
    """How many bytes of its prompt the server has been given."""

    is_stepping: bool = False

    idle_cells: int | None = None
    """The other slots' tokens in a unified KV cache, for as long as it runs alone beside them."""

    deletions: list[Selector] = field(default_factory=list)
    """What was deleted while it had its slot. If the slot ends up holding any of that, it is never saved."""

    def __post_init__(self) -> None:
        self.content = self.job.content
        self.reserved_tokens = self.job.reserved_tokens
        self.promised_tokens = self.job.promised_tokens
        self.cuts = sorted(self.job.cuts)

    @property
    def slot(self) -> Slot:
        return self.plan.slot

    @property
    def has_slot(self) -> bool:
        """False once it is released, or its server has been replaced."""
        return self.slot.grant is self

    @property
    def is_running(self) -> bool:
        """Otherwise its slot is about to be free."""
        return not self.job.is_chore and self.state < State.PAUSED

    @property
    def is_prefilling(self) -> bool:
        """Whether it is running, and has no token yet."""
        return self.is_running and self.state < State.DECODE

    @property
    def can_pause(self) -> bool:
        """A reply that turns out not to be resumable takes a promise of room."""
        return self.job.can_pause and not self.promised_tokens

    def cuts_that(self, action: Action) -> list[int]:
        return [cut.length for cut in self.cuts if cut.action is action]

    def add_cut(self, cut: Cut) -> None:
        if cut not in self.cuts:
            bisect.insort(self.cuts, cut)

    def has_deleted(self, content: Prefix) -> bool:
        return any(is_deleted(content) for is_deleted in self.deletions)
