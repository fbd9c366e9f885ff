"""Bugs to put back, to show that the simulation finds them."""

import contextlib
from unittest import mock

from warmslot.cache.store import SnapshotStore
from warmslot.slots.lease import SlotLease


def lease_follows_its_server():
    """A lease that outlives its server's process goes on with the next one."""
    current = property(lambda lease: lease.server.client, lambda lease, client: None)
    return mock.patch.object(SlotLease, "client", current, create=True)


def reservation_is_kept():
    """A lease that ends before its save leaves its snapshot reserved."""

    @contextlib.contextmanager
    def reserve(store, snapshot):
        yield snapshot if store._place(snapshot) else None

    return mock.patch.object(SnapshotStore, "reserve", reserve)


def scopes_are_ignored():
    """A request reuses whatever its slot holds."""
    return mock.patch.object(SlotLease, "may_reuse", property(lambda lease: not lease.job.no_cache))


def closed_stream_frees_its_slot():
    """A slot is released without waiting for the server to stop."""

    async def settle(lease):
        lease.held = lease.grant.content

    return mock.patch.object(SlotLease, "settle", settle)


PAST_BUGS = (lease_follows_its_server, reservation_is_kept, scopes_are_ignored, closed_stream_frees_its_slot)
