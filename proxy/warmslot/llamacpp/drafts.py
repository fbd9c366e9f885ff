"""Speculation, where it would give a wrong result.

Some kinds draft from earlier requests, whoever sent them. How many drafts were accepted shows in a reply's `timings`
and in its speed, and so gives away those requests' text. And with every kind, the server reports a drafted token as
certain, with no alternatives. No field of a request turns drafting off.
"""

import itertools
from collections.abc import Sequence

from warmslot.llamacpp.flags import without

PRIVATE_TYPE = "ngram-simple"
"""It looks in the request's own text, and keeps nothing. Every other n-gram type keeps a table that outlives it."""
_TYPE_FLAG = "--spec-type"
_DEFAULT_FLAG = "--spec-default"
_DYNAMIC_CACHE_FLAGS = ("-lcd", "--lookup-cache-dynamic")
_MODEL_FLAGS = ("-md", "--model-draft", "--spec-draft-model", "-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")


def are_on(args: Sequence[str]) -> bool:
    has_type = any(flag == _TYPE_FLAG and value != "none" for flag, value in itertools.pairwise(args))
    return has_type or any(flag in args for flag in (_DEFAULT_FLAG, *_MODEL_FLAGS))


def without_drafts(args: Sequence[str]) -> list[str]:
    """The flags that only tune drafting may stay."""
    return without(args, (_TYPE_FLAG, *_MODEL_FLAGS), [_DEFAULT_FLAG])


def pooling_flags(args: Sequence[str]) -> list[str]:
    """Those of `args` that keep drafts from one request for the next, as a user would look for them."""
    found = [flag for flag in args if flag in (_DEFAULT_FLAG, *_DYNAMIC_CACHE_FLAGS)]
    for flag, value in itertools.pairwise(args):
        if flag == _TYPE_FLAG:
            found += [f"{flag} {name}" for name in value.split(",") if _is_pooling(name)]
    return found


def without_pools(args: Sequence[str]) -> list[str]:
    """`args`, with `PRIVATE_TYPE` in place of each type that keeps drafts."""
    kept = []
    words = iter(args)
    for word in words:
        if word in _DYNAMIC_CACHE_FLAGS:
            next(words, None)
        elif word == _DEFAULT_FLAG:
            kept += [_TYPE_FLAG, PRIVATE_TYPE]
        elif word == _TYPE_FLAG:
            names = [PRIVATE_TYPE if _is_pooling(name) else name for name in next(words, "").split(",")]
            kept += [word, ",".join(dict.fromkeys(names))]
        else:
            kept.append(word)
    return kept


def _is_pooling(name: str) -> bool:
    return name.strip().startswith("ngram") and name.strip() != PRIVATE_TYPE
