"""Gets every image to a model that can see it."""

from warmslot.plugin import Plugin


class Images(Plugin):
    pass
