"""Everything that a plugin may import.

A plugin is a subclass of `Plugin` with methods marked `@hook`. Warmslot makes one instance for each model.
`Hooks` lists the methods in the order in which a request meets them. The modules of this package are
internal: import from here.
"""

from warmslot.erasure import Erasure
from warmslot.errors import RequestError
from warmslot.memo import Memo
from warmslot.platform.processes import limit_memory
from warmslot.plugin.base import Plugin, Settings, hook
from warmslot.plugin.dialect import Dialect
from warmslot.plugin.hooks import Hooks
from warmslot.plugin.memory import ConversationMemory, RememberedTurn, Thread
from warmslot.plugin.messages import (
    IN_HISTORY,
    JSON,
    SYSTEM_ROLES,
    Message,
    definition_of,
    has_media,
    listed_tools,
    preamble_of,
    reasoning_of,
    text_of,
)
from warmslot.plugin.model import Launch, Model, ModelCard, SlotOption, unless_refused
from warmslot.plugin.parts import Attachment, Picture, attachments
from warmslot.plugin.record import Miss, Record
from warmslot.plugin.remedy import Change, Remedy
from warmslot.plugin.replacer import Replacer
from warmslot.plugin.reply import BufferingWatcher, Delta, Reply, Stop, Turn, Watcher
from warmslot.plugin.request import Caller, Prompt, Request, Schema
from warmslot.plugin.routes import Call, Rights, Route
from warmslot.plugin.storage import Storage
from warmslot.plugin.texts import rewrite_text, with_text_rewritten
from warmslot.plugin.typed import Typed
from warmslot.shares import ScopedCache
from warmslot.strict import ConfigPath
from warmslot.text import common_length

__all__ = [
    "IN_HISTORY",
    "JSON",
    "SYSTEM_ROLES",
    "Attachment",
    "BufferingWatcher",
    "Call",
    "Caller",
    "Change",
    "ConfigPath",
    "ConversationMemory",
    "Delta",
    "Dialect",
    "Erasure",
    "Hooks",
    "Launch",
    "Memo",
    "Message",
    "Miss",
    "Model",
    "ModelCard",
    "Picture",
    "Plugin",
    "Prompt",
    "Record",
    "Remedy",
    "RememberedTurn",
    "Replacer",
    "Reply",
    "Request",
    "RequestError",
    "Rights",
    "Route",
    "Schema",
    "ScopedCache",
    "Settings",
    "SlotOption",
    "Stop",
    "Storage",
    "Thread",
    "Turn",
    "Typed",
    "Watcher",
    "attachments",
    "common_length",
    "definition_of",
    "has_media",
    "hook",
    "limit_memory",
    "listed_tools",
    "preamble_of",
    "reasoning_of",
    "rewrite_text",
    "text_of",
    "unless_refused",
    "with_text_rewritten",
]
