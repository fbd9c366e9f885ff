"""Bugs to put back, to show that the simulation finds them."""

from unittest import mock

from warmslot.cache.folder import SnapshotFolder
from warmslot.cache.store import SnapshotStore
from warmslot.slots.lease import SlotLease


def lease_follows_its_server():
    """A lease that outlives its server's process goes on with the next one."""
    current = property(lambda lease: lease.server.client, lambda lease, client: None)
    return mock.patch.object(SlotLease, "client", current, create=True)


def reservation_is_kept():
    """A lease that ends before its save leaves its snapshot reserved."""
    return mock.patch.object(SnapshotStore, "abort")


def blocks_are_kept():
    """Removing a snapshot leaves the blocks that no other needs."""
    remove = SnapshotFolder.remove
    return mock.patch.object(SnapshotFolder, "remove", lambda folder, snapshot, blocks: remove(folder, snapshot, []))


def scopes_are_ignored():
    """A request reuses whatever its slot holds."""
    return mock.patch.object(SlotLease, "may_reuse", property(lambda lease: not lease.job.no_cache))


def closed_stream_frees_its_slot():
    """A slot is released without waiting for the server to stop."""

    async def settle(lease):
        lease.held = lease.grant.content

    return mock.patch.object(SlotLease, "settle", settle)


PAST_BUGS = (
    lease_follows_its_server,
    reservation_is_kept,
    blocks_are_kept,
    scopes_are_ignored,
    closed_stream_frees_its_slot,
)
