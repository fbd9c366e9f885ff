"""What an erasure has removed, and what it has not."""

from collections import Counter
from dataclasses import dataclass, field

from warmslot.errors import RequestError
from warmslot.plugin import JSON

KINDS = {
    "requests": "requests in flight",
    "slots": "slots",
    "snapshots": "snapshots",
    "responses": "stored responses",
    "plugin_values": "values that plugins stored",
    "records": "records of requests",
    "usage_rows": "names in rows of usage",
}


@dataclass
class Report:
    name: str = ""

    removed: Counter[str] = field(default_factory=Counter)
    """By the `KINDS`, on this machine and its workers together."""

    workers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    problems: list[str] = field(default_factory=list)
    """Why it is not finished."""

    def as_json(self) -> JSON:
        removed = {kind: self.removed[kind] for kind in KINDS}
        return {"name": self.name, "removed": removed, "workers": self.workers, "notes": self.notes}

    def finished(self) -> JSON:
        """Raises if it is not."""
        if not self.problems:
            return self.as_json()
        message = " ".join(["Forgetting is not finished.", *self.problems, *describe(self.as_json())])
        raise RequestError(message, status=503, code="storage_failed", details=self.as_json(), retry_after=5)


def describe(report: JSON) -> list[str]:
    counts = [f"{KINDS[kind]}: {count}" for kind, count in report["removed"].items() if count]
    lines = [f"Removed {', '.join(counts)}." if counts else "Nothing was found to remove."]
    if report["workers"]:
        lines.append(f"That includes the workers {', '.join(report['workers'])}.")
    return [*lines, *report["notes"]]
