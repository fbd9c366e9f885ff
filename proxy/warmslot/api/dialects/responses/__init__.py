"""OpenAI's Responses API."""

import time
from collections.abc import Callable, Sequence

import orjson

from warmslot.api.dialects import unserved
from warmslot.api.dialects.blocks import Block, BlockDialect, arguments_object, reasoning_tokens
from warmslot.api.dialects.custom_tools import custom_input
from warmslot.api.dialects.responses import compaction
from warmslot.api.dialects.responses.echo import echo_of, sampling_of
from warmslot.api.dialects.responses.events import Events
from warmslot.api.dialects.responses.items import History
from warmslot.api.dialects.responses.listed_items import listed
from warmslot.api.dialects.responses.options import translate_options
from warmslot.api.dialects.responses.request import BroughtTools, ResponsesRequest
from warmslot.api.dialects.responses.store import Question, ResponseStore
from warmslot.api.dialects.responses.stored import UNFINISHED
from warmslot.api.dialects.responses.tools import SEARCH, Toolbox
from warmslot.api.dialects.translation import ONE_CHOICE
from warmslot.errors import RequestError, openai_error
from warmslot.plugin import JSON, Call, Delta, Message, Reply, Request
from warmslot.validation.fields import invalid

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Responses(BlockDialect):
    unserved = unserved.RESPONSES

    def __init__(
        self, store_of: Callable[[Call], ResponseStore], sampling_defaults: Callable[[str], JSON] = lambda model: {}
    ) -> None:
        super().__init__()
        self._store_of = store_of
        self._sampling_defaults = sampling_defaults
        self._earlier: list[Message] = []
        self._events = Events()
        self._cut: Block | None = None

    async def read(self, call: Call) -> JSON:
        body = await call.json()
        self._store = self._store_of(call)
        previous = body.get("previous_response_id")
        if isinstance(previous, str):
            self._earlier = await self._store.history(previous)
        return body

    def translate(self, body: JSON, origin: Request) -> JSON:
        request = ResponsesRequest.read(body)
        echo = echo_of(body)
        # Encoded now, since checks and plugins change tools and messages in place.
        self._echo = echo | {field: orjson.Fragment(orjson.dumps(echo[field])) for field in ("tools", "text")}
        self._wants_summary = request.reasoning.wants_summary
        self._toolbox = Toolbox(request.tools, origin)
        history = History(self._toolbox, self._store, origin)
        history.read(request.input)
        self._compacts = history.ends_with_trigger
        if body.get("input") is None and not self._earlier:
            raise invalid("input", "is required")
        messages = [*self._earlier, *history.messages]
        if not (messages or request.instructions):
            raise invalid("input", "is empty")
        self._question = self._to_store(body, history, origin) if request.store else None
        origin.stored_conversation = self._store.conversation

        body = translate_options(request)
        instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
        body |= {"messages": [*instructions, *messages], "tool_choice": self._toolbox.choice(request.tool_choice)}
        if functions := self._toolbox.offer.functions:
            body |= {"tools": functions, "parallel_tool_calls": request.parallel_tool_calls}
        if self._compacts:
            compaction.ask_for_summary(body, origin)
        return body | ONE_CHOICE

    def whole(self, replies: Sequence[Reply]) -> JSON:
        reply = self.within_limit(0, replies[0])
        if self._compacts:
            return self._compacted(reply)
        self.take_whole(reply)
        self._mark_cut(reply)
        return self._answered(reply)

    def start(self) -> bytes:
        return self._events.status("created", self._response()) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self._events.status("in_progress", self._response())

    def delta(self, index: int, delta: Delta) -> bytes:
        data = b""
        if progress := delta.extra.get("prompt_progress"):
            data = self._events.status("in_progress", self._response(), prompt_progress=progress)
        if self._compacts:
            return data
        self._events.timings = _timings(delta)
        return data + super().delta(index, delta)

    def opening(self, block: Block) -> bytes:
        return self._events.opening(self._item(block))

    def piece(self, block: Block, text: str, logprobs: Sequence[JSON]) -> bytes:
        return self._events.piece(text, logprobs)

    def closing(self, block: Block) -> bytes:
        return self._events.closing(self._item(block))

    def end_choice(self, index: int, reply: Reply) -> bytes:
        reply = self.within_limit(index, reply)
        if self._compacts:
            response = self._compacted(reply)
            data = self._events.whole(response["output"][0])
        else:
            self._mark_cut(reply)
            data = self.close_blocks()
            response = self._answered(reply)
        return data + self._events.status(response["status"], response, **_timings(reply))

    def failure(self, error: RequestError) -> bytes:
        """Codex reads the second event. The SDKs raise only for an `error` field, which the first has."""
        detail = openai_error(error)["error"]
        failed = {"status": "failed", "error": {"code": _failure_code(error), "message": error.message}}
        alarm = self._events.event("error", detail | {"type": "error", "error": detail})
        return alarm + self._events.status("failed", self._response() | failed)

    def _to_store(self, body: JSON, history: History, origin: Request) -> Question:
        self._store.conversation = self._store.conversation or origin.id
        if not self._compacts:
            return Question.of(history.messages, body.get("input"), history.tools)
        tools = BroughtTools.joined([*self._store.earlier_tools, history.tools])
        question = Question.of(history.messages, body.get("input"), tools)
        question.kept = orjson.dumps(list(filter(compaction.outlasts, [*self._earlier, *history.messages])))
        return question

    def _mark_cut(self, reply: Reply) -> None:
        if reply.finish_reason == "length" and self.blocks:
            self._cut = self.blocks[-1]

    def _answered(self, reply: Reply) -> JSON:
        outcome: JSON = {"output": list(map(self._item, self.blocks))}
        if reply.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            outcome |= {"status": "incomplete", "completed_at": None, "incomplete_details": details}
        return self._finished(reply, outcome, reply.message)

    def _compacted(self, reply: Reply) -> JSON:
        """A summary that met its limit is still sent as completed: a client has no other way to go on."""
        summary = compaction.summary_of(reply, self.requests[0])
        item = compaction.as_item(summary, f"cmp_{self.id}_0")
        return self._finished(reply, {"output": [item]}, compaction.as_message(summary))

    def _finished(self, reply: Reply, outcome: JSON, answer: Message) -> JSON:
        response = self._response() | {
            "status": "completed",
            "completed_at": int(time.time()),
            **outcome,
            "usage": _usage(reply),
            **_timings(reply),
            **self.notes(0),
        }
        if not self._question:
            return response
        request = self.requests[0]
        self._question.note_rewrites(request.rewrites)
        if problem := self._store.put(response, self._question, [answer], is_confidential=request.is_confidential):
            request.notes["not_stored"] = problem
            response |= {"store": False, **self.notes(0)}
        return response

    def _response(self) -> JSON:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            **UNFINISHED,
            **self._echo,
            **sampling_of(self.requests[0].body, self._sampling_defaults(self.model)),
        }

    def _item(self, block: Block) -> JSON:
        status = "incomplete" if block is self._cut else "completed"
        item = {"id": f"{_PREFIXES[block.kind]}_{self.id}_{block.index}", "status": status}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": block.logprobs}
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        if block.kind == "call":
            return self._call_item(block, item | {"call_id": block.call_id})
        # The reasoning stands in one place only, as some clients show both.
        if self._wants_summary:
            return {"type": "reasoning", **item, "summary": [{"type": "summary_text", "text": block.text}]}
        return {"type": "reasoning", **item, "summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}

    def _call_item(self, block: Block, item: JSON) -> JSON:
        tool = self._toolbox[block.name]
        if tool == SEARCH:
            return {
                "type": "tool_search_call",
                **item,
                "execution": "client",
                "arguments": arguments_object(block.text),
            }
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.type == "custom":
            return {"type": "custom_tool_call", **item, "input": custom_input(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}


class Compact(Responses):
    """`/responses/compact`: a response whose input ends with a trigger, given back as the input that is to follow."""

    async def read(self, call: Call) -> JSON:
        body = await super().read(call)
        previous = body.get("previous_response_id")
        self._items = await self._store.input_items(previous) if isinstance(previous, str) else []
        return body | {"stream": False, "store": False}

    def translate(self, body: JSON, origin: Request) -> JSON:
        given = body.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        if not isinstance(items, list):
            raise invalid("input", "must be an array")
        if not (items or self._earlier):
            raise invalid("input", "is required")
        chat = super().translate(body | {"input": [*items, {"type": "compaction_trigger"}]}, origin)
        self._items += listed(items, self.id)
        return chat

    def whole(self, replies: Sequence[Reply]) -> JSON:
        response = super().whole(replies)
        questions = [item for item in self._items if item["type"] == "message" and item.get("role") == "user"]
        return {
            "id": response["id"],
            "object": "response.compaction",
            "created_at": self.created,
            "output": [*questions, *response["output"]],
            "usage": response["usage"],
            **self.notes(0),
        }


def _timings(part: Delta | Reply) -> JSON:
    return {"timings": part.extra["timings"]} if "timings" in part.extra else {}


def _usage(reply: Reply) -> JSON:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens(reply)},
        "total_tokens": reply.prompt_tokens + reply.generated_tokens,
    }


def _failure_code(error: RequestError) -> str:
    if error.code == "context_length_exceeded":
        return error.code  # Not in the SDK's list, but what agents compact their history on.
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"
