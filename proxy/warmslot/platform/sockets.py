"""Reaching a server's private socket, finding a free port, and how many sockets may be open."""

import socket
from pathlib import Path

import aiohttp

DESCRIPTORS = 10_240
"""The most that macOS grants by default."""


def connector(path: Path) -> aiohttp.BaseConnector:
    """It opens any number of connections, and keeps none idle."""
    return aiohttp.UnixConnector(str(path), limit=0, force_close=True)


def free_port(host: str, port: int) -> int | None:
    """The port, if one could listen on it now. For 0, the system chooses one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        return None


def raise_descriptor_limit() -> int:
    """Returns how many descriptors may be used. Shells start programs with 256 on macOS, and 1,024 on Linux."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
