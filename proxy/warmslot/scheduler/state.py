"""The scheduler's view of servers, slots and requests."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from warmslot.cache.snapshot import Snapshot
from warmslot.plugin import SlotOption
from warmslot.prefix.prefix import Point, Prefix, Selector


class Phase(enum.Enum):
    PREFILL = enum.auto()
    DECODE = enum.auto()
    RELEASING = enum.auto()
    """Settling, saving or prefilling one slice: the slot is about to be free."""


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """A claim on a slot."""

    content: Prefix
    arrived: float = 0.0
    max_tokens: int = 0
    score: Callable[[SlotOption], float] = lambda option: 0.0
    priority: Callable[[], float] = lambda: 0.0

    reserved_tokens: int = 0
    """Its share of a unified KV cache."""

    no_cache: bool = False
    """The client wants nothing reused."""

    shift_tokens: int = 0
    """With `--cache-reuse`: the shortest run of tokens that the server moves back, to close a gap in the prompt."""

    shifts_context: bool = False
    """Whether a reply that fills the context discards some of it, and goes on."""

    hint: int | None = None
    """The client's own `id_slot`. It means to replace what its last request with that number left."""

    home: "Replica | None" = None
    """The replica whose own RAM cache may have its conversation."""

    exclusive: bool = False
    """A second try runs by itself, so that it has the whole KV cache, and can crash nobody else."""

    pooling: bool = False
    """Embeddings and their kin. The server spreads their inputs over any slots, so they share it only in one scope."""

    can_cut: bool = False
    """Whether its prompt is known, so that its start can be evaluated by itself."""

    preamble: tuple[int, ...] = ()
    """Where its tools end, and its system prompt. After those, conversations part."""

    rewritten_from: int = 0
    """Where the template is likely to start rewriting, some turns from now."""

    branches: list[int] = field(default_factory=list)
    """The lengths at which its prefill has still to stop, for a snapshot."""

    sent: int = 0
    """How much of its text the server has been given."""

    yields: bool = False
    """Whether its prefill goes in steps if it is long."""

    is_stepping: bool = False
    phase: Phase = Phase.PREFILL
    unevaluated: int = 0
    unencoded: int = 0
    generated: int = 0

    patient_since: float = 0.0
    """When it last waited for an earlier job's prefill, which uses up none of its patience."""
    awaited: bool = False
    """Another job is waiting for this one's prompt to be evaluated."""

    deletions: list[Selector] = field(default_factory=list)
    """What was deleted while it had its slot. If the slot ends up holding any of that, it is never saved."""


@dataclass(slots=True, eq=False)
class Replica:
    number: int

    kv_capacity: int | None = None
    """Tokens in a unified KV cache. None when each slot has its own."""

    up: bool = False
    slots: list["Slot"] = field(default_factory=list)
    jobs: set[Job] = field(default_factory=set)

    @property
    def prefilling(self) -> bool:
        return any(job.phase is Phase.PREFILL for job in self.jobs)

    @property
    def running(self) -> int:
        return sum(job.phase is not Phase.RELEASING for job in self.jobs)


@dataclass(slots=True, eq=False)
class Slot:
    replica: Replica
    id: int

    content: Prefix | None = None
    """While a job has the slot, what it is going to hold."""

    job: Job | None = None
    last_used: float = -math.inf
    hint: int | None = None

    scope: str | None = None
    """Whose tokens the slot may hold, whether or not `content` is known. None when it is surely empty."""


@dataclass(slots=True, kw_only=True)
class Plan:
    """How a job gets its slot."""

    slot: Slot

    start: Point
    """Where the prompt resumes, with the tokens as its holder counts them."""

    reused: int
    cost: float = 0.0

    images: int = 0
    """How many the server will have to encode."""

    source: Snapshot | Slot | None = None
    """What to restore first. A slot has to be saved for that."""

    save: bool = False
    """Whether what the slot holds is worth a snapshot."""

    skips_save: bool = False
    """It would be, but for what the save costs."""

    is_own_branch: bool = False
    """Whether the prompt parts from an earlier one of its own conversation."""

    displaced: Prefix | None = None

    cleared: list[tuple[Slot, Prefix]] = field(default_factory=list)
    """Idle slots to be saved and emptied, to make room in a unified KV cache, or for pooling."""
