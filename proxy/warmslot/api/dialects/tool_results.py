"""Telling a tool result's content parts from the tool's own data, whose rows may have a `type` too."""

from collections.abc import Callable
from typing import Any

from warmslot.api.dialects.translation import as_json, text_part
from warmslot.plugin import JSON

_TEXT_KEYS = {"type", "text", "cache_control", "annotations", "citations", "logprobs", "_meta"}


def is_data(result: Any) -> bool:
    """Whether a result is a value that the client has not put into a string, and holds no content part."""
    if isinstance(result, list):
        return bool(result) and not any(map(_is_content, result))
    return not isinstance(result, str | None)


def as_parts(result: Any, image_part: Callable[[str], JSON]) -> Any:
    """The result in a form that its API takes, with data as JSON text. Tools pass on the parts of any API, or MCP's."""
    if is_data(result):
        return as_json(result)
    return [_part(row, image_part) for row in result] if isinstance(result, list) else result


def _is_content(row: Any) -> bool:
    return _text(row) is not None or bool(_image_url(row)) or _is_attachment(row)


def _part(row: Any, image_part: Callable[[str], JSON]) -> Any:
    if url := _image_url(row):
        return image_part(url)
    if _is_attachment(row):
        return row
    text = _text(row)
    return text_part(as_json(row) if text is None else text)


def _text(row: Any) -> str | None:
    match row:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} if row.keys() <= _TEXT_KEYS:
            return text
    return None


def _image_url(row: Any) -> str | None:
    match row:
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}} if not row.get("file_id"):
            return url
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return url
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return f"data:{kind};base64,{data}"
        case {"type": "image", "mimeType": str(kind), "data": str(data)}:
            return f"data:{kind};base64,{data}"
    return None


def _is_attachment(row: Any) -> bool:
    """It is one only if it has the field in which its type holds or names the content."""
    match row:
        case (
            {"type": "file", "file": {"file_data": _} | {"file_id": _}}
            | {"type": "input_file" | "input_image" | "input_audio", "file_id": str()}
            | {"type": "input_file", "file_data": _}
            | {"type": "input_file", "file_url": _}
            | {"type": "input_audio", "input_audio": _}
            | {"type": "input_audio", "audio_url": _}
            | {"type": "input_video", "input_video": _}
            | {"type": "video_url", "video_url": _}
            | {"type": "image" | "document", "source": {"type": _}}
            | {"type": "search_result", "content": list()}
            | {"type": "tool_reference", "tool_name": _}
        ):
            return True
    return False
