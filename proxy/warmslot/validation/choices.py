"""From one checked body to a request for each reply that it asks for."""

import itertools
from dataclasses import replace
from typing import Any

import orjson

from warmslot.plugin import JSON, Request
from warmslot.validation.chat import check_chat, check_prompt
from warmslot.validation.fields import invalid, levels, optional
from warmslot.validation.options import take_options
from warmslot.validation.sampling import check_sampling

MAX_CHOICES = 64
MAX_COPIED_VALUES = 2**19
MAX_COPIED_BYTES = 64 * 1024**2
"""Plugins change a body in place, so each choice gets a copy, and then a prompt of its own."""


def fan_out(body: JSON, origin: Request) -> list[Request]:
    """A request for each choice of each prompt. `origin` says who is asking, and for which `kind`."""
    prompts: list[JSON] = [{}]
    if origin.kind == "chat":
        check_chat(body)
    else:
        prompts = [{"prompt": prompt} for prompt in prompts_in(body.pop("prompt", None))]
    choices, seed = optional(body, "n", int, optional(body, "n_cmpl", int, 1)), optional(body, "seed", int, -1)
    if not 1 <= choices * len(prompts) <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}, counting every prompt")
    take_options(origin := replace(origin, body=body))
    check_sampling(body, origin)
    requests: list[Request] = []
    for index, own in enumerate(_unshared([body | prompt for prompt in prompts for _ in range(choices)])):
        if seed >= 0:
            own["seed"] = seed + index % choices
        identity = f"{origin.id}.{index}" if index else origin.id
        requests.append(replace(origin, id=identity, body=own, notes=dict(origin.notes), state={}))
    return requests


def prompts_in(prompt: Any) -> list[Any]:
    """An array with a token id in it is one prompt; any other is several."""
    if not isinstance(prompt, list) or any(isinstance(part, int) for part in prompt):
        check_prompt(prompt, "prompt")
        return [prompt]
    if not 1 <= len(prompt) <= MAX_CHOICES:
        raise invalid("prompt", f"must hold from 1 to {MAX_CHOICES} prompts")
    for index, one in enumerate(prompt):
        check_prompt(one, f"prompt[{index}]")
    return prompt


def _unshared(bodies: list[JSON]) -> list[JSON]:
    first, *others = bodies
    values = itertools.accumulate(sum(map(len, level)) for level in levels(others))
    if any(count > MAX_COPIED_VALUES for count in values):
        raise invalid("n", f"is too high for so large a request: its copies would hold over {MAX_COPIED_VALUES} values")
    if any(size > MAX_COPIED_BYTES for size in itertools.accumulate(len(orjson.dumps(one)) for one in others)):
        raise invalid("n", f"is too high for so large a request: its copies would take over {MAX_COPIED_BYTES} bytes")
    return [first, *map(_copy, others)]


def _copy(value: Any) -> Any:
    """Several times as quick as `copy.deepcopy`, which looks for cycles that JSON can't have."""
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if type(value) is list else value
