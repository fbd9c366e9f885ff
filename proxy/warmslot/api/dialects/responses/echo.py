"""What a response repeats of its request. Open Responses wants each field, with the value that was in force."""

from typing import Any

from warmslot.plugin import JSON

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "presence_penalty": 0.0, "frequency_penalty": 0.0}
"""With llama-server's own defaults, for when no server of ours can be asked."""

_DEFAULTS: JSON = {
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "store": True,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
}
_ALWAYS = {"background": False, "service_tier": "default", "truncation": "disabled"}
"""Whatever was asked for."""


def echo_of(body: JSON) -> JSON:
    """`body` has been checked. It may also be a response that was stored with fewer fields."""
    echo = _filled(body, _DEFAULTS)
    echo = {field: echo[field] for field in _DEFAULTS}
    echo["tools"] = list(map(_tool, echo["tools"]))
    echo["text"] = echo["text"] | {"format": _format(echo["text"].get("format") or {})}
    if echo["reasoning"] is not None:
        echo["reasoning"] = _filled(echo["reasoning"], {"effort": None, "summary": None})
    if isinstance(echo["tool_choice"], dict) and echo["tool_choice"]["type"] == "allowed_tools":
        echo["tool_choice"] = _filled(echo["tool_choice"], {"mode": "auto"})
    return echo | _ALWAYS


def sampling_of(body: JSON, servers_defaults: JSON) -> JSON:
    # The server's floats have 32 bits, so it states 0.8 as 0.800000011920929.
    defaults = {field: round(servers_defaults.get(field, value), 6) for field, value in SAMPLING.items()}
    return _filled({field: body.get(field) for field in SAMPLING}, defaults)


def _tool(tool: JSON) -> JSON:
    if tool["type"] == "function":
        return _filled(tool, {"description": None, "parameters": None, "strict": False})
    if tool["type"] == "namespace":
        return _filled(tool, {"description": ""})
    return tool


def _format(form: JSON) -> JSON:
    form = _filled(form, {"type": "text"})
    if form["type"] == "json_schema":
        return _filled(form, {"name": "response", "description": None, "strict": False})
    return form


def _filled(given: JSON, defaults: dict[str, Any]) -> JSON:
    return given | {field: default for field, default in defaults.items() if given.get(field) is None}
