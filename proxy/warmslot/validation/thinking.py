"""The ways in which chat clients turn thinking on or off, put in the one form that every template gets."""

from warmslot.plugin import JSON, Typed

_FOREIGN = ("thinking", "enable_thinking", "reasoning")
"""Of Anthropic's and DeepSeek's APIs, of Qwen's, and of OpenRouter's. llama-server reads none."""


class Thinking(Typed):
    type: str = ""


class Reasoning(Typed):
    effort: str = ""
    enabled: bool | None = None


class Switches(Typed):
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning | bool | None = None

    @property
    def is_on(self) -> bool | None:
        if self.enable_thinking is not None:
            return self.enable_thinking
        if isinstance(self.thinking, Thinking):
            return self.thinking.type != "disabled" if self.thinking.type else None
        if self.thinking is not None:
            return self.thinking
        return self.reasoning.enabled if isinstance(self.reasoning, Reasoning) else self.reasoning


def take_thinking(body: JSON) -> None:
    """A template variable that the client has set itself wins."""
    is_on = None
    if given := {name: body.pop(name) for name in _FOREIGN if name in body}:
        switches = Switches.read(given)
        is_on = switches.is_on
        if isinstance(switches.reasoning, Reasoning) and switches.reasoning.effort:
            body.setdefault("reasoning_effort", switches.reasoning.effort)
    # The server takes this for a switch itself, but `--reasoning on` overrules it there.
    if is_on is None and body.get("reasoning_effort") == "none":
        is_on = False
    variables = body.get("chat_template_kwargs") or {}
    if is_on is not None and isinstance(variables, dict):
        body["chat_template_kwargs"] = {"enable_thinking": is_on} | variables
