"""Sets, defaults or strips request fields, for a model or for one of its aliases."""

import copy
from typing import Any, Self

from pydantic import Field, model_validator

from warmslot.plugin import JSON, Plugin, Request, Settings, hook

_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_SCHEMAS = ("response_format", "json_schema")
_TEMPLATE_VARIABLES = "chat_template_kwargs"
# Warmslot has acted on these by the time a plugin is asked, or they are the question itself.
FIXED_FIELDS = ("model", "messages", "prompt", "stream", "stream_options", "n", "n_cmpl", "id_slot", "return_progress")


class Rules(Settings):
    """The fields have the names that `/v1/chat/completions` gives them, whichever API the client speaks.

    A name with dots is a path into an object, as in `chat_template_kwargs.enable_thinking`.
    """

    strip: list[str] = Field(default_factory=list)
    """Fields to take out of the request."""

    defaults: dict[str, Any] = Field(default_factory=dict)
    """Values for fields that the request lacks."""

    set: dict[str, Any] = Field(default_factory=dict)
    """Values that replace the request's."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        for name in (*self.strip, *self.defaults, *self.set):
            field, is_path, _ = name.partition(".")
            if field in FIXED_FIELDS or (is_path and field in ("tools", "tool_choice")):
                raise ValueError(f"`{name}` can't be changed by this plugin")
        for name, value in (*self.defaults.items(), *self.set.items()):
            if value is None:
                raise ValueError(f"`{name}` needs a value. To remove it, list it under `strip`")
            if name in _LIMITS and (type(value) is not int or not 1 <= value < 2**31):
                raise ValueError(f"`{name}` must be a whole number, 1 or more")
            if name == _TEMPLATE_VARIABLES and not isinstance(value, dict):
                raise ValueError(f"`{name}` must be lines of `key: value`")
            if name == "tools" or (name == "tool_choice" and value not in ("auto", "none", "required")):
                raise ValueError("`tools` can only be stripped, and `tool_choice` set to auto, none or required")
        return self


class ParametersSettings(Rules):
    aliases: dict[str, Rules] = Field(default_factory=dict)
    """More rules for requests that name the model by an alias. Where both give a value, the alias's wins."""


class Parameters(Plugin):
    settings: ParametersSettings

    @hook
    def rewrite_request(self, request: Request) -> None:
        alias = self.settings.aliases.get(request.requested_model)
        layers = [self.settings, alias] if alias else [self.settings]
        for name in (name for rules in layers for name in rules.strip):
            _strip(request, name)
        for rules in reversed(layers):
            _put(request, rules.defaults, override=False)
        for rules in layers:
            _put(request, rules.set, override=True)


def _strip(request: Request, name: str) -> None:
    *path, last = name.split(".")
    holder: Any = request.body
    for step in path:
        holder = holder.get(step) if isinstance(holder, dict) else None
    if isinstance(holder, dict):
        holder.pop(last, None)
    if name in _LIMITS:
        request.max_tokens = None
    elif name in ("tools", "tool_choice"):
        request.body.pop("tool_choice", None)
        request.allowed_tools = None
    elif name in _SCHEMAS:
        request.response_schemas = []
        for field in _SCHEMAS:
            request.body.pop(field, None)


def _put(request: Request, values: JSON, *, override: bool) -> None:
    body = request.body
    for name, value in values.items():
        if name in _LIMITS:
            request.max_tokens = value if override or request.max_tokens is None else request.max_tokens
        elif name == _TEMPLATE_VARIABLES:
            ours = copy.deepcopy(value)
            theirs = body.get(name) or {}
            body[name] = theirs | ours if override else ours | theirs
        elif name in _SCHEMAS:
            if override or not request.response_schemas:
                _strip(request, name)
                body[name] = copy.deepcopy(value)
        elif "." in name:
            _put_at(body, name.split("."), copy.deepcopy(value), override=override)
        elif override or name not in body:
            body[name] = [value] if name == "stop" and isinstance(value, str) else copy.deepcopy(value)


def _put_at(holder: JSON, path: list[str], value: Any, *, override: bool) -> None:
    name, *rest = path
    if not rest:
        if override or name not in holder:
            holder[name] = value
        return
    if holder.get(name) is None or (override and not isinstance(holder[name], dict)):
        holder[name] = {}
    if isinstance(holder[name], dict):
        _put_at(holder[name], rest, value, override=override)
