"""Keeps email addresses and API keys from the model.

plugins:
  redact: {path: ./redact.py}
"""

import re

from warmslot.plugin import Plugin, Request, Settings, hook, rewrite_text


class RedactSettings(Settings):
    pattern: re.Pattern[str] = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]*\w|\bsk-[\w-]{16,}")
    mask: str = "[redacted]"


class Redact(Plugin):
    settings: RedactSettings

    @hook
    def request_started(self, request: Request) -> None:
        # This hook fires on every route, for embeddings too, and attached files are text by then.
        # The same text always gets the same mask, so a conversation keeps its prefix.
        rewrite_text(request, lambda text: self.settings.pattern.sub(lambda _: self.settings.mask, text))
