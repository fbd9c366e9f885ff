"""Anthropic's messages and content blocks, as chat messages."""

from collections.abc import Iterable, Iterator

import orjson

from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.messages import request as api
from warmslot.api.dialects.translation import as_content, function_call, image_part, text_part
from warmslot.plugin import JSON, Message, Request


def translate_history(request: api.MessagesRequest, origin: Request) -> list[Message]:
    system = as_content(_parts(request.system, origin))
    history: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in request.messages:
        if turn.role != "assistant":
            history += _questions(turn, origin)
            continue
        if not history or history[-1]["role"] != "assistant":
            history.append({"role": "assistant", "content": ""})
        _add_reply(history[-1], turn.content, origin)
    return history


def _add_reply(reply: Message, blocks: list[api.Block], origin: Request) -> None:
    for block in blocks:
        match block:
            case api.Text():
                reply["content"] += block.text
            case api.Compaction(content=summary) if summary:
                reply["content"] += summary
            case api.Thinking():
                reply["reasoning_content"] = reply.get("reasoning_content", "") + block.thinking
            case api.ToolUse():
                call = function_call(block.id, block.name, orjson.dumps(block.input).decode())
                reply.setdefault("tool_calls", []).append(call)
            case _:
                report_ignored(origin, f"block {block.type}")


def _questions(turn: api.Turn, origin: Request) -> list[Message]:
    """Results come first, because a template wants them straight after their calls."""
    results = [_result(block, origin) for block in turn.content if isinstance(block, api.ToolResult)]
    parts = list(_parts((block for block in turn.content if not isinstance(block, api.ToolResult)), origin))
    # A user's turn stays even if nothing is left of it, because many templates want the roles to alternate.
    is_kept = parts or (turn.role == "user" and not results)
    return [*results, {"role": turn.role, "content": as_content(parts)}] if is_kept else results


def _result(result: api.ToolResult, origin: Request) -> Message:
    failure = [text_part("[The tool failed]")] if result.is_error or result.status == "failed" else []
    content = as_content([*failure, *_parts(result.content, origin)])
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _parts(blocks: Iterable[api.Block], origin: Request) -> Iterator[JSON]:
    for block in blocks:
        match block:
            case api.Text(text=text) | api.ToolReference(tool_name=text):
                yield text_part(text)
            case api.Compaction(content=summary) if summary:
                yield text_part(summary)
            case api.Image(source=api.UrlSource(url=url)):
                yield image_part(url)
            case api.Image(source=api.Base64Source(media_type=media_type, data=data)):
                yield image_part(f"data:{media_type};base64,{data}")
            case api.Document(source=source):
                yield from map(text_part, filter(None, (block.title, block.context)))
                if isinstance(source, api.TextSource):
                    yield text_part(source.data)
                else:
                    yield from _parts(source.content, origin)
            case api.SearchResult():
                yield from map(text_part, filter(None, (block.title, block.source)))
                yield from _parts(block.content, origin)
            case _:
                report_ignored(origin, f"block {block.type}")
