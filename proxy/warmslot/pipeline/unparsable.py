"""A chat reply on which the server's parser has failed."""

import re

from warmslot.llamacpp.errors import PrefillError, UpstreamError
from warmslot.plugin import Reply, Request

_MARKER = re.compile(r"<\|[^|<>\s]{1,40}\|>")


def failure_before_reply(request: Request) -> UpstreamError:
    """The parser also reads the text that the reply goes on from, and only that can have failed it so early."""
    if request.messages and request.messages[-1]["role"] == "assistant":
        return PrefillError("llama-server can't parse the assistant prefill as the start of a reply.", status=400)
    return UpstreamError("llama-server's parser failed before the reply began.", status=502, code="unparsable")


def kept_back(raw: str, parsed: Reply) -> str:
    """The text of the `raw` reply that the parser did not pass on. Empty if that can't be told."""
    if parsed.tool_calls:
        return ""
    end = 0
    for text in (parsed.reasoning.strip(), parsed.content.rstrip()):
        start = raw.find(text, end)
        if start < 0:
            return ""
        end = start + len(text)
    # What stands between markers is a header, and templates refuse a history whose content has markers.
    return next((piece for piece in reversed(_MARKER.split(raw[end:])) if piece.strip()), "")
