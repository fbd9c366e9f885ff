"""Anthropic's messages and content blocks, as chat messages."""

from collections.abc import Iterator

from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.messages import request as api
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


def translate_history(request: api.MessagesRequest, origin: Request) -> list[Message]:
    system = as_content(_parts(request.system, "system", origin))
    history: list[Message] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(request.messages):
        if turn.role != "assistant":
            history += _questions(turn, f"messages[{index}].content", origin)
            continue
        if not history or history[-1]["role"] != "assistant":
            history.append({"role": "assistant", "content": ""})
        _add_reply(history[-1], turn.content, origin)
    replace_unreadable(history, origin)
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
                call = function_call(block.id, block.name, as_json(block.input or {}))
                reply.setdefault("tool_calls", []).append(call)
            case _:
                report_ignored(origin, f"block {block.type}")


def _questions(turn: api.Turn, name: str, origin: Request) -> list[Message]:
    """Results come first, because a template wants them straight after their calls."""
    results: list[Message] = []
    parts: list[JSON] = []
    for index, block in enumerate(turn.content):
        if isinstance(block, api.ToolResult):
            results.append(_result(block, f"{name}[{index}]", origin))
        else:
            parts += _block_parts(block, f"{name}[{index}]", origin)
    # A user's turn stays even if nothing is left of it, because many templates want the roles to alternate.
    is_kept = parts or (turn.role == "user" and not results)
    return [*results, {"role": turn.role, "content": as_content(parts)}] if is_kept else results


def _result(result: api.ToolResult, name: str, origin: Request) -> Message:
    failure = [text_part("[The tool failed]")] if result.is_error or result.status == "failed" else []
    content = as_content([*failure, *_parts(result.content, f"{name}.content", origin)])
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _parts(blocks: list[api.Block], name: str, origin: Request) -> Iterator[JSON]:
    for index, block in enumerate(blocks):
        yield from _block_parts(block, f"{name}[{index}]", origin)


def _block_parts(block: api.Block, name: str, origin: Request) -> Iterator[JSON]:
    match block:
        case api.Text(text=text) | api.ToolReference(tool_name=text):
            yield text_part(text)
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
            yield from _document(block, f"{name}.source", origin)
        case api.SearchResult():
            yield from map(text_part, filter(None, (block.title, block.source)))
            yield from _parts(block.content, f"{name}.content", origin)
        case _:
            report_ignored(origin, f"block {block.type}")


def _document(document: api.Document, name: str, origin: Request) -> Iterator[JSON]:
    match document.source:
        case api.TextSource(data=text):
            yield text_part(text)
        case api.ContentSource(content=blocks):
            yield from _parts(blocks, f"{name}.content", origin)
        case api.Base64Source(media_type=media_type, data=data):
            yield file_part(f"data:{media_type};base64,{data}")
        case _:
            problem = 'must be "base64", "text" or "content": Warmslot keeps no files, and fetches no PDF'
            yield unreadable_part("A file", f"{name}.type", problem)
