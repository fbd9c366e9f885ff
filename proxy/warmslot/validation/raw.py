"""The bodies that go through no chat template: completions, infill, tokens, embeddings, reranking and decisions."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, AliasChoices, Discriminator, Field, Tag, model_validator

from warmslot.plugin import JSON, Typed
from warmslot.validation.chat import MAX_PARTS
from warmslot.validation.fields import MAX_INT, WHOLE, ByShape, Size, TokenId, at_most, between, invalid
from warmslot.validation.generation import MAX_CHOICES, GenerationBody
from warmslot.validation.json_size import characters_in

MAX_TEXT = 4 * 1024**2
"""Tokenizing takes 50 bytes of the server's memory a character."""
MAX_TOKENIZED = 2**21
MAX_TOKENIZED_WITH_PIECES = 2**19
"""Each byte may become a token, which takes us 60 bytes to pass on, or 300 with its piece."""
MAX_DETOKENIZED = 2**19
MAX_INPUTS = 2048
MAX_INPUT = 1024**2
MAX_QUESTIONS = 256

_MARKER = "<__media__>"
_PROMPT_SHAPES = "a string, an array of strings and token ids, or an object"

Pieces: TypeAlias = Annotated[list[Annotated[TokenId | str, ByShape("a string or a token id")]], Field(fail_fast=True)]
Positive: TypeAlias = Annotated[int, between(1, MAX_INT), WHOLE]


class MediaPrompt(Typed):
    prompt_string: str
    multimodal_data: Annotated[list[str], at_most(MAX_PARTS)] = Field(default_factory=list)


Prompt: TypeAlias = Annotated[str | Pieces | MediaPrompt, ByShape(_PROMPT_SHAPES)]


def as_several(given: Any) -> list[Any]:
    """An array with a token id in it is one prompt; any other is several."""
    is_one = not isinstance(given, list) or int in map(type, given)
    return [given] if is_one else given


def _one_or_several(one: Any, most: int) -> Any:
    several = Annotated[list[one], at_most(most), Field(min_length=1)]
    tags = {True: "<several>", False: "<one>"}
    return Annotated[
        Annotated[one, Tag("<one>")] | Annotated[several, Tag("<several>")],
        Discriminator(lambda given: tags[as_several(given) is given]),
    ]


Prompts = _one_or_several(Prompt, MAX_CHOICES)


class CompletionBody(GenerationBody):
    prompt: Prompts  # type: ignore[valid-type]


class InfillFile(Typed):
    text: str
    filename: str = ""


class InfillBody(GenerationBody):
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""
    input_extra: Annotated[list[InfillFile], at_most(MAX_PARTS)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _not_too_long(self) -> Self:
        files = [[file.text, file.filename] for file in self.input_extra]
        size = characters_in([self.input_prefix, self.input_suffix, self.prompt, files])
        if size > MAX_TEXT:
            problem = f"has {size} characters or tokens, and the limit is {MAX_TEXT}"
            raise invalid("input_prefix + input_suffix + input_extra", problem)
        return self

    @classmethod
    def check(cls, body: JSON) -> Self:
        checked = super().check(body)
        body |= checked.model_dump(include={"input_prefix", "input_suffix", "prompt", "input_extra"})
        return checked


class ForModel(Typed):
    model: str = ""


class TokenizeBody(ForModel):
    content: Annotated[str | Pieces, ByShape("a string, or strings and token ids"), Size(MAX_TOKENIZED)] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    @model_validator(mode="after")
    def _not_too_long(self) -> Self:
        pieces = [self.content] if isinstance(self.content, str) else self.content
        size = sum(len(piece.encode()) if isinstance(piece, str) else 1 for piece in pieces)
        limit = MAX_TOKENIZED_WITH_PIECES if self.with_pieces else MAX_TOKENIZED
        if size > limit:
            raise invalid("content", f"has {size} bytes or tokens, and the limit is {limit}")
        return self


class DetokenizeBody(ForModel):
    tokens: Annotated[list[TokenId], at_most(MAX_DETOKENIZED)] = Field(default_factory=list)


def _embeddable(prompt: str | list[int | str] | MediaPrompt) -> Any:
    """The pictures of a prompt do not count towards its size. An empty text has tokens on most models."""
    if prompt == []:
        raise ValueError("is empty")
    if isinstance(prompt, MediaPrompt) and len(prompt.multimodal_data) not in (0, prompt.prompt_string.count(_MARKER)):
        raise ValueError(f"needs one {_MARKER} in `prompt_string` for each entry of `multimodal_data`")
    Size(MAX_INPUT).check(prompt.prompt_string if isinstance(prompt, MediaPrompt) else prompt)
    return prompt


Inputs = _one_or_several(Annotated[Prompt, AfterValidator(_embeddable)], MAX_INPUTS)


class PoolingBody(ForModel):
    truncate: bool | None = None
    user: Any = None


class EmbeddingBody(PoolingBody):
    input: Inputs = Field(validation_alias=AliasChoices("input", "content"))  # type: ignore[valid-type]
    embd_normalize: Annotated[int, between(-1, 64), WHOLE] | None = None
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"


Passage: TypeAlias = Annotated[str, Size(MAX_INPUT)]


class Document(Typed):
    text: Passage


class RerankBody(PoolingBody):
    query: Passage
    documents: Annotated[
        list[Annotated[Passage | Document, ByShape("a string, or an object with `text`")]],
        at_most(MAX_INPUTS),
        Field(min_length=1, validation_alias=AliasChoices("documents", "texts")),
    ]
    top_n: Positive | None = None
    return_text: bool = False
    return_documents: bool = False


class DecisionBody(ForModel):
    state: Annotated[Any, Size(MAX_TEXT)]
    questions: Annotated[JSON, Field(min_length=1, max_length=MAX_QUESTIONS), Size(MAX_TEXT)]
