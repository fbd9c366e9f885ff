"""The state of everything, as plain data with no prompt text in it."""

import asyncio
import time
from dataclasses import asdict

from warmslot.engine.core import Engine
from warmslot.llamacpp.capabilities import Resume
from warmslot.llamacpp.supervisor import Server
from warmslot.models.deployment import Deployment
from warmslot.models.remote import RemoteDeployment
from warmslot.observability.stats import Stats
from warmslot.plugin import JSON
from warmslot.remote.worker import Worker
from warmslot.scheduler.state import Grant, Replica, Slot
from warmslot.slots.backend import LocalBackend

_SNAPSHOTS = {Resume.ANYWHERE: "full", Resume.CHECKPOINTS: "checkpoints", Resume.END: "extend-only"}


def status(engine: Engine) -> JSON:
    history = engine.request_log.history
    return {
        "ready": engine.ready,
        "uptime_seconds": time.monotonic() - history.started,
        "tasks": len(asyncio.all_tasks()),
        "totals": asdict(history.total),
        "refused_keys": dict(engine.request_log.refused_keys),
        "models": {name: _model(deployment, engine) for name, deployment in engine.deployments.items()},
        "snapshots": engine.resources.store.status(),
    }


def _model(deployment: Deployment, engine: Engine) -> JSON:
    backend = deployment.local
    stats = engine.request_log.stats.get(deployment.name) or Stats()
    model = {
        "state": engine.registry.state(deployment),
        "loaded": backend is not None,
        "failure": deployment.failure,
        "outage": deployment.outage,
        "context": deployment.card.context,
        "in_flight": len(deployment.admitted),
        "waiting": len(deployment.admitted),
        "paused": 0,
        "restarts": deployment.restarts,
        "totals": asdict(stats.sums),
        "misses": dict(stats.misses),
        "stopped": dict(stats.stops),
        "events": dict(deployment.events),
        "plugin_seconds": dict(deployment.hooks.seconds),
    }
    if isinstance(deployment, RemoteDeployment):
        workers = [_worker(worker) for worker in deployment.backend.router.workers.values()]
        return model | {"waiting": 0, "nodes": workers}
    return model | _running(backend) if backend else model


def _running(backend: LocalBackend) -> JSON:
    slots = backend.slots
    capabilities = backend.launched.capabilities
    return {
        "context": backend.model.context,
        "snapshots": _SNAPSHOTS[capabilities.saved] if capabilities.snapshots else "none",
        "stored_as": "blocks" if capabilities.blocks and not backend.snapshots.store.links else "files",
        "exact_prompts": backend.model.exact_prompts,
        "build": capabilities.build,
        "lost": {str(feature): loss for feature, loss in slots.checks.lost.items()},
        "advice": backend.launched.advice,
        "waiting": len(slots.scheduler.waiting),
        "paused": sum(job.is_resumed for job in slots.scheduler.waiting),
        "prefills": len(slots.idle_work) + backend.conversations.settling,
        "servers": [_server(*pair) for pair in zip(slots.servers, slots.scheduler.replicas, strict=True)],
    }


def _worker(worker: Worker) -> JSON:
    return {
        "url": worker.url,
        "up": not worker.outage,
        "kind": worker.kind,
        "failure": worker.outage,
        "in_flight": worker.in_flight,
    }


def _server(server: Server, replica: Replica) -> JSON:
    outage = server.outage
    return {
        "name": server.name,
        "up": not outage,
        "outage": outage,
        "failure": server.failure,
        "restarts": server.restarts,
        "crash": server.crash and {"cause": server.crash, "last_lines": server.crash_lines},
        "pool": replica.kv_capacity,
        "slots": [_slot(slot) for slot in sorted(replica.slots, key=lambda slot: slot.id)],
    }


def _slot(slot: Slot) -> JSON:
    grant = slot.grant
    generated = grant.generated if grant else 0
    return {
        "id": slot.id,
        "state": _state(grant),
        "tokens": (slot.content.tokens if slot.content else 0) + generated,
        "unevaluated": grant.unevaluated if grant and grant.is_prefilling else 0,
        "generated": generated,
    }


def _state(grant: Grant | None) -> str:
    if not grant:
        return "idle"
    if not grant.is_running:
        return "brief"
    return "prefill" if grant.is_prefilling else "decode"
