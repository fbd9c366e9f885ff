"""Running the cases on Warmslot and on the bare server, one server at a time."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from warmslot import paths
from warmslot.bench.cases import DRAFTING
from warmslot.bench.fitting import Speeds, fit, pool_tokens
from warmslot.bench.lineup import Entry, entries_of
from warmslot.bench.servers import Bare, Contender, Proxy, Subject, pool_flags
from warmslot.bench.stage import Run, Sizes, Stage
from warmslot.errors import RequestError, SetupError
from warmslot.launch.command_line import environment
from warmslot.llamacpp.binary import Binary

MOST_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class Agenda:
    cases: Sequence[str]
    seconds: float = 300
    with_bare: bool = True

    # Each of these is fitted to `seconds`, unless it is given.
    tokens: int | None = None
    pause_seconds: float | None = None
    rounds: int | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    model: str
    speeds: Speeds
    sizes: Sizes
    entries: list[Entry]
    rounds: int
    seconds: float


async def compare(subject: Subject, agenda: Agenda, show: Callable[[str, int, int], None]) -> Comparison:
    """`show` is told what runs next, how many runs are done, and how many there will be."""
    started = time.monotonic()
    binary = await Binary.probe(subject.binary, environment(subject.config.env))
    can_draft = DRAFTING.split()[0] in binary.flags
    entries = [entry for name in agenda.cases for entry in entries_of(name, can_draft=can_draft)]
    entries = [entry for entry in entries if entry.is_warmslot or agenda.with_bare]
    show("Trying the machine", 0, len(entries))
    speeds, sizes = await fit(subject, binary, entries, agenda.seconds, agenda.tokens)
    if agenda.pause_seconds is not None:
        sizes = replace(sizes, pause_seconds=agenda.pause_seconds)

    rounds = agenda.rounds or 1
    done = 0
    with _scratch_folder() as scratch:
        while done < rounds:
            round_started = time.monotonic()
            # The order is turned round each time, so that a machine which warms up or slows down favours nobody.
            for number, entry in enumerate(reversed(entries) if done % 2 else entries):
                show(f"{entry.case.title}: {entry.server}", done * len(entries) + number, rounds * len(entries))
                await _enter(entry, subject, sizes, scratch)
            done += 1
            if not agenda.rounds:
                now = time.monotonic()
                more = int((started + agenda.seconds - now) / (now - round_started))
                rounds = min(done + max(more, 0), MOST_ROUNDS)
    seconds = time.monotonic() - started
    return Comparison(model=subject.name, speeds=speeds, sizes=sizes, entries=entries, rounds=done, seconds=seconds)


async def _enter(entry: Entry, subject: Subject, sizes: Sizes, scratch: Path) -> None:
    """A failure goes in the table, and does not cost the other rows."""
    if entry.failure:
        return
    case = entry.case
    flags = [*pool_flags(case.slots, pool_tokens(sizes.tokens, case.conversations)), *entry.flags.split()]
    contender = Proxy(subject, flags, scratch) if entry.is_warmslot else Bare(subject, flags)
    try:
        entry.runs.append(await _run(entry, contender, sizes))
    except (RequestError, SetupError) as error:
        entry.failure = str(error)
        entry.runs.clear()


async def _run(entry: Entry, contender: Contender, sizes: Sizes) -> Run:
    stage = Stage(contender, sizes)
    try:
        await contender.start()
        await entry.case.script(stage)
    finally:
        await contender.stop()
    stage.take_stock()  # Warmslot writes its cache to disk as it ends.
    return stage.run


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """In Warmslot's home, so that snapshots go to the disk that real ones go to. The system's may be in memory."""
    try:
        paths.home().mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="bench-", dir=paths.home())
    except OSError as error:
        raise SetupError(f"Can't make a folder in {paths.home()}: {error.strerror}. Set WARMSLOT_HOME.") from None
    with folder:
        yield Path(folder.name)
