"""The built-in plugins, written on `warmslot.plugin` alone."""

from warmslot.plugin import Plugin
from warmslot_plugins.affinity import Affinity
from warmslot_plugins.canonicalize import Canonicalize
from warmslot_plugins.loop_guard import LoopGuard
from warmslot_plugins.volatile_text import VolatileText

# Hooks are called in this order. Each plugin counts on those above it having had their say.
BUILT_IN: dict[str, type[Plugin]] = {
    "volatile_text": VolatileText,
    "canonicalize": Canonicalize,
    "loop_guard": LoopGuard,
    "affinity": Affinity,
}
