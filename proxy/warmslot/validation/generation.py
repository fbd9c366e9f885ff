"""Every field that llama-server reads when it generates, with the type, range and size that it can bear.

The server samples for all slots in one thread, so what one request costs there, every other request waits for.
"""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from warmslot.plugin import JSON, Typed
from warmslot.validation.fields import (
    MAX_INT,
    MAX_NUMBER,
    WHOLE,
    ByShape,
    Count,
    CountOrNone,
    Number,
    Size,
    TokenId,
    Whole,
    at_most,
    between,
    or_string,
    refused_if_set,
)
from warmslot.validation.options import WHOLE_CONTEXT, Options

MAX_CHOICES = 64
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_LOGPROBS = 100
MAX_ADAPTERS = 1024
MAX_SAMPLERS = 32
MAX_BREAKERS = 64
"""The server searches its whole vocabulary for each of `dry_sequence_breakers`."""
MAX_INFILL_CANDIDATES = 256
"""The `infill` sampler compares each candidate with every other."""
MAX_MARKERS = 64
MAX_BIASES = 2**16
"""Each character of a text in `logit_bias` may become a token with a bias of its own."""

_SAMPLER_LETTERS = {"k": "topk", "i": "infill", "d": "dry"}
"""Of the samplers whose place or number matters."""

Word: TypeAlias = Annotated[str, Size(256)]
Passage: TypeAlias = Annotated[str, Size(2**14)]
Stop: TypeAlias = Annotated[str, Size(MAX_STOP_CHARS)]
Markers: TypeAlias = Annotated[list[Word], at_most(MAX_MARKERS)]
ResponseFields: TypeAlias = Annotated[list[Word], at_most(256)]
Logprobs: TypeAlias = Annotated[int, between(-1, MAX_LOGPROBS), WHOLE]
LogprobsOrSwitch: TypeAlias = Annotated[bool | Logprobs, ByShape("true, false or a whole number"), WHOLE]
Window: TypeAlias = Annotated[CountOrNone, AfterValidator(lambda tokens: min(tokens, WHOLE_CONTEXT))]
Bias: TypeAlias = Annotated[float | bool, ByShape("a number or false")]
BiasPair: TypeAlias = Annotated[list[Annotated[float | str | bool, ByShape("a token or a bias")]], at_most(2)]
Biases: TypeAlias = Annotated[
    Annotated[dict[str, Bias], Field(max_length=MAX_BIASES)] | Annotated[list[BiasPair], at_most(MAX_BIASES)],
    ByShape("an object, or an array of pairs"),
    Size(2**19),
]
Samplers: TypeAlias = Annotated[
    Annotated[list[Word], at_most(MAX_SAMPLERS)] | Annotated[str, Size(MAX_SAMPLERS)],
    ByShape("an array of names, or a string of letters"),
]


def _names_of(samplers: list[str] | str) -> list[str]:
    """The server takes several spellings of each."""
    if isinstance(samplers, str):
        return [_SAMPLER_LETTERS.get(letter, letter) for letter in samplers]
    return [name.lower().replace("_", "").replace("-", "") for name in samplers]


class Adapter(Typed):
    id: Count
    scale: Number


Adapters: TypeAlias = Annotated[list[Adapter], at_most(MAX_ADAPTERS)]


class Trigger(Typed):
    type: Literal[0, 1]
    """A token or a word. The other types are regular expressions, which the server runs with no bound."""
    value: Word
    token: TokenId | None = None


class Delimiter(Typed):
    role: Word = ""
    delimiter: Word = ""


class NamedSchema(Typed):
    definition: JSON | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Word = "text"
    json_schema: NamedSchema | None = None


class StreamOptions(Typed):
    include_usage: bool = False


