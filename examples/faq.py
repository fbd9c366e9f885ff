"""Gives fixed answers to known questions at once, in every API, and loads no model for them.

plugins:
  faq:
    path: ./faq.py
    answers:
      How do I reset my password?: Open Settings, then Security, and choose "Reset".
      /help: Ask me about our handbook. For anything urgent, call the front desk.
"""

import re

from warmslot.plugin import Plugin, Request, Settings, has_media, hook, text_of

MAX_QUESTION_CHARS = 1000


class FaqSettings(Settings):
    answers: dict[str, str]


class Faq(Plugin):
    settings: FaqSettings

    def setup(self) -> None:
        self._answers = {words_of(question): answer for question, answer in self.settings.answers.items()}

    @hook
    def answer_request(self, request: Request) -> str | None:
        wants_prose = not request.response_schemas and request.body.get("tool_choice") != "required"
        if request.kind != "chat" or not wants_prose:
            return None
        last = request.messages[-1]
        question = text_of(last)
        if last["role"] != "user" or has_media(last) or len(question) > MAX_QUESTION_CHARS:
            return None
        return self._answers.get(words_of(question))


def words_of(question: str) -> str:
    """Case, spacing and the closing punctuation make no difference."""
    return re.sub(r"\s+", " ", question.casefold()).strip(" ?!.")
