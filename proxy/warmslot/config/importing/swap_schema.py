"""The keys of llama-swap's configuration that have a meaning in Warmslot's."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from warmslot.config.values import Flat
from warmslot_plugins.parameters import FIXED_FIELDS

_CHILDREN = ("proxy", "checkEndpoint", "cmdStop", "startPort", "useModelName", "healthCheckTimeout", "timeouts")
"""How llama-swap reaches its servers, which is Warmslot's business now."""
_Names = Annotated[list[str], Flat]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_keys_are_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def left_out(self) -> list[str]:
        keys = [key for key, value in (self.model_extra or {}).items() if value and key not in _CHILDREN]
        return [f"{', '.join(keys)}: Warmslot has no such setting"] if keys else []


class Filters(_Section):
    strip: str = Field("", alias="stripParams", validation_alias=AliasChoices("stripParams", "strip_params"))
    forced: dict[str, Any] = Field({}, alias="setParams")
    by_alias: dict[str, dict[str, Any]] = Field({}, alias="setParamsByID")

    @property
    def rules(self) -> dict[str, Any]:
        """The settings of the `parameters` plugin."""
        rules = {
            "strip": [name for name in self._stripped if not _is_fixed(name)],
            **_settings(self.forced),
            "aliases": {alias: _settings(values) for alias, values in self.by_alias.items()},
        }
        return {key: value for key, value in rules.items() if value}

    def left_out(self) -> list[str]:
        names = [*self._stripped, *self.forced, *(name for values in self.by_alias.values() for name in values)]
        # llama-swap never touches `model` either.
        fixed = ", ".join(dict.fromkeys(name for name in names if _is_fixed(name) and name != "model"))
        return super().left_out() + ([f"filters on {fixed}: Warmslot can't change those"] if fixed else [])

    @property
    def _stripped(self) -> list[str]:
        return [word.strip() for word in self.strip.split(",") if word.strip()]


def _is_fixed(name: str) -> bool:
    return name.removesuffix("?").partition(".")[0] in FIXED_FIELDS


def _settings(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A key that ends in `?` is set only if the request lacks it. A dot is a path, here as in the plugin."""
    rules: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        if not _is_fixed(name):
            rules.setdefault("defaults" if name.endswith("?") else "set", {})[name.removesuffix("?")] = value
    return rules


class Model(_Section):
    cmd: str = ""
    macros: dict[str, Any] = {}
    aliases: _Names = []
    env: _Names = []
    ttl: int | str = -1
    """Text, until its macro is expanded."""
    filters: Filters = Field(default_factory=lambda: Filters.model_validate({}))

    def left_out(self) -> list[str]:
        return super().left_out() + self.filters.left_out()


class Group(_Section):
    members: _Names = []
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False


class Peer(_Section):
    proxy: str
    api_key: str = Field("", alias="apiKey")
    models: _Names = []


class Config(_Section):
    models: dict[str, Model] = {}
    macros: dict[str, Any] = {}
    global_ttl: int = Field(0, alias="globalTTL")
    api_keys: _Names = Field([], alias="apiKeys")
    preloaded: _Names = Field([], validation_alias=AliasPath("hooks", "on_startup", "preload"))
    groups: dict[str, Group] = Field(
        {}, validation_alias=AliasChoices("groups", AliasPath("routing", "router", "settings", "groups"))
    )
    peers: dict[str, Peer] = {}
