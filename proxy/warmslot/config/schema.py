"""Every key of the configuration file."""

import functools
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from warmslot.config.access import ApiKey, KeyEntry, check_names
from warmslot.config.values import (
    DEFAULT_ADDRESS,
    Count,
    Flat,
    Folders,
    Listen,
    Program,
    Projector,
    Reference,
    Seconds,
    Size,
    Store,
    Url,
    Words,
)
from warmslot.llamacpp import drafts
from warmslot.llamacpp.flags import DEVICE_FLAGS, UserFlags, value_of
from warmslot.llamacpp.layout import Layout, layout_of
from warmslot.strict import ConfigPath, StrictModel, mistake_at, suggest

MB = 1024**2
GB = 1024**3
REQUIRED = "this key is required"
_WITH_X_KEYS = ConfigDict(json_schema_extra={"patternProperties": {"^x-": {}}})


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


class KubernetesService(StrictModel):
    service: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
    """In place of `urls`: the Service whose ready pods are the workers."""
    namespace: str | None = None
    """The Service's namespace. By default, this pod's own."""
    port: str | None = None
    """The port's name or number. By default, the first."""


PLACE_KEYS = ("model", "urls", "kubernetes")
"""A model has one of these, which says where it runs."""
REMOTE_KEYS = frozenset({"urls", "kubernetes", "api_key", "remote_model"})
_KEYS_OF_ANY_MODEL = frozenset({"aliases", "context", "hang_seconds", "plugins", "truncate"})


class ModelConfig(StrictModel):
    model_config = _WITH_X_KEYS

    model: Reference | None = None
    """A GGUF file, or hf:ORG/REPO[:QUANT]."""
    mmproj: Projector | None = None
    """The projector, for images or audio, or `none`. By default, that of a Hub model's repository."""
    aliases: Annotated[list[str], Flat] = Field(default_factory=list)
    """Other names that reach this model."""
    slots: Annotated[Count, Field(le=256)] | None = None
    """Requests that one server runs at once. By default 4."""
    context: Count | None = None
    """Tokens for one conversation."""
    shared_context: Count | None = None
    """Tokens in a unified KV cache, which all slots draw on."""
    min_context: Count = 8192
    """With no `context`, the least that the context is cut to so that the model fits."""
    truncate: bool = False
    """Cut an input that is too long to embed or rerank, unless its request says otherwise."""
    ignore_token_types: bool = False
    """Load a reranker that needs token types, though its scores will differ from the original's."""
    replicas: Annotated[Count, Field(le=64)] = 1
    """How many llama-server processes run it."""
    shared_prompts: Annotated[list[ConfigPath], Flat] = Field(default_factory=list)
    """Files with system prompts, or with chat requests in JSON, that are kept ready for every key."""
    hang_seconds: Annotated[float, Field(gt=0)] = 30
    """The least time without progress after which a server is replaced, or a remote one given up."""
    max_memory: Size | None = None
    """A server that uses more memory than this is replaced."""
    args: Words = Field(default_factory=list)
    """llama-server's flags, as a list or one string."""
    llama_server: Program | None = None
    """This model's own binary."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for the model's servers."""
    devices: Words | None = None
    """GPUs to use, such as CUDA0, or cpu."""

    preload: bool | None = None
    """Load at start. By default, the default model and pinned ones do."""
    pinned: bool = False
    """Never unload it for another."""
    unload_after: Seconds | None = None
    """Idle time after which its servers end: seconds, or such as 10m or 2h."""
    memory: Size | None = None
    """The memory that its servers take, in place of Warmslot's estimate."""

    urls: Annotated[list[Url], Flat] = Field(default_factory=list)
    """In place of `model`: its workers, which are llama-servers or Warmslots that run elsewhere."""
    kubernetes: KubernetesService | None = None
    api_key: Annotated[str, Field(pattern=r"^[ -~]+$")] | None = None
    """The key that its workers want."""
    remote_model: str | None = None
    """The model's name on its workers, if it differs."""

    plugins: dict[str, PluginEntry] = Field(default_factory=dict)
    """Settings for this model, merged key by key into the top-level ones."""

    @property
    def is_remote(self) -> bool:
        return self.model is None

    @property
    def layout(self) -> Layout:
        return layout_of(UserFlags.parse(self.args), self.slots, self.context, self.shared_context)

    @model_validator(mode="after")
    def _runs_in_one_place(self) -> Self:
        places = [key for key in PLACE_KEYS if getattr(self, key)]
        if not places:
            raise mistake_at("model", f"{REQUIRED}, unless `urls` or `kubernetes` names servers elsewhere")
        if len(places) > 1:
            raise mistake_at(places[1], f"a model has `{places[0]}` or `{places[1]}`, not both")
        for key in sorted(self.model_fields_set - _KEYS_OF_ANY_MODEL - set(PLACE_KEYS)):
            if (key in REMOTE_KEYS) != self.is_remote:
                raise mistake_at(key, f"this key does not go with `{places[0]}`")
        if self.pinned and self.unload_after:
            raise mistake_at("unload_after", "a pinned model is never unloaded")
        for name in self.env:
            if name.startswith("LLAMA_ARG_") or not name or "=" in name:
                raise mistake_at("env", f"`{name}` can't be set. Put llama-server's flags in `args`.")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            flags = UserFlags.parse(self.args)
        except ValueError as error:
            raise mistake_at("args", str(error)) from None
        if flags.slots and self.slots and flags.slots != self.slots:
            raise mistake_at("args", f"-np {flags.slots} contradicts `slots: {self.slots}`. Keep one of them.")
        if self.devices is not None and value_of(flags.passed, *DEVICE_FLAGS):
            raise mistake_at("args", "--device contradicts `devices`. Keep one of them.")
        if flags.total_context and (self.context or self.shared_context):
            raise mistake_at("args", "-c contradicts `context` and `shared_context`. Keep one or the other.")
        if flags.unified is False and self.shared_context:
            raise mistake_at("args", "--no-kv-unified contradicts `shared_context`. Keep one of them.")
        if self.context and self.shared_context and self.context > self.shared_context:
            raise mistake_at("context", f"one conversation can't exceed `shared_context` ({self.shared_context})")
        return self


