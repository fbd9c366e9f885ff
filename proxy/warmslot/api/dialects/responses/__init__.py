"""OpenAI's Responses API."""

import time
from collections.abc import Callable, Sequence

import orjson

from warmslot.api.dialects import unserved
from warmslot.api.dialects.blocks import Block, BlockDialect, named_event, reasoning_tokens
from warmslot.api.dialects.custom_tools import custom_input
from warmslot.api.dialects.responses.items import History
from warmslot.api.dialects.responses.options import echo_of, translate_options
from warmslot.api.dialects.responses.request import ResponsesRequest
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.api.dialects.responses.tools import Toolbox
from warmslot.api.dialects.translation import ONE_CHOICE, replace_unreadable
from warmslot.errors import RequestError, openai_error
from warmslot.plugin import JSON, Call, Message, Reply, Request
from warmslot.validation.fields import invalid

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Responses(BlockDialect):
    unserved = unserved.RESPONSES

    def __init__(self, store_of: Callable[[Call], ResponseStore]) -> None:
        super().__init__()
        self._store_of = store_of
        self._earlier: list[Message] = []
        self._sequence = -1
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
        self._toolbox = Toolbox(origin)
        self._toolbox.add(request.tools, "tools")
        history = History(self._toolbox, self._store, origin)
        history.add_all(request.input)
        replace_unreadable(history.messages, origin)
        self._question = orjson.dumps(history.messages) if request.store else b""
        if request.store and not self._store.conversation:
            self._store.conversation = origin.id
        origin.stored_conversation = self._store.conversation
        instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
        if body.get("input") is None and not self._earlier:
            raise invalid("input", "is required")
        messages = [*instructions, *self._earlier, *history.messages]
        if not messages:
            raise invalid("input", "is empty")

        body = translate_options(request)
        body |= {"messages": messages, "tool_choice": self._toolbox.choice(request.tool_choice)}
        if self._toolbox.functions:
            body |= {"tools": self._toolbox.functions, "parallel_tool_calls": request.parallel_tool_calls}
        return body | ONE_CHOICE

    def whole(self, replies: Sequence[Reply]) -> JSON:
        reply = self.within_limit(0, replies[0])
        self.take_whole(reply)
        self._mark_cut(reply)
        return self._finish(reply)

    def start(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def opening(self, block: Block) -> bytes:
        data = self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind == "call":
            return data
        return data + self._about(block, "content_part.added", part=_part(block, done=False))

    def piece(self, block: Block, text: str, logprobs: Sequence[JSON]) -> bytes:
        if block.kind == "text":
            return self._about(block, "output_text.delta", delta=text, logprobs=logprobs)
        # Free text can't be told from its JSON wrapping until the call is whole.
        return b"" if self._is_custom(block) else self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def closing(self, block: Block) -> bytes:
        item = self._item(block, done=True)
        if self._is_custom(block):
            data = self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            data += self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            data = self._about(block, "function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            data = self._about(block, f"{_EVENTS[block.kind]}.done", text=block.text, logprobs=block.logprobs)
            data += self._about(block, "content_part.done", part=item["content"][0])
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def end_choice(self, index: int, reply: Reply) -> bytes:
        reply = self.within_limit(index, reply)
        self._mark_cut(reply)
        data = self.close_blocks()
        response = self._finish(reply)
        return data + self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        """Codex reads the second event. The SDKs raise only for an `error` field, which the first has."""
        detail = openai_error(error)["error"]
        failed = self._response("failed") | {"error": {"code": _failure_code(error), "message": error.message}}
        self._sequence += 1
        alarm = named_event({**detail, "type": "error", "error": detail, "sequence_number": self._sequence})
        return alarm + self._event("failed", response=failed)

    def _mark_cut(self, reply: Reply) -> None:
        if reply.finish_reason == "length" and self.blocks:
            self._cut = self.blocks[-1]

    def _finish(self, reply: Reply) -> JSON:
        is_cut = reply.finish_reason == "length"
        response = self._response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": _usage(reply),
            **({"timings": reply.extra["timings"]} if "timings" in reply.extra else {}),
            **self.notes(0),
        }
        if self._question and (problem := self._store.put(response, self._question, [reply.message])):
            self.requests[0].notes["not_stored"] = problem
            response |= {"store": False, **self.notes(0)}
        return response

    def _response(self, status: str) -> JSON:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._echo,
        }

    def _item(self, block: Block, *, done: bool) -> JSON:
        status = "in_progress"
        if done:
            status = "incomplete" if block is self._cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            content = [_part(block, done=True)] if done else []
            if block.kind == "text":
                return {"type": "message", **item, "role": "assistant", "content": content}
            return {"type": "reasoning", **item, "summary": [], "content": content}
        tool = self._toolbox[block.name]
        arguments = block.text if done else ""
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.custom:
            return {"type": "custom_tool_call", **item, "input": custom_input(arguments)}
        return {"type": "function_call", **item, "arguments": arguments}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self.id}_{block.index}"

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._toolbox[block.name].custom

    def _about(self, block: Block, kind: str, **fields: object) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return named_event({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})


def _part(block: Block, *, done: bool) -> JSON:
    text = block.text if done else ""
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": block.logprobs if done else []}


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
