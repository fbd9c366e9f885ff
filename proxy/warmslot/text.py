"""Comparing long texts."""

import itertools
import operator
from typing import AnyStr

_SCANNED = 128
"""This few characters are quicker to scan than to halve."""


def common_length(a: AnyStr, b: AnyStr) -> int:
    """The length of the common prefix, found by halving so that the comparing is done in C."""
    low = 0
    high = min(len(a), len(b))
    if a.startswith(b) or b.startswith(a):
        return high
    while high - low > _SCANNED:
        middle = (low + high) // 2
        if a.startswith(b[low:middle], low):
            low = middle
        else:
            high = middle
    return next(itertools.compress(itertools.count(low), map(operator.ne, a[low:high], b[low:high])))
