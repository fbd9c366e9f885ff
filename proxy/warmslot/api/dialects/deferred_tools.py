"""Tools that stay out of the prompt until they are found.

A template lists tools near the prompt's start, so one more there would cost the whole history. A tool that is found is
defined in the message that found it instead.
"""

from warmslot.plugin import IN_HISTORY, JSON, definition_of


class Offer:
    """The functions that a request's model may call, gathered as its history is read."""

    def __init__(self) -> None:
        self._callable: dict[str, JSON] = {}
        self._deferred: dict[str, JSON] = {}

    @property
    def functions(self) -> list[JSON]:
        """Those that the template lists come first."""
        return sorted(self._callable.values(), key=lambda tool: IN_HISTORY in tool)

    def add(self, tool: JSON, *, is_deferred: bool = False) -> None:
        holder = self._deferred if is_deferred else self._callable
        holder.setdefault(tool["function"]["name"], tool)

    def find(self, name: str) -> str:
        """What the history says where the tool is named. Only the first time is that its definition."""
        return self.define(self._deferred[name]) if name in self._deferred else name

    def define(self, tool: JSON) -> str:
        """What the history says where it brings the tool. Calls follow the parameters that were given last."""
        function = tool["function"]
        name = function["name"]
        self._deferred.pop(name, None)
        known = self._callable.setdefault(name, tool | {IN_HISTORY: True})
        known["function"] = known["function"] | {"parameters": function["parameters"]}
        return definition_of(tool)

    def allow(self, name: str) -> None:
        """For a tool that the model knows already."""
        if name in self._deferred:
            self._callable.setdefault(name, self._deferred.pop(name) | {IN_HISTORY: True})

    def insist_on(self, name: str) -> None:
        """A tool that the model must call can't stay hidden."""
        if name in self._deferred:
            self.add(self._deferred.pop(name))

    def withdraw(self, name: str) -> str:
        if tool := self._callable.pop(name, None):
            self._deferred[name] = tool
        return f"You may no longer call the tool {name}."
