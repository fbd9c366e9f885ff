"""The bodies of Ollama's requests and errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from warmslot.plugin import JSON, RequestError

Texts = Annotated[list[str], Field(fail_fast=True)]


def error_body(error: RequestError) -> JSON:
    return {"error": error.message}


def _as_schema(form: Any) -> Any:
    return {"type": "object"} if form == "json" else form or None


def _as_list(texts: Any) -> Any:
    return [texts] if texts and isinstance(texts, str) else texts or []


class Body(BaseModel):
    """As in Go, in which Ollama is written, null means absent and unknown fields are dropped."""

    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: data[key] for key in data if data[key] is not None} if isinstance(data, dict) else data

    @classmethod
    def read(cls, body: JSON) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as failure:
            error = failure.errors()[0]
            param = ".".join(map(str, error["loc"]))
            problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
            raise RequestError(f"`{param}`: {problem}.", code="invalid_value", param=param) from None


class Named(Body):
    model: str = ""


class ShowBody(Named):
    name: str = ""
    """The older field. The CLI fills this one, and leaves `model` empty."""


class Function(Body):
    name: str
    arguments: JSON = Field(default_factory=dict)


class ToolCall(Body):
    id: str = ""
    function: Function


class ChatMessage(Body):
    role: str
    content: str = ""
    thinking: str = ""
    images: Texts = Field(default_factory=list)
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=1_000, fail_fast=True)
    tool_name: str = ""
    tool_call_id: str = ""


class Options(Body):
    """The other options are kept, to be passed on or reported."""

    model_config = ConfigDict(extra="allow")

    num_predict: int = -1


class Generation(Named):
    stream: bool = True
    format: Annotated[JSON | None, BeforeValidator(_as_schema)] = None
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    keep_alive: Any = None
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
