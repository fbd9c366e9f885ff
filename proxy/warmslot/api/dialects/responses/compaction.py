"""A history that the model sums up, and that comes back as one item. The item holds the summary, so none is stored."""

import base64

from warmslot.plugin import JSON, Message, Reply, Request, text_of

MAX_SUMMARY_TOKENS = 8192
EXCERPT_CHARS = 4000
QUESTION = (
    "This conversation is about to be replaced by a summary, and the work will go on from that alone. Write the "
    "summary now, and call no tool. Say what the user wants and forbids, what has been done and decided, and what "
    "is left to do. Keep the names, paths, commands, numbers and errors that are still needed. Be concise."
)
_HEADING = "The conversation so far has been summed up. Go on from this summary:\n\n"
_FORMAT = "warmslot1."


def ask_for_summary(body: JSON, origin: Request) -> None:
    """The tools stay in the prompt, so that the history is warm."""
    body["messages"].append({"role": "user", "content": QUESTION})
    body["tool_choice"] = "none" if "tools" in body else None
    body.pop("response_format", None)
    origin.limit(MAX_SUMMARY_TOKENS, "summary")


def summary_of(reply: Reply, request: Request) -> str:
    """The client is about to drop its history, so a model that wrote nothing must not leave it with nothing."""
    if summary := reply.content.strip():
        return summary
    request.report_repair("excerpt_as_summary", "output[0]")
    replies = (text_of(message) for message in request.messages if message["role"] == "assistant")
    return "\n\n".join([*replies, reply.reasoning]).strip()[-EXCERPT_CHARS:]


def as_item(summary: str, identity: str) -> JSON:
    content = _FORMAT + base64.b64encode(summary.encode()).decode()
    return {"type": "compaction", "id": identity, "encrypted_content": content}


def summary_in(encrypted_content: str) -> str | None:
    """None for what another server wrote."""
    if not encrypted_content.startswith(_FORMAT):
        return None
    try:
        return base64.b64decode(encrypted_content.removeprefix(_FORMAT), validate=True).decode()
    except ValueError:
        return None


def as_message(summary: str) -> Message:
    return {"role": "user", "content": _HEADING + summary}


def outlasts(message: Message) -> bool:
    """Whether it stays beside a new summary, which covers any older one."""
    return message["role"] not in ("assistant", "tool") and not text_of(message).startswith(_HEADING)
