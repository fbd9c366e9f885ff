"""What a plugin is shown of a miss, and what it may answer."""

from dataclasses import dataclass

from warmslot.plugin.messages import JSON
from warmslot.plugin.request import Prompt, Request


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """Two chat requests of one scope. The later one's prompt parts from the earlier one's, and then rejoins it."""

    earlier: Request
    later: Request
    """As the plugins left them, with only the fields that decide a prompt, and no media data. Copy before changing."""

    held: str
    """The text that a slot or a snapshot holds of the earlier request and its reply."""

    prompt: Prompt
    """That of the later request."""

    cause: str
    """As in `Miss`."""

    missed_chars: int
    """About how much of the prompt rejoins."""

    may_quote: bool
    """Whether `log_prompts` is set."""


@dataclass(frozen=True, slots=True)
class Remedy:
    """Settings of the plugin that returns it."""

    settings: JSON
    note: str = ""

    quotes: bool = False
    """Whether they hold text from a prompt. If so, they are shown only with `log_prompts`."""
