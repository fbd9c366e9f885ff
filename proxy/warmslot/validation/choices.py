"""From one checked body to a request for each reply that it asks for."""

import itertools
import re
from dataclasses import replace
from typing import Any

import orjson

from warmslot.plugin import JSON, Request
from warmslot.validation.chat import ChatBody
from warmslot.validation.fields import invalid
from warmslot.validation.generation import MAX_CHOICES, GenerationBody
from warmslot.validation.grammar_cost import affordable
from warmslot.validation.json_size import characters_in, levels
from warmslot.validation.options import take_options
from warmslot.validation.raw import CompletionBody, InfillBody, as_several
from warmslot.validation.reply_schemas import take_response_schemas, take_tool_schemas
from warmslot.validation.schema_cost import bound_schemas

RANDOM_SEED = 2**32 - 1
"""The server keeps 32 bits of a seed, and draws one of its own for this value, which is also -1."""
MAX_COPIED_VALUES = 2**19
MAX_COPIED_BYTES = 64 * 1024**2
"""Plugins change a body in place, so each choice gets a copy, and then a prompt of its own."""
_CONTAINERS = (dict, list)
_SEARCHED_KEYWORD = re.compile(rb'"(?:pattern":"|anyOf"|oneOf"|allOf"|multipleOf")')


def fan_out(body: JSON, origin: Request, *, is_infill: bool = False) -> list[Request]:
    """A request for each choice of each prompt. `origin` says who is asking, and for which `kind`."""
    checked = _model_for(origin, is_infill).check(body)
    choices = checked.n or checked.n_cmpl
    prompts: list[JSON] = [{}]
    if origin.kind != "chat":
        prompts = [{"prompt": prompt} for prompt in as_several(body.pop("prompt"))]
    if choices * len(prompts) > MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}, counting every prompt")
    origin = replace(origin, body=body, notes=dict(origin.notes), choices=choices * len(prompts))
    take_options(origin)
    _check_constraints(origin)
    seed = checked.seed % 2**32
    first, *others = (replace(origin, body=body | prompt) for prompt in prompts for _ in range(choices))
    _check_copies([request.body for request in others])
    requests = [first, *map(copy_of, others)]
    for index, request in enumerate(requests):
        if index:
            request.id = f"{origin.id}.{index}"
        if "seed" in request.body:
            request.body["seed"] = -1 if seed == RANDOM_SEED else (seed + index % choices) % RANDOM_SEED
    return requests


def copy_of(request: Request) -> Request:
    """A request that shares nothing with this one that plugins change in place."""
    return replace(
        request,
        body=_copy(request.body),
        notes=_copy(request.notes),
        allowed_tools=_copy(request.allowed_tools),
        response_schemas=list(request.response_schemas),
        tool_schemas=dict(request.tool_schemas),
        pinned=list(request.pinned),
        state=dict(request.state),
    )


def is_slow_to_check(body: JSON) -> bool:
    """Whether `fan_out` may take long even for a small body, as it has copies to make or a grammar to search."""
    if body.get("grammar") or any(body.get(name) not in (None, 1) for name in ("n", "n_cmpl")):
        return True
    schemas = [body[name] for name in ("tools", "response_format", "json_schema") if name in body]
    return bool(schemas) and bool(_SEARCHED_KEYWORD.search(orjson.dumps(schemas)))


def _model_for(origin: Request, is_infill: bool) -> type[GenerationBody]:
    if origin.kind == "chat":
        return ChatBody
    return InfillBody if is_infill else CompletionBody


def _check_constraints(origin: Request) -> None:
    """Check what constrains a reply: schemas, tools and grammars."""
    body = origin.body
    form = body.get("response_format", {})
    tools = body.get("tools", []) if origin.kind == "chat" else []
    if tools:
        take_tool_schemas(origin)
    take_response_schemas(origin)
    bound_schemas(origin)

    must_end = "json_schema" in body or form.get("type", "text") != "text"
    must_end = must_end or (bool(tools) and body.get("tool_choice") != "none")
    if body.get("grammar"):
        try:
            body["grammar"], always_goes_on = affordable(body["grammar"])
        except ValueError as error:
            raise invalid("grammar", f"is not valid: {error}") from None
        must_end = must_end or not always_goes_on
    if must_end and body.get("ignore_eos"):
        raise invalid("ignore_eos", "can't be used with a schema, tools, or a grammar that can come to an end")


def _check_copies(bodies: list[JSON]) -> None:
    values = itertools.accumulate(sum(map(len, level)) for level in levels(bodies))
    if any(count > MAX_COPIED_VALUES for count in values):
        raise invalid("n", f"is too high for so large a request: its copies would hold over {MAX_COPIED_VALUES} values")
    if characters_in(bodies) > MAX_COPIED_BYTES:
        problem = f"is too high for so large a request: its copies would hold over {MAX_COPIED_BYTES} characters"
        raise invalid("n", problem)


def _copy(value: Any) -> Any:
    """Several times as quick as `copy.deepcopy`, which looks for cycles that JSON can't have. Strings are shared."""
    if type(value) is dict:
        return {key: _copy(member) if type(member) in _CONTAINERS else member for key, member in value.items()}
    if type(value) is list:
        return [_copy(member) if type(member) in _CONTAINERS else member for member in value]
    return value
