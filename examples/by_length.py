"""Sends long conversations to a model with more context.

models:
  chat:
    plugins:
      by_length: {path: ./by_length.py, long_model: large}
"""

from warmslot.plugin import Plugin, Request, Settings, hook, text_of


class ByLengthSettings(Settings):
    long_model: str
    characters: int = 20_000


class ByLength(Plugin):
    settings: ByLengthSettings

    @hook
    def choose_model(self, request: Request) -> str | None:
        length = sum(len(text_of(message)) for message in request.messages)
        return self.settings.long_model if length > self.settings.characters else None
