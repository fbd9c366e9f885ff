"""A user's llama-server flags, split into those that Warmslot takes over and those that it passes on."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

_FLAG = r"--?[a-zA-Z][\w.-]*"
DEVICE_FLAGS = ("-dev", "--device")
THREAD_FLAGS = ("-t", "--threads")
BATCH_THREAD_FLAGS = ("-tb", "--threads-batch")
BATCH_FLAGS = ("-b", "--batch-size")
MICRO_BATCH_FLAGS = ("-ub", "--ubatch-size")
KEY_TYPE_FLAGS = ("-ctk", "--cache-type-k")
VALUE_TYPE_FLAGS = ("-ctv", "--cache-type-v")
FLASH_ATTENTION_FLAGS = ("-fa", "--flash-attn")
LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
ENCODER_FLAGS = ("--embedding", "--embeddings", "--rerank", "--reranking")
DEFAULT_BATCH = 2048
DEFAULT_MICRO_BATCH = 512
_TEXTS = {
    "--chat-template": "template",
    "--chat-template-file": "template_file",
    "--log-file": "log_file",
    "--log-prompts-dir": "prompts_folder",
}


@dataclass
class UserFlags:
    slots: int | None = None
    total_context: int | None = None

    wants_full_context: bool = False
    """`-c 0` forbids the server to cut the context that the model was trained for."""

    unified: bool | None = None
    default_max_tokens: int | None = None
    template: str | None = None
    template_file: str | None = None

    log_file: str | None = None
    """Warmslot writes this itself: the server would put in it the prompts that it quotes for us."""

    prompts_folder: str | None = None

    shows_slots: bool = True
    """To clients. Warmslot itself needs the server's route."""

    passed: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, args: Sequence[str]) -> Self:
        flags = cls()
        words = normalized(args)
        for word in words:
            match word:
                case "-np" | "--parallel":
                    flags.slots = _positive(word, words)
                case "-c" | "--ctx-size":
                    flags.total_context = _positive(word, words)
                    flags.wants_full_context = not flags.total_context
                case "-n" | "--predict" | "--n-predict":
                    flags.default_max_tokens = _positive(word, words)
                case "-kvu" | "--kv-unified" | "-no-kvu" | "--no-kv-unified":
                    flags.unified = "no-" not in word
                case "--slots" | "--no-slots":
                    flags.shows_slots = word == "--slots"
                case "--chat-template-kwargs":
                    flags.passed += [word, _without_generation_prompt(next_value(word, words))]
                case _ if word in _TEXTS:
                    setattr(flags, _TEXTS[word], next_value(word, words))
                case _:
                    flags.passed.append(word)
        return flags

    @property
    def shows_page(self) -> bool:
        switches = [word for word in self.passed if word in ("--ui", "--webui", "--no-ui", "--no-webui")]
        return not (switches and switches[-1].startswith("--no-"))

    @property
    def slot_context(self) -> int | None:
        """The most that one slot may take of a unified KV cache."""
        return number_of(self.passed, "--kv-unified-per-slot") or None


def value_of(args: Sequence[str], *names: str) -> str | None:
    """What the last of these flags is set to."""
    values = [value for flag, value in itertools.pairwise(args) if flag in names]
    return values[-1] if values else None


def number_of(args: Sequence[str], *names: str, default: int = 0) -> int:
    """A value that is no number is left for the server to refuse."""
    value = value_of(args, *names) or ""
    return int(value) if value.isdecimal() else default


def without(args: Sequence[str], options: Collection[str], switches: Collection[str] = ()) -> list[str]:
    """`args` less these flags. Each of the `options` takes a value, which goes too."""
    kept = []
    words = iter(args)
    for word in words:
        if word in options:
            next(words, None)
        elif word not in switches:
            kept.append(word)
    return kept


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(_FLAG, word))


def normalized(args: Sequence[str]) -> Iterator[str]:
    """The arguments as llama-server wants them: `--a_b=c` and `"--a-b c"` both become `--a-b`, `c`."""
    for arg in args:
        if match := re.fullmatch(rf"({_FLAG})(?:(?:=| +)(.*))?", arg, re.DOTALL):
            yield match[1].replace("_", "-")
            if match[2] is not None:
                yield match[2]
        else:
            yield arg


def next_value(flag: str, words: Iterator[str]) -> str:
    value = next(words, None)
    if value is None:
        raise ValueError(f"{flag} needs a value")
    return value


def next_number(flag: str, words: Iterator[str]) -> int:
    value = next_value(flag, words)
    if not re.fullmatch(r"-?[0-9]{1,10}", value):
        raise ValueError(f"{flag} needs a whole number, not `{value}`")
    return int(value)


def _without_generation_prompt(variables: str) -> str:
    """The server finds where a reply starts by rendering without one. With this variable set, it misreads replies."""
    with contextlib.suppress(ValueError):  # The server will refuse it, in its own words.
        values = json.loads(variables)
        if isinstance(values, dict) and "add_generation_prompt" in values:
            del values["add_generation_prompt"]
            return json.dumps(values)
    return variables


def _positive(flag: str, words: Iterator[str]) -> int | None:
    """llama-server reads 0 and -1 as "choose for me"."""
    return max(next_number(flag, words), 0) or None