class Delivery(Typed):
    """Who answers, and how. Every API's body has these, and they do not go on to the server."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class GenerationBody(Options):
    """An absent field is not filled in: the server has its own defaults. Fields that are not named go on unread."""

    n: Annotated[int, between(1, MAX_CHOICES), WHOLE] | None = None
    n_cmpl: Annotated[int, between(1, MAX_CHOICES), WHOLE] = 1
    seed: Whole = -1

    # When to stop.
    stop: Annotated[list[Stop], at_most(MAX_STOPS), or_string(lambda one: [one])] = Field(default_factory=list)
    ignore_eos: bool = False
    n_indent: Count = 0
    t_max_predict_ms: Annotated[int, between(-1, 2**53), WHOLE] = -1

    # The cache and the model.
    cache_prompt: bool = True
    n_keep: CountOrNone = 0
    n_discard: Annotated[int, between(-1, 2**24), WHOLE] = 0
    n_cache_reuse: Count = 0
    message_delimiters: Annotated[list[Delimiter], at_most(MAX_MARKERS)] = Field(default_factory=list)
    lora: Adapters = Field(default_factory=list)

    # Sampling.
    temperature: Number = 1
    dynatemp_range: Number = 0
    dynatemp_exponent: Number = 1
    top_k: Annotated[float, between(-MAX_INT, MAX_INT)] = 40
    top_p: Number = 1
    min_p: Number = 0
    typical_p: Number = 1
    top_n_sigma: Number = -1
    min_keep: Count = 0
    xtc_probability: Number = 0
    xtc_threshold: Number = 0
    mirostat: Annotated[int, between(0, 2), WHOLE] = 0
    mirostat_tau: Number = 5
    mirostat_eta: Number = 0
    adaptive_target: Number = -1
    adaptive_decay: Number = 0
    repeat_last_n: Window = 0
    repeat_penalty: Annotated[float, Field(gt=0, le=MAX_NUMBER)] = 1
    presence_penalty: Number = 0
    frequency_penalty: Number = 0
    dry_multiplier: Number = 0
    dry_base: Number = 1
    dry_allowed_length: Count = 0
    dry_penalty_last_n: Window = 0
    dry_sequence_breakers: Annotated[list[Word], at_most(MAX_BREAKERS)] = Field(default_factory=list)
    logit_bias: Biases = Field(default_factory=list)
    samplers: Samplers = Field(default_factory=list)
    backend_sampling: bool = False

    # Speculation, which only older builds take from a request.
    draft_most: Annotated[int, between(0, 256), WHOLE] = Field(0, alias="speculative.n_max")
    draft_least: Annotated[int, between(0, 256), WHOLE] = Field(0, alias="speculative.n_min")
    draft_probability: Number = Field(0, alias="speculative.p_min")

    # Constraints. What they cost is bounded in `grammar_cost` and `schema_cost`.
    response_format: ResponseFormat | None = None
    json_schema: JSON | None = None
    grammar: str = ""
    grammar_type: Word = ""
    grammar_lazy: bool = False
    grammar_triggers: Annotated[list[Trigger], at_most(MAX_MARKERS)] = Field(default_factory=list)
    preserved_tokens: Annotated[list[Word], at_most(1024)] = Field(default_factory=list)

    # Reasoning.
    reasoning_format: Word = ""
    reasoning_control: bool = False
    reasoning_budget_tokens: CountOrNone = -1
    reasoning_budget_start_tag: Word = ""
    reasoning_budget_end_tag: Word = ""
    reasoning_budget_end_tags: Markers = Field(default_factory=list)
    reasoning_budget_message: Passage = ""

    # How the server parses the reply. For a chat, it takes these from the template.
    generation_prompt: Passage = ""
    parse_tool_calls: bool = False
    chat_format: Annotated[Any, refused_if_set("is for the server to choose")] = None
    chat_parser: Annotated[Any, refused_if_set("is for the server to choose")] = None
    continue_final_message: Annotated[bool | Word, ByShape("true, false or a string")] = False
    echo: bool = False

    # What the answer holds.
    n_probs: Logprobs = 0
    logprobs: LogprobsOrSwitch = False
    post_sampling_probs: bool = False
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    verbose: bool = False
    response_fields: ResponseFields = Field(default_factory=list)

    @field_validator("logit_bias")
    @classmethod
    def _few_tokens(cls, biases: Any) -> Any:
        targets = biases if isinstance(biases, dict) else [pair[0] for pair in biases if pair]
        texts = [target for target in targets if isinstance(target, str) and not target.isdecimal()]
        Size(MAX_BIASES).check(texts)
        return biases

    @field_validator("samplers")
    @classmethod
    def _affordable(cls, samplers: list[str] | str, info: ValidationInfo) -> list[str] | str:
        names = _names_of(samplers)
        if names.count("dry") > 1 or names.count("infill") > 1:
            raise ValueError("may name `dry` and `infill` only once")
        if "infill" in names:
            follows_top_k = "topk" in names[: names.index("infill")]
            if not (follows_top_k and 1 <= info.data.get("top_k", 0) <= MAX_INFILL_CANDIDATES):
                raise ValueError(f"may have `infill` only after a `top_k` of 1 to {MAX_INFILL_CANDIDATES}")
        return samplers

    @classmethod
    def check(cls, body: JSON) -> Self:
        """As `read`. The body, which goes on to the server, loses its nulls and gets its numbers as they were read."""
        checked = cls.read(body)
        for name, value in list(body.items()):
            if value is None:
                del body[name]
            elif type(value) in (int, float) and name in checked.__dict__:
                read = checked.__dict__[name]
                body[name] = read if type(read) is int else value
        if "infill" in _names_of(checked.samplers):
            body.setdefault("top_k", int(checked.top_k))  # The server's own default may be no limit.
        if "stop" in body:
            body["stop"] = [stop for stop in checked.stop if stop]
        return checked
