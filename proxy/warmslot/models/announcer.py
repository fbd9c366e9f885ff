"""What the log says of a model that has loaded."""

import logging

from warmslot.launch.running import RunningServers
from warmslot.models.resources import Resources
from warmslot.observability.units import size
from warmslot.slots.backend import LocalBackend

log = logging.getLogger(__name__)


class Announcer:
    """A model may be swapped in many times, so the details are given only when they are new."""

    def __init__(self, name: str, resources: Resources) -> None:
        self._name = name
        self._resources = resources
        self._told: object = None

    def announce(self, backend: LocalBackend, *, has_same_settings: bool) -> None:
        launched = backend.launched
        findings = launched.capabilities, launched.advice
        is_new = findings != self._told or not has_same_settings
        self._told = findings
        details = [*summary(launched), self._snapshot_room()] if is_new else []
        log.info("%s is ready: %s", self._name, "\n  ".join([str(backend), *details]))
        if launched.withholds_drafts:
            log.info("%s: drafting is off for now, as drafted tokens have no log probabilities.", self._name)
        if is_new:
            for advice in launched.advice:
                log.warning("%s: %s", self._name, advice)
            for loss in backend.slots.checks.lost.values():
                log.warning("%s has lost %s", self._name, loss)

    def _snapshot_room(self) -> str:
        tiers = self._resources.store.status()
        folder = "memory" if self._resources.paths.runtime.is_in_ram else "a temporary folder"
        return f"Snapshots: up to {size(tiers['memory']['limit'])} in {folder}, {size(tiers['disk']['limit'])} on disk"


def summary(launched: RunningServers) -> list[str]:
    """Where the servers run, and the size of their KV caches."""
    lines = list(dict.fromkeys(f"Device: {report}" for report in launched.reports if report.memory))
    if kv_bytes := sum(report.kv_bytes for report in launched.reports):
        lines.append(f"KV cache: {size(kv_bytes)}")
    return lines
