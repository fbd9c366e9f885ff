"""The state of everything, as plain data with no prompt text in it."""

import asyncio
import time
from dataclasses import asdict

from warmslot.engine.deployment import Deployment
from warmslot.engine.fleet import Fleet
from warmslot.engine.records.tally import Tally
from warmslot.engine.remote.deployment import RemoteDeployment
from warmslot.engine.remote.node import Node
from warmslot.engine.turns.runner import Runner
from warmslot.plugin import JSON
from warmslot.servers.supervisor import Server
from warmslot.slots.state import Phase, Replica, Slot


def status(fleet: Fleet) -> JSON:
    store, history = fleet.resources.store, fleet.journal.history
    return {
        "ready": fleet.ready,
        "uptime_seconds": time.time() - history.started,
        "tasks": len(asyncio.all_tasks()),
        "totals": asdict(history.total),
        "models": {name: _model(deployment, fleet) for name, deployment in fleet.deployments.items()},
        "snapshots": {
            "count": len(store.snapshots),
            "memory": {"bytes": store.sizes[False], "limit": store.limits[False]},
            "disk": {"bytes": store.sizes[True], "limit": store.limits[True]},
        },
    }


def _model(deployment: Deployment, fleet: Fleet) -> JSON:
    runner, tally = deployment.runner, fleet.journal.tallies.get(deployment.name) or Tally()
    model = {
        "state": fleet.roster.state(deployment),
        "loaded": runner is not None,
        "failure": deployment.failure,
        "context": deployment.card.context,
        "in_flight": deployment.in_flight,
        "waiting": deployment.in_flight,
        "restarts": deployment.restarts,
        "totals": asdict(tally.sums),
        "misses": dict(tally.misses),
        "stopped": dict(tally.stops),
        "events": dict(deployment.events),
        "plugin_seconds": dict(deployment.chain.seconds),
    }
    if isinstance(deployment, RemoteDeployment):
        nodes = [_node(node) for node in deployment.relay.cluster.nodes.values()]
        return model | {"waiting": 0, "nodes": nodes}
    return model | _running(runner) if runner else model


def _running(runner: Runner) -> JSON:
    pool, capabilities = runner.pool, runner.launched.capabilities
    return {
        "context": runner.model.context,
        "snapshots": "none" if not capabilities.snapshots else "full" if capabilities.rewinds else "extend-only",
        "exact_prompts": runner.model.exact_prompts,
        "build": capabilities.build,
        "lost": {str(feature): loss for feature, loss in pool.keeper.checks.lost.items()},
        "advice": runner.launched.advice,
        "waiting": len(pool.scheduler.waiting),
        "prefills": len(pool.prefills),
        "servers": [_server(*pair) for pair in zip(pool.servers, pool.scheduler.replicas, strict=True)],
    }


def _node(node: Node) -> JSON:
    return {"url": node.url, "up": node.up, "kind": node.kind, "failure": node.failure, "in_flight": node.in_flight}


def _server(server: Server, replica: Replica) -> JSON:
    slots = [_slot(slot) for slot in sorted(replica.slots, key=lambda slot: slot.id)]
    state = {"up": server.up, "failure": server.failure, "restarts": server.restarts}
    return {"name": server.name, **state, "pool": replica.pool, "slots": slots}


def _slot(slot: Slot) -> JSON:
    job = slot.job
    generated = job.generated if job else 0
    return {
        "id": slot.id,
        "state": job.phase.name.lower() if job else "idle",
        "tokens": (slot.content.tokens if slot.content else 0) + generated,
        "unevaluated": job.unevaluated if job and job.phase is Phase.PREFILL else 0,
        "generated": generated,
    }
