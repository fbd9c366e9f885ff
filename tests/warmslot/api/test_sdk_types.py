"""Every field and every kind of object in the SDKs' own request types is served, reported or refused by name."""

import collections
import copy
import functools
import re
import types
import typing

import pydantic
import pytest
from anthropic.types import message_create_params as messages_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import Response
from openai.types.responses import response_create_params as responses_params
from typing_extensions import is_typeddict

from tests.support.dialects import parsed
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat, TextCompletion
from warmslot.api.dialects.responses import Responses
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.errors import RequestError
from warmslot.pipeline.json_list import dumps
from warmslot.plugin import Reply, ScopedCache
from warmslot.plugin_manager.database import Database

# Labels, the vendor's notes on earlier replies, hints on caching, and what is always so here.
WITHOUT_EFFECT = re.compile(
    r"\.(user|metadata|safety_identifier|id|status|phase|caller|signature|encrypted_content|annotations|citations"
    r"|cache_control|prompt_cache_\w+|strict|eager_input_streaming|betas|user_profile_id|workspace_id)\b"
    r"|output_text\)\.logprobs|_call\)\.async|_output\)\.name|input_audio\)\.format|\.service_tier|\.type$"
    # Examples that happen to say nothing new: a second tool "a", a second thought "a", and a message with no content.
    r"|^\.input\((developer|tool_search_output)\)$|\(reasoning\)\.content$|^\.messages\(system\)$"
)
# What llama-server reads of a body that is passed on as it is.
SERVER_READS = {"messages", "prompt", "tools", "tool_choice", "parallel_tool_calls", "response_format", "seed", "stop"}
SERVER_READS |= {"temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "reasoning_effort"}
SERVER_READS |= {"logprobs", "top_logprobs"}

fields_of = functools.cache(typing.get_type_hints)


def examples(kind):
    """The smallest value of each of a type's alternatives."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [value for one in arguments if one is not type(None) for value in examples(one)]
    if origin is typing.Literal:
        return list(arguments)
    if is_typeddict(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        required = [name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required]
        required += hints.keys() & {"image_url"}  # Optional only because a `file_id` may stand for it.
        return [{name: examples(fields_of(kind)[name])[0] for name in required}]
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return []  # A reply's block, sent back. Each has a request type of its own.
    if len(arguments) == 1:
        return [[value] for value in examples(arguments[0])]
    return {str: ["a"], int: [2], float: [0.5], bool: [True, False]}.get(kind, [{"a": "a"}])


def changes(kind, path="", given=None):
    """A name, a value, and that value with one more field or member, for everything that a type can express."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for one in arguments:
            yield from changes(one, path)
    elif is_typeddict(kind):
        base = given or examples(kind)[0]
        path += f"({label})" if (label := base.get("role") or base.get("type")) else ""
        for name, field in fields_of(kind).items():
            if name not in base:
                yield from ((f"{path}.{name}", base, base | {name: value}) for value in examples(field) if value != {})
            for place, before, after in changes(field, f"{path}.{name}"):
                yield place, base | {name: before}, base | {name: after}
    elif origin and origin is not typing.Literal and len(arguments) == 1:
        first, *others = examples(arguments[0])
        for other in others:
            if isinstance(other, dict):
                yield f"{path}({other.get('role') or other.get('type')})", [first], [first, other]
        yield from ((place, [before], [after]) for place, before, after in changes(arguments[0], path))


def responses():
    return Responses(lambda _: ResponseStore(Database(None, 2**20), "", 2**20, 2**20, ScopedCache(0)))


def effect(dialect, body):
    call = parsed(dialect(), copy.deepcopy(body))
    request = call.requests[0]
    read = {key: value for key, value in request.body.items() if key in SERVER_READS or value != body.get(key)}
    kept = None
    if dialect is responses:
        response = call.whole([Reply(reasoning="Hm")])
        kept = response["store"], [item.get("summary") for item in response["output"]]
    return request.notes, (read, request.max_tokens, len(call.requests), call.stops, call.wants_usage, kept)


HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"messages": HELLO, "logprobs": True, "tools": [{"type": "function", "function": {"name": "a"}}]}
MESSAGES = {"messages": HELLO, "max_tokens": 9, "tools": [{"name": "a"}]}
RESPONSES = {"input": "Hello", "tools": [{"type": "function", "name": "a"}]}
ELSEWHERE = "files|PDF|no stored item|^(conversation|prompt|previous_response_id|tool_choice)"
"""What lies on the vendor's servers, and a choice of one of its hosted tools."""


@pytest.mark.parametrize(
    ("dialect", "params", "given", "refused"),
    [
        (Chat, chat_params.CompletionCreateParamsBase, CHAT, r"file|^tool_choice\S*function|^logit_bias"),
        (TextCompletion, text_params.CompletionCreateParamsBase, {"prompt": "Hello"}, "echo|suffix|^logit_bias"),
        (responses, responses_params.ResponseCreateParamsBase, RESPONSES, ELSEWHERE),
        (Messages, messages_params.MessageCreateParamsBase, MESSAGES, "file"),
        (Messages, beta_params.MessageCreateParamsBase, MESSAGES, "file"),
    ],
    ids=["chat", "text", "responses", "messages", "beta"],
)
def test_nothing_is_dropped_in_silence(dialect, params, given, refused):
    noticed, refusals = collections.defaultdict(bool), set()
    for path, before, after in changes(params, given=given | {"model": "a"}):
        try:
            notes, served = effect(dialect, after)
            noticed[path] |= bool(notes) or served != effect(dialect, before)[1]
        except RequestError as error:
            noticed[path] = True
            refusals.add(f"{error.param}: {error.message}")
    assert len(noticed) > 10
    assert [path for path, seen in noticed.items() if not seen and not WITHOUT_EFFECT.search(path)] == []
    assert [refusal for refusal in refusals if not re.search(f"{refused}|second tool|is empty", refusal)] == []


def test_a_response_is_valid_whatever_it_repeats_of_its_request():
    valid = 0
    for path, _, body in changes(responses_params.ResponseCreateParamsBase, given=RESPONSES):
        if not path.startswith(".input"):
            try:
                call = parsed(responses(), copy.deepcopy(body), model="a")
            except RequestError:
                continue
            valid += bool(Response.model_validate_json(dumps(call.whole([Reply(content="OK")]))))
    assert valid > 100
