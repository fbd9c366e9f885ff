"""Prometheus metrics, made at each scrape from counts that are kept anyway."""

import itertools
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from warmslot.observability.stats import BOUNDS, Histogram, Stats
from warmslot.plugin import JSON

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SLOT_STATES = ("idle", "prefill", "decode", "brief")

_COUNTERS: dict[str, tuple[str, Callable[[JSON], float]]] = {
    "reused_tokens": ("Prompt tokens found in the cache", lambda m: m["totals"]["reused_tokens"]),
    "evaluated_tokens": ("Prompt tokens that requests waited for", lambda m: m["totals"]["evaluated_tokens"]),
    "generated_tokens": ("Tokens of replies", lambda m: m["totals"]["generated_tokens"]),
    "saved_seconds": ("What the reused tokens would have taken to evaluate", lambda m: m["totals"]["saved_seconds"]),
    "mispredictions": ("Requests that reused far less than planned", lambda m: m["events"].get("misprediction", 0)),
    "restarts": ("Servers started again after a crash or a hang", lambda m: m["restarts"]),
}
_GAUGES: dict[str, tuple[str, Callable[[JSON], float]]] = {
    "queue_length": ("Requests waiting for a slot, or for their model", lambda m: m["waiting"]),
    "paused_replies": ("Replies that gave up their slot, and wait to go on", lambda m: m.get("paused", 0)),
    "requests_in_flight": ("Requests that run or wait", lambda m: m["in_flight"]),
    "features_lost": ("Features of llama-server that do not work", lambda m: len(m.get("lost", ()))),
    "servers_up": ("Servers that answer", lambda m: sum(one["up"] for one in m.get("servers") or m.get("nodes", ()))),
}
_LABELLED: dict[tuple[str, str], tuple[str, Callable[[JSON, Stats], Mapping[str, float]]]] = {
    ("requests", "status"): ("Requests that reached a model", lambda _, stats: stats.statuses),
    ("misses", "cause"): ("Requests that evaluated known tokens again", lambda _, stats: stats.misses),
    ("missed_tokens", "cause"): ("Tokens evaluated again", lambda _, stats: stats.missed_tokens),
    ("replies_stopped", "reason"): ("Loops cut, and limits reached", lambda _, stats: stats.stops),
    ("events", "event"): ("Loads, restores, retries, failovers and the like", lambda m, _: m["events"]),
    ("plugin_seconds", "plugin"): ("Time in each plugin, its waits included", lambda m, _: m["plugin_seconds"]),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[Stats], Histogram]]] = {
    "first_token_seconds": ("From a request's arrival to its first token", lambda stats: stats.first_token),
    "queued_seconds": ("Waiting for a slot", lambda stats: stats.queued),
}


def exposition(status: JSON, stats: Mapping[str, Stats]) -> bytes:
    return generate_latest(_Scrape(status, stats))


class _Scrape(Collector):
    def __init__(self, status: JSON, stats: Mapping[str, Stats]) -> None:
        self._status = status
        self._models: dict[str, JSON] = status["models"]
        self._stats = {name: stats.get(name) or Stats() for name in self._models}

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (description, read) in table.items():
                family = kind(f"warmslot_{name}", description, labels=["model"])
                for model, state in self._models.items():
                    family.add_metric([model], read(state))
                yield family
        yield from self._labelled()
        yield from self._histograms()
        yield from self._storage()
        yield self._refused_keys()

    def _refused_keys(self) -> Metric:
        family = CounterMetricFamily("warmslot_refused_keys", "Calls refused for their key", labels=["reason"])
        for reason, count in self._status["refused_keys"].items():
            family.add_metric([reason], count)
        return family

    def _labelled(self) -> Iterator[Metric]:
        for (name, label), (description, read) in _LABELLED.items():
            family = CounterMetricFamily(f"warmslot_{name}", description, labels=["model", label])
            for model, state in self._models.items():
                for value, count in read(state, self._stats[model]).items():
                    family.add_metric([model, value], count)
            yield family

    def _histograms(self) -> Iterator[Metric]:
        for name, (description, read) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"warmslot_{name}", description, labels=["model"])
            for model, stats in self._stats.items():
                buckets = zip([*map(str, BOUNDS), "+Inf"], itertools.accumulate(read(stats).counts), strict=True)
                family.add_metric([model], list(buckets), read(stats).total)
            yield family

    def _storage(self) -> Iterator[Metric]:
        slots = GaugeMetricFamily("warmslot_slots", "Slots, by what they are doing", labels=["model", "state"])
        for model, state in self._models.items():
            states = [slot["state"] for server in state.get("servers", ()) for slot in server["slots"]]
            for name in _SLOT_STATES:
                slots.add_metric([model, name], states.count(name))
        yield slots
        held = GaugeMetricFamily("warmslot_snapshot_bytes", "Snapshots held", labels=["tier"])
        written = CounterMetricFamily("warmslot_snapshot_written_bytes", "Snapshots written", labels=["tier"])
        tiers = self._status["snapshots"]
        for tier in filter(tiers.get, ("memory", "disk", "shared")):
            held.add_metric([tier], tiers[tier]["bytes"])
            written.add_metric([tier], tiers[tier]["written"])
        yield from (held, written)
        if "shared" in tiers:
            yield from _shared(tiers["shared"])


def _shared(tier: JSON) -> Iterator[Metric]:
    yield GaugeMetricFamily("warmslot_shared_up", "Whether the shared cache answers", tier["up"])
    yield GaugeMetricFamily("warmslot_shared_waiting", "Snapshots that wait for their upload", tier["waiting"])
    yield CounterMetricFamily("warmslot_shared_read_bytes", "Read from the shared cache", tier["read"])
    events = CounterMetricFamily("warmslot_shared_events", "Uploads, fetches, and why not", labels=["event"])
    for event, count in tier["events"].items():
        events.add_metric([event], count)
    yield events
