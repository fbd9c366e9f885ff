"""`warmslot describe`."""


def describe() -> None:
    """Ask a vision model about many pictures."""
