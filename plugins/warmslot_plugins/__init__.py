"""The built-in plugins, written on `warmslot.plugin` alone."""

from warmslot.plugin import Plugin
from warmslot_plugins.affinity import Affinity
from warmslot_plugins.canonicalize import Canonicalize
from warmslot_plugins.control_tokens import ControlTokens
from warmslot_plugins.fair_share import FairShare
from warmslot_plugins.files import Files
from warmslot_plugins.images import Images
from warmslot_plugins.images.bounds import MediaBounds
from warmslot_plugins.loop_guard import LoopGuard
from warmslot_plugins.ollama import Ollama
from warmslot_plugins.overflow import Overflow
from warmslot_plugins.parameters import Parameters
from warmslot_plugins.repair import Repair
from warmslot_plugins.summaries import Summaries
from warmslot_plugins.tool_calls import ToolCalls
from warmslot_plugins.volatile_text import VolatileText

# Hooks are called in this order. Each plugin counts on those above it having had their say.
BUILT_IN: dict[str, type[Plugin]] = {
    "parameters": Parameters,
    "files": Files,
    "images": Images,
    "summaries": Summaries,
    "volatile_text": VolatileText,
    "canonicalize": Canonicalize,
    "repair": Repair,
    "overflow": Overflow,
    "loop_guard": LoopGuard,
    "tool_calls": ToolCalls,
    "control_tokens": ControlTokens,
    "affinity": Affinity,
    "fair_share": FairShare,
    "ollama": Ollama,
}

# What takes the place of a built-in that is switched off, as a server's safety depends on it.
SAFEGUARDS: dict[str, type[Plugin]] = {"images": MediaBounds}
