"""Comparing the shape of an answer with an SDK's type, or with another answer."""

import json

import pydantic


def conforms(kind, answer, *ours):
    """Nothing is coerced, and the only fields that the type does not know are named in `ours`."""
    read = kind.model_validate_json(json.dumps(answer), strict=True)
    unknown = {path.rpartition(".")[2] for path in _unknown(read, answer)}
    assert unknown <= {"warmslot", *ours}
    return read


def _unknown(read, sent, path=""):
    if isinstance(read, pydantic.BaseModel):
        names = {field.alias or name: name for name, field in type(read).model_fields.items()}
        for key, value in sent.items():
            yield from (
                _unknown(getattr(read, names[key]), value, f"{path}.{key}") if key in names else [f"{path}.{key}"]
            )
    elif isinstance(read, list):
        for one, value in zip(read, sent, strict=True):
            yield from _unknown(one, value, path)


def paths_in(value, path=""):
    """Every place in it that holds something, such as `.choices.delta.content`."""
    if isinstance(value, dict):
        return {found for key, member in value.items() for found in paths_in(member, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for member in value for found in paths_in(member, path)}
    return set() if value in (None, "") else {path}
