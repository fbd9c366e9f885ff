"""Reading the files that `shared_prompts` names."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

MAX_BYTES = 4 * 1024**2


class _Message(BaseModel, extra="allow"):
    role: str


class _Chat(BaseModel):
    """The fields that shape a prompt. A request's others, such as `stream`, are passed over."""

    messages: list[_Message] = Field(default_factory=list)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None


def read_shared_prompt(path: Path) -> dict[str, Any]:
    """As a chat body. Raises ValueError with the cause."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MB")
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            body = {"messages": [{"role": "system", "content": text.strip()}] if text.strip() else []}
        else:
            body = {"messages": [], **_Chat.model_validate_json(text).model_dump(exclude_defaults=True)}
    except OSError as error:
        raise ValueError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as that") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"])
        raise ValueError(f"{path} is no chat request: {place}{first['msg']}") from None
    if not (body["messages"] or body.get("tools")):
        raise ValueError(f"{path} holds no message and no tool")
    return body