class CacheConfig(StrictModel):
    memory: Size | None = None
    """Snapshots in memory, for all models together. By default a quarter of RAM, at most 8GB."""
    disk: Size | None = None
    """Snapshots on disk. By default 20GB, or more for a large model. 0 writes nothing at all to `state_dir`."""
    plugins: Annotated[Size, Field(ge=MB)] = 64 * MB
    """What plugins store, such as remembered replies, and stored responses."""
    max_age: Annotated[Seconds, Field(ge=1)] | None = None
    """How long users' text is kept after its last use, such as `30d`. By default, for as long as there is room."""
    shared: Store | None = None
    """Where machines share snapshots: a folder, or `s3://BUCKET/PREFIX` with the usual `AWS_*` variables."""
    shared_secret: str | None = Field(None, repr=False)
    """Needed with `shared`, and the same on machines that share. Whoever has it can read the store."""
    shared_size: Annotated[Size, Field(ge=1024)] = 100 * GB
    """What all machines together keep in `shared`. Give each the same."""

    @property
    def uses_disk(self) -> bool:
        return self.disk != 0

    @model_validator(mode="after")
    def _can_share(self) -> Self:
        if self.shared and not self.shared_secret:
            raise mistake_at("shared", "it needs `cache.shared_secret`, the same on all machines that share")
        if self.shared and not self.uses_disk:
            raise mistake_at("shared", "snapshots reach it through the disk, so `cache.disk` can't be 0")
        return self


class Limits(StrictModel):
    queue: Annotated[int, Field(ge=0)] = 256
    """Requests that may wait for one model."""
    body: Annotated[Size, Field(ge=1024)] = 64 * MB
    """One request's body."""
    all_bodies: Size | None = None
    """What the requests in flight may hold together. By default four times `body`, and at least 256MB."""
    read_seconds: Annotated[float, Field(gt=0)] = 20
    """How long a request's headers may take, and how long its body may pause."""
    drain_seconds: Annotated[float, Field(ge=0)] = 30
    """How long Ctrl-C or SIGTERM waits for running requests. A second one ends the wait."""

    @model_validator(mode="after")
    def _has_room_for_a_body(self) -> Self:
        if self.all_bodies is not None and self.all_bodies < 2 * self.body:
            raise mistake_at("all_bodies", "it must be at least twice `limits.body`")
        return self


