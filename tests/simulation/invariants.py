"""What must be true of Warmslot's own records. Each function yields what is not."""

from tests.simulation import template
from tests.simulation.server import NAME
from tests.support.snapshots import listed, own_files, peek
from warmslot.checksums import digest
from warmslot.prefix.prefix import SHARED_SCOPE, UNKNOWN_SCOPE


def wrong_beliefs(backend):
    """About the slots that are free."""
    for server, replica in zip(backend.slots.servers, backend.slots.scheduler.replicas, strict=True):
        for slot in replica.slots if server.up and server.process.is_alive else ():
            real = server.process.server.slots[slot.id]
            if slot.grant or real.task:
                continue
            if slot.content and not matches(slot.content, real.state):
                yield f"a slot does not hold what we believe: {slot.content.text[-40:]}, {real.state.text[-40:]!r}"
            owners = set(real.state.owners) - {None, SHARED_SCOPE, slot.scope}
            if owners and slot.scope != UNKNOWN_SCOPE:
                yield f"a slot's scope is not what we believe: {slot.scope!r}, {sorted(owners)}"


def in_the_way(scheduler):
    """Background replies never hold every slot against another request."""
    grants = [slot.grant for slot in scheduler.slots()]
    if not all(grant and grant.is_running and grant.job.is_background and not grant.job.is_pooling for grant in grants):
        return
    if len(grants) > 1 and not any(grant.can_pause for grant in grants):
        yield "background replies that can't be paused have every slot"
    is_wanted = any(not job.is_background for job in scheduler.waiting)
    if is_wanted and all(grant.can_pause and not grant.must_pause.is_set() for grant in grants):
        yield "a request waits for background replies"


def matches(content, state):
    """Warmslot can't know how far a closed stream got, a reply's markup, or that a server has dropped a slot."""
    believed = content.text.decode()
    if state.is_dropped:
        return True
    if state.call and state.call.was_read and template.THINK not in state.text:
        return (believed, content.tokens) == (state.text, state.tokens)
    return bool(state.text or state.call) and believed.startswith(state.text[: content.history_length])


def wrong_snapshots(store, saved):
    for snapshot in listed(store):
        found = peek(store, snapshot)
        _, state, files = saved.get(found[NAME], (None, None, ()))
        if found not in files:
            continue
        if not matches(snapshot.content, state):
            yield f"a snapshot does not hold what we believe: {snapshot.content.text[-40:]}, {state.text[-40:]!r}"
        if set(state.owners) - {SHARED_SCOPE, snapshot.content.scope}:
            yield "a snapshot holds another scope's tokens"


def unfinished(engine):
    """With no request running, all that was taken has been given back."""
    inventory = engine.resources.store._inventory
    left = {
        "request": engine._running or engine.in_flight or any(one.admitted for one in engine.deployments.values()),
        "user of a model": any(entry.users or entry.waiters for entry in engine.registry.loader._entries.values()),
        "reservation": inventory.writing,
        "lock": any(one.content.scope != SHARED_SCOPE or n > 1 for one, n in inventory.locks.items()),
        "removal": any(tier.freeing for tier in inventory.tiers),
        "load or unload": any(engine.registry.state(one).endswith("ing") for one in engine.deployments.values()),
    }
    for slots in (one.local.slots for one in engine.deployments.values() if one.local):
        replicas = slots.scheduler.replicas
        left["lease"] = any(replica.grants or any(slot.grant for slot in replica.slots) for replica in replicas)
        left["waiting job"] = slots.scheduler.waiting or slots._waiting or slots.idle_work
        left["server that is down"] = not all(server.up for server in slots.servers)
        left["slot that is never offered"] = len(slots.scheduler._idle) != sum(len(one.slots) for one in replicas)
    return [f"a {name} is left" for name, found in left.items() if found]


def stray_files(store, files):
    own = own_files(store)
    return [f"a stray file is left: {path}" for path in files if path.name not in own]


def leftovers(world, scope):
    """Of a scope that has been forgotten. What a file holds is known from the server that wrote it."""
    backends = (one.local for one in world.engine.deployments.values() if one.local)
    if any(content.owner == scope for backend in backends for content in backend.held()):
        yield "a slot still holds a forgotten scope"
    for snapshot in listed(world.store):
        _, state, _ = world.saved.get(peek(world.store, snapshot)[NAME], (None, None, ()))
        owners = {snapshot.content.scope, *(state.owners if state else ())}
        if any(owner and owner.partition("\0")[0] == scope for owner in owners):
            yield "a snapshot still holds a forgotten scope"
    if any(path.name.startswith(digest(scope)) for path in world.snapshot_files()):
        yield "a block of a forgotten scope is left"
