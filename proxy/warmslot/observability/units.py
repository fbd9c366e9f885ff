"""Numbers as people read them."""

from collections.abc import Mapping


def count(number: float) -> str:
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{suffix}"
    return f"{number / 1000:.0f}k" if number >= 100_000 else f"{number:,.0f}"


def counted(number: float, noun: str) -> str:
    return f"{count(number)} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for least, size, unit in ((2 * 86400, 86400, "days"), (7200, 3600, "h"), (120, 60, "min"), (1, 1, "s")):
        if seconds >= least:
            return f"{round(seconds / size, int(seconds < 10 * size)):g} {unit}"
    return f"{1000 * seconds:.0f} ms"


def size(number: float) -> str:
    return f"{round(number / 1024**3, 1):g} GB" if number >= 1024**3 else f"{number / 1024**2:.0f} MB"


def prefilled(slot: Mapping[str, int]) -> str:
    """How far a slot of the status has got with its prompt. It says 100% only at the end."""
    return f"{100 * max(slot['tokens'] - slot['unevaluated'], 0) // max(slot['tokens'], 1)}%"


def share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "0%"