class Config(StrictModel):
    model_config = _WITH_X_KEYS

    preset: Literal["agent"] | None = None
    """`agent` is a set of settings for coding agents. The file's own keys prevail."""
    listen: Listen = DEFAULT_ADDRESS
    """The address to serve on, as HOST:PORT."""
    llama_server: Program | None = None
    """The binary. By default, one is found or installed."""
    state_dir: ConfigPath | None = None
    """Where snapshots and remembered replies are kept. By default, `state/` in Warmslot's home."""
    api_keys: Annotated[list[ApiKey], Flat] = Field(default_factory=list)
    """Keys that clients must send: each a string, or the fields of an API key."""
    cors_origins: Annotated[list[str], Flat] = Field(default_factory=list)
    """Web origins that may call Warmslot."""
    allowed_hosts: Annotated[list[str], Flat] = Field(default_factory=list)
    """Host names by which a Warmslot with no keys may be reached."""
    default_model: str | None = None
    """The model for requests that name none. By default, the first; in a folder, the one that was found first."""
    max_loaded_models: Count | None = None
    """Models that may be loaded at once."""
    memory_budget: Size | None = None
    """Memory that the loaded models may take together."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object a line."""
    log_prompts: bool = False
    """Let the log and the status page quote requests: around a miss, in notes, and in the messages of errors."""
    cache: CacheConfig = Field(default_factory=CacheConfig)
    limits: Limits = Field(default_factory=Limits)
    models: dict[str, ModelConfig] = Field(default_factory=dict)
    """Each model, under the name that clients use. Required, unless there is a `models_dir`."""
    models_dir: Folders = Field(default_factory=list)
    """Folders whose models are all served."""
    folder_defaults: dict[str, Any] = Field(default_factory=dict)
    """Keys for each model in those folders."""
    plugins: dict[str, PluginEntry] = Field(default_factory=dict)
    """Each plugin's settings, or `false` to switch it off."""
    plugin_order: list[str] = Field(default_factory=list)
    """Plugins to run first, in this order."""

    @property
    def key_entries(self) -> list[KeyEntry]:
        return [key if isinstance(key, KeyEntry) else KeyEntry(key=key) for key in self.api_keys]

    @property
    def chat_keys(self) -> list[KeyEntry]:
        """Those that may send requests. A monitor's may only read."""
        return [entry for entry in self.key_entries if not entry.monitor]

    def own_name(self, name: str | None) -> str | None:
        """The name under `models` that an alias stands for. No name stands for the default model."""
        name = name or self.default_model or next(iter(self.models), None)
        return next((own for own, model in self.models.items() if name in model.aliases), name)

    @functools.cached_property
    def has_several_scopes(self) -> bool:
        """By its keys alone. A request's header, or a plugin that authenticates, can make more."""
        entries = self.chat_keys
        scopes = {(entry.scope, None if entry.scope else entry.key) for entry in entries}
        return len(scopes) > 1 or any(entry.user_header for entry in entries)

    @model_validator(mode="after")
    def _keys_are_no_people(self) -> Self:
        check_names(self.key_entries)
        return self

    @model_validator(mode="after")
    def _scopes_share_no_drafts(self) -> Self:
        for name, model in self.models.items():
            flags = drafts.pooling_flags(UserFlags.parse(model.args).passed)
            if flags and self.has_several_scopes:
                raise mistake_at(
                    ("models", name, "args"),
                    f"{flags[0]} makes drafts from earlier requests, and so would show one key's text to another. "
                    f"Use `--spec-type {drafts.PRIVATE_TYPE}`, or give all keys one `scope` and no `user_header`.",
                )
        return self

    @model_validator(mode="after")
    def _every_model_can_load(self) -> Self:
        if not (self.models or self.models_dir):
            raise mistake_at("models", f"{REQUIRED}, unless `models_dir` names a folder of them")
        local = [model for model in self.models.values() if not model.is_remote]
        needed = min(sum(model.pinned for model in local) + 1, len(local))
        if self.max_loaded_models and self.max_loaded_models < needed:
            raise mistake_at("max_loaded_models", f"the pinned models leave no room. Raise it to {needed}.")
        return self

    @model_validator(mode="after")
    def _names_are_clear(self) -> Self:
        names = list(self.models)
        for name, alias in ((name, alias) for name, model in self.models.items() for alias in model.aliases):
            if alias in names:
                message = f"`{alias}` names two models. Each alias needs a name of its own."
                raise mistake_at(("models", name, "aliases"), message)
            names.append(alias)
        if self.default_model and self.default_model not in names:
            raise mistake_at("default_model", f"no such model. {suggest(self.default_model, names)}")
        return self
