"""The records of recent requests, and the log line for each."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field

from warmslot.engine.generation import Generation
from warmslot.plugin import Record

log = logging.getLogger("warmslot.requests")

MAX_RECORDS = 500


@dataclass(slots=True)
class Trace:
    record: Record

    afterwork: list[asyncio.Task[None]] = field(default_factory=list)
    """What goes on when the reply is out. The record is complete when it has ended."""

    def note(self, generation: Generation) -> None:
        record, reply = self.record, generation.transcript.reply
        record.generated_tokens += reply.generated_tokens
        record.finish_reason = reply.finish_reason
        if record.first_token_seconds is None:
            record.prompt_tokens, record.cached_tokens = reply.prompt_tokens, reply.cached_tokens
            if generation.first_token_at:
                record.first_token_seconds = time.time() - record.started - time.monotonic() + generation.first_token_at


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Record] = deque(maxlen=MAX_RECORDS)

    def add(self, record: Record) -> None:
        self.recent.append(record)
        log.log(logging.WARNING if record.status >= 500 else logging.INFO, "%s", describe(record))


def describe(record: Record) -> str:
    parts = [f"{record.id} {record.model} {record.status}"]
    if record.slot is not None:
        parts.append(f"slot {record.replica}.{record.slot}" + " (restored)" * record.restored)
    if record.prompt_tokens:
        evaluated = record.prompt_tokens - record.cached_tokens
        parts.append(f"reused {record.cached_tokens}, evaluated {evaluated}, generated {record.generated_tokens}")
    first_token = "" if record.first_token_seconds is None else f"first token {record.first_token_seconds:.2f} s, "
    parts.append(f"{first_token}total {record.total_seconds:.2f} s")
    if stopped := record.notes.get("stopped"):
        parts.append(f"stopped: {stopped}")
    if miss := record.miss:
        parts.append(f"missed {miss.tokens} tokens: {miss.detail}. Remedy: {miss.remedy}")
    if record.error:
        parts.append(record.error)
    return " | ".join(parts)
