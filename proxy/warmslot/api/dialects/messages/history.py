"""Anthropic's messages and content blocks, as chat messages."""

from collections.abc import Iterator

from warmslot.api.dialects.deferred_tools import Offer
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.messages import request as api
from warmslot.api.dialects.messages.options import as_function
from warmslot.api.dialects.translation import (
    as_content,
    as_json,
    file_part,
    function_call,
    image_part,
    replace_unreadable,
    text_part,
    unreadable_part,
)
from warmslot.plugin import JSON, Message, Request


class History:
    def __init__(self, offer: Offer, origin: Request) -> None:
        self._offer = offer
        self._origin = origin

    def read(self, request: api.MessagesRequest) -> list[Message]:
        system = as_content(self._parts(request.system, "system"))
        history: list[Message] = [{"role": "system", "content": system}] if system else []
        for index, turn in enumerate(request.messages):
            if turn.role != "assistant":
                history += self._questions(turn, f"messages[{index}].content")
                continue
            if not history or history[-1]["role"] != "assistant":
                history.append({"role": "assistant", "content": ""})
            self._add_reply(history[-1], turn.content)
        replace_unreadable(history, self._origin)
        return history

    def _add_reply(self, reply: Message, blocks: list[api.Block]) -> None:
        for block in blocks:
            match block:
                case api.Text():
                    reply["content"] += block.text
                case api.Compaction(content=summary) if summary:
                    reply["content"] += summary
                case api.Thinking():
                    reply["reasoning_content"] = reply.get("reasoning_content", "") + block.thinking
                case api.ToolUse():
                    call = function_call(block.id, block.name, as_json(block.input or {}))
                    reply.setdefault("tool_calls", []).append(call)
                    self._offer.allow(block.name)
                case _:
                    report_ignored(self._origin, f"block {block.type}")

    def _questions(self, turn: api.Turn, name: str) -> list[Message]:
        """Results come first, because a template wants them straight after their calls."""
        results: list[Message] = []
        parts: list[JSON] = []
        for index, block in enumerate(turn.content):
            if isinstance(block, api.ToolResult):
                results.append(self._result(block, f"{name}[{index}]"))
            else:
                parts += self._block_parts(block, f"{name}[{index}]")
        # A user's turn stays even if nothing is left of it, because many templates want the roles to alternate.
        is_kept = parts or (turn.role == "user" and not results)
        return [*results, {"role": turn.role, "content": as_content(parts)}] if is_kept else results

    def _result(self, result: api.ToolResult, name: str) -> Message:
        failure = [text_part("[The tool failed]")] if result.is_error or result.status == "failed" else []
        content = as_content([*failure, *self._parts(result.content, f"{name}.content")])
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}

    def _parts(self, blocks: list[api.Block], name: str) -> Iterator[JSON]:
        for index, block in enumerate(blocks):
            yield from self._block_parts(block, f"{name}[{index}]")

    def _block_parts(self, block: api.Block, name: str) -> Iterator[JSON]:
        match block:
            case api.Text(text=text):
                yield text_part(text)
            case api.ToolReference():
                yield text_part(self._offer.find(block.tool_name))
            case api.ToolChange():
                yield from self._tool_change(block)
            case api.Compaction(content=summary) if summary:
                yield text_part(summary)
            case api.Image(source=api.UrlSource(url=url)):
                yield image_part(url)
            case api.Image(source=api.Base64Source(media_type=media_type, data=data)):
                yield image_part(f"data:{media_type};base64,{data}")
            case api.Image():
                yield unreadable_part(
                    "An image", f"{name}.source.type", 'must be "base64" or "url": Warmslot keeps no files'
                )
            case api.Document():
                yield from map(text_part, filter(None, (block.title, block.context)))
                yield from self._document(block, f"{name}.source")
            case api.SearchResult():
                yield from map(text_part, filter(None, (block.title, block.source)))
                yield from self._parts(block.content, f"{name}.content")
            case _:
                report_ignored(self._origin, f"block {block.type}")

    def _tool_change(self, change: api.ToolChange) -> Iterator[JSON]:
        match change.type, change.tool:
            case "tool_addition", api.ToolName(name=name):
                yield text_part(self._offer.find(name))
            case "tool_addition", api.ToolDefinition(definition=api.Tool() as tool):
                yield text_part(self._offer.define(as_function(tool)))
            case "tool_removal", api.ToolName(name=name):
                yield text_part(self._offer.withdraw(name))
            case _:
                report_ignored(self._origin, f"block {change.type}")

    def _document(self, document: api.Document, name: str) -> Iterator[JSON]:
        match document.source:
            case api.TextSource(data=text):
                yield text_part(text)
            case api.ContentSource(content=blocks):
                yield from self._parts(blocks, f"{name}.content")
            case api.Base64Source(media_type=media_type, data=data):
                yield file_part(f"data:{media_type};base64,{data}")
            case _:
                problem = 'must be "base64", "text" or "content": Warmslot keeps no files, and fetches no PDF'
                yield unreadable_part("A file", f"{name}.type", problem)
