"""Sets, defaults or strips request fields."""

from warmslot.plugin import Plugin


class Parameters(Plugin):
    pass
