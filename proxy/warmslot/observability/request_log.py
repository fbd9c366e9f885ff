"""The records of recent requests, and the log line for each."""

import bisect
import heapq
import itertools
import logging
import time
from collections import defaultdict, deque

from warmslot.erasure import Erasure
from warmslot.observability.advice import advice_on
from warmslot.observability.quoting import without_text
from warmslot.observability.stats import History, Stats
from warmslot.plugin import Record

log = logging.getLogger("warmslot.requests")

MAX_RECORDS = 500
MAX_REFUSALS = 100
KEY_FAULTS = {"missing": "no key", "wrong": "a wrong key", "forbidden": "a key that lacks the right"}
KEY_FAULT_SECONDS = 10
"""Anyone can send a wrong key, so each fault gets a line and a record only this often."""


class RequestLog:
    def __init__(self) -> None:
        self.recent: deque[Record] = deque()
        """In the order in which their requests ended."""
        self.refused: deque[Record] = deque(maxlen=MAX_REFUSALS)
        """Calls that reached no model. They count for none, and push no other record out."""
        self.refused_keys = dict.fromkeys(KEY_FAULTS, 0)
        self._quiet_until = dict.fromkeys(KEY_FAULTS, 0.0)
        self.stats: defaultdict[str, Stats] = defaultdict(Stats)
        """For each model."""
        self.history = History(time.monotonic())

    def add(self, record: Record) -> None:
        # A record comes once its miss has been explained, and later requests do not wait for that.
        bisect.insort(self.recent, record, key=_end_of)
        if len(self.recent) > MAX_RECORDS:
            self.recent.popleft()
        self.stats[record.model].add(record)
        self.history.add(record, time.monotonic())
        level = logging.WARNING if record.status >= 500 else logging.INFO
        log.log(level, "%s", describe(record), extra={"request": record})

    def newest(self, count: int) -> list[Record]:
        newest_first = heapq.merge(reversed(self.recent), reversed(self.refused), key=_end_of, reverse=True)
        return list(itertools.islice(newest_first, count))

    def unquote(self, scope: str) -> None:
        """Take the text that `log_prompts` has put there out of a scope's records."""
        for record in self.recent:
            if record.scope == scope:
                unquoted = without_text(record)
                record.miss = unquoted.miss
                record.message = unquoted.message

    def forget(self, erasure: Erasure) -> int:
        """Returns how many records went. One has no account, so a key's narrowed scopes are known by its name."""

        def goes(record: Record) -> bool:
            is_named = bool(erasure.name) and record.caller == erasure.name
            return is_named or erasure.owns(record.scope) or record.started < erasure.before

        count = len(self.recent) + len(self.refused)
        for records in (self.recent, self.refused):
            kept = [record for record in records if not goes(record)]
            records.clear()
            records.extend(kept)
        return count - len(self.recent) - len(self.refused)

    def add_refusal(self, record: Record) -> None:
        if not any(one.id == record.id for one in self.recent):
            self.refused.append(record)
            log.info("%s", describe(record), extra={"request": record})

    def add_refused_key(self, fault: str, record: Record) -> None:
        self.refused_keys[fault] += 1
        now = time.monotonic()
        if now < self._quiet_until[fault]:
            return
        self._quiet_until[fault] = now + KEY_FAULT_SECONDS
        self.refused.append(record)
        sender = record.caller or record.notes["from"]
        route = record.notes["route"] or "an unknown route"
        message = "Refused a call with %s, from %s to %s (%d since the start)."
        log.warning(message, KEY_FAULTS[fault], sender, route, self.refused_keys[fault], extra={"request": record})


def _end_of(record: Record) -> float:
    return record.started + record.total_seconds


def describe(record: Record) -> str:
    parts = [f"{record.id} {record.model} {record.status}"]
    if record.caller:
        parts.append(f"by {record.caller}")
    if record.slot is not None:
        parts.append(f"slot {record.replica}.{record.slot}" + " (restored)" * record.restored)
    if record.pauses:
        parts.append(f"pauses {record.pauses}")
    if record.prompt_tokens:
        evaluated = record.prompt_tokens - record.cached_tokens
        parts.append(f"reused {record.cached_tokens}, evaluated {evaluated}, generated {record.generated_tokens}")
    first_token = "" if record.first_token_seconds is None else f"first token {record.first_token_seconds:.2f} s, "
    parts.append(f"{first_token}total {record.total_seconds:.2f} s")
    if stopped := record.notes.get("stopped"):
        parts.append(f"stopped: {stopped}")
    if miss := record.miss:
        parts.append(f"missed {miss.tokens} tokens: {miss.detail}. {advice_on(miss)}")
        if miss.texts:
            parts.append("after {!r}: {!r} became {!r}".format(miss.texts[0][-40:], *(t[:40] for t in miss.texts[1:])))
    if record.error:
        parts.append(record.error)
    return " | ".join(parts)
