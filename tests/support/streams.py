"""Texts as a stream may cut them."""

import itertools


def cut(text, sizes):
    """Into pieces of these sizes, in turn."""
    ends = itertools.takewhile(lambda end: end < len(text), itertools.accumulate(itertools.cycle(sizes)))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]
