"""Reaching a server's private socket, and how many sockets may be open."""

from pathlib import Path

import aiohttp

DESCRIPTORS = 10_240
"""The most that macOS grants by default."""


def connector(socket: Path) -> aiohttp.BaseConnector:
    """It opens any number of connections, and keeps none idle."""
    return aiohttp.UnixConnector(str(socket), limit=0, force_close=True)


def raise_descriptor_limit() -> int:
    """Returns how many descriptors may be used. Shells start programs with 256 on macOS, and 1,024 on Linux."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
