"""The ways in which chat clients turn thinking on or off, put in the one form that every template gets."""

from warmslot.plugin import JSON

_FOREIGN = ("enable_thinking", "thinking", "reasoning")
"""Of Qwen's API, of Anthropic's and DeepSeek's, and of OpenRouter's, by precedence.

llama-server reads none of them, so clients send them in any form, and a form that is unknown here is no error.
"""
_WORDS = {
    **dict.fromkeys(("enabled", "adaptive", "true", "on"), True),
    **dict.fromkeys(("disabled", "false", "off", "none"), False),
}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_MAX_EFFORT_CHARS = 256


def take_thinking(body: JSON) -> None:
    given = {name: body.pop(name) for name in _FOREIGN if name in body}
    if effort := _effort(given.get("reasoning")):
        body.setdefault("reasoning_effort", effort)
    switches = [_switch(value) for value in given.values()]
    # The server takes this for a switch itself, but `--reasoning on` overrules it there.
    if body.get("reasoning_effort") == "none":
        switches.append(False)
    is_on = next((switch for switch in switches if switch is not None), None)
    if is_on is not None:
        set_thinking(body, enabled=is_on)


def set_thinking(body: JSON, *, enabled: bool) -> None:
    """A template variable that the client has set itself wins."""
    variables = body.get("chat_template_kwargs") or {}
    if isinstance(variables, dict):  # Anything else is refused with the rest of the body.
        body["chat_template_kwargs"] = {"enable_thinking": enabled} | variables


def _switch(value: object) -> bool | None:
    match value:
        case bool(is_on) | {"enabled": bool(is_on)}:
            return is_on
        case str(word) | {"type": str(word)}:
            return _WORDS.get(word.lower())
        case 0 | 1:
            return bool(value)
    return None


def _effort(reasoning: object) -> str | None:
    match reasoning:
        case {"effort": str(effort)}:
            return effort[:_MAX_EFFORT_CHARS]
        case str(effort) if effort in _EFFORTS:
            return effort
    return None
