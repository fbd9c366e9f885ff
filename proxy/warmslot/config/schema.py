"""Every key of the configuration file."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from warmslot.config.access import ApiKey
from warmslot.config.values import Address, Count, Listen, LocalPath, Reference, Size, Words
from warmslot.servers.flags import UserFlags
from warmslot.strict import StrictModel, mistake_at, suggest

MB = 1024**2
GB = 1024**3


def _plugin_entry(value: Any) -> Any:
    """`name: false` and `name: true` are short for the `enabled` key."""
    if value is None or isinstance(value, dict):
        return {"enabled": True, **(value or {})}
    try:
        return {"enabled": TypeAdapter(bool).validate_python(value)}
    except ValidationError:
        raise ValueError("expected true, false, or the plugin's settings") from None


PluginEntry = Annotated[
    dict[str, Any], BeforeValidator(_plugin_entry, json_schema_input_type=dict[str, Any] | bool | None)
]


class ModelConfig(StrictModel):
    model: Reference
    mmproj: Reference | None = None
    aliases: list[str] = Field(default_factory=list)
    slots: Annotated[Count, Field(le=256)] | None = None
    context: Count | None = None
    shared_context: Count | None = None
    replicas: Annotated[Count, Field(le=64)] = 1
    hang_seconds: Annotated[float, Field(gt=0)] = 30
    max_memory: Size | None = None
    args: Words = Field(default_factory=list)
    plugins: dict[str, PluginEntry] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            flags = UserFlags.parse(self.args)
        except ValueError as error:
            raise mistake_at("args", str(error)) from None
        if flags.slots and self.slots and flags.slots != self.slots:
            raise mistake_at("args", f"-np {flags.slots} contradicts `slots: {self.slots}`. Keep one of them.")
        if flags.total_context and (self.context or self.shared_context):
            raise mistake_at("args", "-c contradicts `context` and `shared_context`. Keep one or the other.")
        if flags.unified is False and self.shared_context:
            raise mistake_at("args", "--no-kv-unified contradicts `shared_context`. Keep one of them.")
        if self.context and self.shared_context and self.context > self.shared_context:
            raise mistake_at("context", f"one conversation can't exceed `shared_context` ({self.shared_context})")
        return self


class CacheConfig(StrictModel):
    memory: Size | None = None
    disk: Size = 20 * GB
    plugins: Annotated[Size, Field(ge=MB)] = 64 * MB


class Limits(StrictModel):
    queue: Annotated[int, Field(ge=0)] = 256
    body: Annotated[Size, Field(ge=1024)] = 64 * MB
    drain_seconds: Annotated[float, Field(ge=0)] = 30


class Config(StrictModel):
    listen: Listen = Address("127.0.0.1", 8080)
    llama_server: LocalPath | None = None
    state_dir: LocalPath | None = None
    api_keys: list[ApiKey] = Field(default_factory=list)
    cors_origins: list[str] = Field(default_factory=list)
    allowed_hosts: list[str] = Field(default_factory=list)
    default_model: str | None = None
    cache: CacheConfig = Field(default_factory=CacheConfig)
    limits: Limits = Field(default_factory=Limits)
    models: Annotated[dict[str, ModelConfig], Field(min_length=1)]
    plugins: dict[str, PluginEntry] = Field(default_factory=dict)
    plugin_order: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _server_exists(self) -> Self:
        if self.llama_server and not self.llama_server.is_file():
            raise mistake_at("llama_server", f"no such file: {self.llama_server}")
        return self

    @model_validator(mode="after")
    def _names_are_clear(self) -> Self:
        names = list(self.models)
        for alias in (alias for model in self.models.values() for alias in model.aliases):
            if alias in names:
                raise mistake_at("models", f"`{alias}` names two models. Each alias needs a name of its own.")
            names.append(alias)
        if self.default_model and self.default_model not in names:
            raise mistake_at("default_model", f"no such model. {suggest(self.default_model, names)}")
        return self
