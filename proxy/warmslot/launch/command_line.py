"""The command that starts one of a model's servers."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from warmslot.checksums import of_bytes
from warmslot.config.schema import MB, ModelConfig
from warmslot.launch.fingerprint import LaunchFiles
from warmslot.launch.fit import FIT_CONTEXT, Fit, fit
from warmslot.llamacpp import drafts, sizing, wrapper
from warmslot.llamacpp.binary import Binary, command_of
from warmslot.llamacpp.capabilities import Capabilities, Resume
from warmslot.llamacpp.devices import gpus_used, placements
from warmslot.llamacpp.flags import (
    ENCODER_FLAGS,
    FLASH_ATTENTION_FLAGS,
    KEY_TYPE_FLAGS,
    MICRO_BATCH_FLAGS,
    VALUE_TYPE_FLAGS,
    UserFlags,
    value_of,
)
from warmslot.llamacpp.process import Command
from warmslot.llamacpp.runtime_folder import RuntimeFolder
from warmslot.platform.machine import Memory, usable_cores
from warmslot.plugin import Launch
from warmslot.provision.weights import Weights

log = logging.getLogger(__name__)

QUANTIZED_KV = ["--cache-type-k", "q8_0", "--cache-type-v", "q8_0"]
SIMILARITY = 0.9
"""How much of a prompt a slot must hold for the server to choose it. With its own 0.1, chats overwrite each other."""


@dataclass(frozen=True)
class RuntimePaths:
    """Where servers run."""

    runtime: RuntimeFolder
    snapshots: Path
    state: Path | None
    cache_memory: int

    folder: Path
    """What relative paths in a user's flags start from."""

    log_prompts: bool


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """llama-server reads flags from `LLAMA_ARG_*` too, where we would not see them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")} | dict(extra)


class CommandLine:
    """`launch` is the user's flags and template, as plugins have left them. `is_shared` means by several scopes.

    `taken` is the RAM that other models have.
    """

    def __init__(
        self,
        config: ModelConfig,
        launch: Launch,
        weights: Weights,
        binary: Binary,
        paths: RuntimePaths,
        memory: Memory,
        *,
        taken: int,
        is_shared: bool,
        may_draft: bool = True,
    ) -> None:
        self._is_shared = is_shared
        self.launch = launch
        self._args = drafts.without_pools(launch.args) if is_shared else launch.args
        self.withholds_drafts = drafts.are_on(self._args) and not may_draft
        if self.withholds_drafts:
            self._args = drafts.without_drafts(self._args)
        self._name = launch.model
        self._config = config
        self._weights = weights
        self._metadata = weights.metadata
        self._binary = binary
        self._paths = paths
        self._user_flags = UserFlags.parse(config.args)
        self._template_files: dict[Path, bytes] = {}
        self.template_args = self._plan_template()
        self.placements = placements(config.replicas, binary.gpus, config.devices, launch.args, usable_cores())
        self.quantizes_kv = False
        self._gpus = gpus_used(binary.gpus, config.devices, launch.args)
        self.fit = fit(config, weights, self._args, self._gpus, memory, taken)
        if FIT_CONTEXT[0] not in binary.flags:
            self.fit = Fit(self.fit.layout, wanted=self.fit.wanted)
        self._context_args = self.fit.flags

    def fix_context(self, tokens: int) -> list[str]:
        """Give every server from now on this context, whatever memory it finds free. Returns the flags for that."""
        layout = self.fit.layout
        self._context_args = [] if layout.capacity else ["--ctx-size", str(layout.with_context(tokens).total)]
        return self._context_args

    def command(
        self, replica: int, capabilities: Capabilities, marker: str, has_changed: Callable[[], bool], *, is_again: bool
    ) -> Command:
        """`marker` stands for an image in a prompt, and `has_changed` tells whether the files have."""
        # Slot debugging shows a reply's raw text in /slots, which only Warmslot can reach.
        env = environment(self.launch.env) | {"LLAMA_SERVER_SLOTS_DEBUG": "1", "LLAMA_MEDIA_MARKER": marker}
        argv = [
            *command_of(self._binary.path),
            *self._binary.log_flags,
            *self._shortcuts(is_again=is_again),
            *self._model_args(),
            *self._context_args,
            *self.template_args,
            *self._own_args(capabilities),
            *self.placements[replica],
        ]
        log_file = self._paths.folder / self._user_flags.log_file if self._user_flags.log_file else None
        return Command(argv, env, self._paths.folder, log_file, self._prepare, has_changed)

    def has_ram_cache(self, capabilities: Capabilities) -> bool:
        """The server's RAM cache stands in for snapshots. It can't tell scopes, adapters or shifted states apart."""
        args = self.launch.args
        has_adapters = any(flag.startswith("--lora") for flag in args)
        shifts = "--context-shift" in args and not self._weights.mmproj
        is_safe = not (self._is_shared or has_adapters or shifts)
        has_room = self._ram_cache_megabytes > 0
        return is_safe and has_room and capabilities.generates and not capabilities.snapshots

    @property
    def pools_drafts(self) -> bool:
        return bool(drafts.pooling_flags(self._args))

    @property
    def makes_drafts(self) -> bool:
        return drafts.are_on(self._args)

    @property
    def wraps_template(self) -> bool:
        return "--chat-template-file" in self.template_args and self._uses_jinja

    @property
    def uses_gpu(self) -> bool:
        return bool(self._gpus)

    @property
    def gains_by_quantized_kv(self) -> bool:
        """It needs flash attention, and it slows a cold prompt, which is all that an embedding is."""
        args = self.launch.args
        is_users_choice = any(flag in args for flag in (*KEY_TYPE_FLAGS, *VALUE_TYPE_FLAGS, *ENCODER_FLAGS, "--rpc"))
        has_flash_attention = value_of(args, *FLASH_ATTENTION_FLAGS) in (None, "on", "auto")
        return self._binary.converts_f16_slowly and has_flash_attention and not (self.uses_gpu or is_users_choice)

    def _model_args(self) -> list[str]:
        """Earlier releases filed snapshots under all of these, so their order and spelling must stay."""
        layout = self.fit.layout
        args = ["--model", str(self._weights.model)]
        if self._weights.mmproj:
            args += ["--mmproj", str(self._weights.mmproj)]
        args += ["--parallel", str(layout.slots)]
        if layout.total:
            args += ["--ctx-size", str(layout.total)]
        # To some builds, one slot alone means four.
        if layout.unified or layout.slots == 1:
            args.append("--kv-unified")
        if self.quantizes_kv:
            args += QUANTIZED_KV
        return args + self._args

    def _shortcuts(self, *, is_again: bool) -> list[str]:
        """Steps of the server's start that would change nothing. A user's flags come later, and prevail."""
        flags = self._binary.flags
        args = []
        is_all_in_ram = not self.uses_gpu and "--rpc" not in self.launch.args
        if "--fit" in flags and self.fit.layout.total and is_all_in_ram:
            args += ["--fit", "off"]
        if "--no-warmup" in flags and is_again:
            args.append("--no-warmup")  # A request is waiting, and does the same.
        return args

    def _own_args(self, capabilities: Capabilities) -> list[str]:
        args = ["--alias", "model"]  # Without one, replies hold the file's path.
        args += ["--slot-save-path", str(self._paths.snapshots)]  # Erasing a slot needs it too.
        if self.has_ram_cache(capabilities):
            args += ["--cache-ram", str(self._ram_cache_megabytes), "--slot-prompt-similarity", str(SIMILARITY)]
        else:
            args += ["--cache-ram", "0"]
        if "--ctx-checkpoints" in self._binary.flags and not value_of(self.launch.args, *sizing.CHECKPOINT_FLAGS):
            args += ["--ctx-checkpoints", str(sizing.checkpoints(self._metadata, self.launch.args))]
        if self._user_flags.prompts_folder and self._paths.log_prompts:
            args += ["--log-prompts-dir", self._user_flags.prompts_folder]
        elif self._user_flags.prompts_folder:
            log.warning("%s: --log-prompts-dir is ignored, as `log_prompts` is off.", self._name)
        optional = ("--no-cache-idle-slots", "--log-prefix", "--log-timestamps", "--slots")
        return [*args, *(flag for flag in optional if flag in self._binary.flags), "--log-colors", "off"]

    @property
    def _ram_cache_megabytes(self) -> int:
        return self._paths.cache_memory // self._config.replicas // MB

    @property
    def _uses_jinja(self) -> bool:
        return "--no-jinja" not in self.launch.args

    def _plan_template(self) -> list[str]:
        template = self.launch.template
        flags = self._user_flags
        if template is None:
            return ["--chat-template", flags.template] if flags.template else []
        # Any template of ours would hide the second one that such a model has for tools.
        is_models_own = template == self._metadata.get("tokenizer.chat_template")
        if is_models_own and ("tokenizer.chat_template.tool_use" in self._metadata or "{" not in template):
            return []
        path = self._paths.runtime.path / f"{of_bytes(template.encode())}.jinja"
        self._template_files[path] = (wrapper.wrap(template) if self._uses_jinja else template).encode()
        return ["--chat-template-file", str(path)]

    def _prepare(self) -> None:
        """Make what a server needs in the runtime folder, which may have been emptied since the last start."""
        self._paths.runtime.make()
        self._paths.snapshots.mkdir(mode=0o700, exist_ok=True)
        for path, text in self._template_files.items():
            if not path.exists() or path.read_bytes() != text:  # Another replica may be reading it.
                path.write_bytes(text)

    def geometry(self, capabilities: Capabilities, slot_context: int) -> dict[str, object]:
        """All that the slots and the context do to a snapshot. `slot_context` is as a running server reports it."""
        layout = self.fit.layout
        args = self.launch.args
        architecture = self._metadata.get("general.architecture")
        streams = layout.streams
        geometry: dict[str, object] = {"streams": streams}
        if self._weights.has_long_rope:
            trained = self._metadata.get(f"{architecture}.context_length", 0)
            original = self._metadata.get(f"{architecture}.rope.scaling.original_context_length", trained)
            context = max(slot_context, (layout.capacity or 0) // streams)
            geometry["long_rope"] = context if "--override-kv" in args else context > original
        if capabilities.saved is Resume.END and f"{architecture}.attention.sliding_window" in self._metadata:
            # Such a build saves every cell of the window's cache, and these two decide how many there are.
            geometry["window"] = [layout.slots, value_of(args, *MICRO_BATCH_FLAGS)]
        return geometry

    def files(self) -> LaunchFiles:
        env = self.launch.env
        parts = self._weights.parts
        return LaunchFiles(self._binary.path, self._model_args(), env, parts, self._paths.folder)
