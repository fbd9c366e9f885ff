"""The state of everything, as plain data with no prompt text in it."""

from warmslot.engine.deployment import Deployment
from warmslot.engine.fleet import Fleet
from warmslot.engine.remote.deployment import RemoteDeployment
from warmslot.plugin import JSON
from warmslot.servers.supervisor import Server
from warmslot.slots.state import Replica, Slot


def status(fleet: Fleet) -> JSON:
    store = fleet.resources.store
    return {
        "models": {name: _model(deployment) for name, deployment in fleet.deployments.items()},
        "snapshots": {
            "count": len(store.snapshots),
            "memory": {"bytes": store.sizes[False], "limit": store.limits[False]},
            "disk": {"bytes": store.sizes[True], "limit": store.limits[True]},
        },
    }


def _model(deployment: Deployment) -> JSON:
    if isinstance(deployment, RemoteDeployment):
        nodes = [{"url": node.url, "up": node.up} for node in deployment.relay.cluster.nodes.values()]
        return {"loaded": False, "events": dict(deployment.events), "nodes": nodes}
    if not (runner := deployment.runner):
        return {"loaded": False, "events": dict(deployment.events)}
    pool, abilities = runner.pool, runner.launched.abilities
    return {
        "loaded": True,
        "context": runner.model.context,
        "snapshots": "none" if not abilities.snapshots else "full" if abilities.rewinds else "extend-only",
        "exact_prompts": runner.model.exact_prompts,
        "waiting": len(pool.scheduler.waiting),
        "prefills": len(pool.prefills),
        "events": dict(pool.events),
        "servers": [_server(*pair) for pair in zip(pool.servers, pool.scheduler.replicas, strict=True)],
    }


def _server(server: Server, replica: Replica) -> JSON:
    slots = [_slot(slot) for slot in sorted(replica.slots, key=lambda slot: slot.id)]
    return {"name": server.name, "up": server.up, "restarts": server.restarts, "pool": replica.pool, "slots": slots}


def _slot(slot: Slot) -> JSON:
    tokens = (slot.content.tokens if slot.content else 0) + (slot.job.generated if slot.job else 0)
    return {"id": slot.id, "state": slot.job.phase.name.lower() if slot.job else "idle", "tokens": tokens}
