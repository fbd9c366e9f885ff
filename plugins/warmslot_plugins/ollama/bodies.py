"""The bodies of Ollama's requests and errors."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from warmslot.plugin import JSON, RequestError, Typed

Texts = Annotated[list[str], Field(fail_fast=True)]


def error_body(error: RequestError) -> JSON:
    return {"error": error.message}


def _as_schema(form: Any) -> Any:
    return {"type": "object"} if form == "json" else form or None


def _as_list(texts: Any) -> Any:
    return [texts] if texts and isinstance(texts, str) else texts or []


class Named(Typed):
    model: str = ""


class ShowBody(Named):
    name: str = ""
    """The older field. The CLI fills this one, and leaves `model` empty."""


class PullBody(ShowBody):
    stream: bool = True


class Function(Typed):
    name: str
    arguments: JSON = Field(default_factory=dict)


class ToolCall(Typed):
    id: str = ""
    function: Function


class ChatMessage(Typed):
    role: str
    content: str = ""
    thinking: str = ""
    images: Texts = Field(default_factory=list)
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=1_000, fail_fast=True)
    tool_name: str = ""
    tool_call_id: str = ""


class Options(Typed):
    """The other options are in `model_extra`. Sliders send whole numbers as floats, so this is not strict."""

    model_config = ConfigDict(strict=False)

    num_predict: int = -1


class Generation(Named):
    stream: bool = True
    format: Annotated[JSON | None, BeforeValidator(_as_schema)] = None
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    keep_alive: Any = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    options: Options = Field(default_factory=Options)


class ChatBody(Generation):
    messages: list[ChatMessage] = Field(default_factory=list, max_length=10_000, fail_fast=True)
    tools: list[JSON] = Field(default_factory=list, max_length=1_000, fail_fast=True)


class GenerateBody(Generation):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Texts = Field(default_factory=list)
    context: list[int] = Field(default_factory=list, fail_fast=True)


class EmbedBody(Named):
    input: Annotated[Texts, BeforeValidator(_as_list)] = Field(default_factory=list)
    truncate: bool = True
    dimensions: int = Field(0, ge=0)


class EmbedOneBody(Named):
    prompt: str = ""
