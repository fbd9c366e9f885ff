"""Finding the flags that a llama-server would refuse, with no model loaded.

It reads its flags in order, and ends at the first bad one or at `--version`. So it is the judge itself.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from warmslot.llamacpp.binary import ask
from warmslot.llamacpp.flags import is_flag
from warmslot.llamacpp.options import Options

_REFUSAL = re.compile(
    r'^error(?:: invalid argument: (.*)| while handling argument "(.*?)": (?:error: )?(.*))', re.MULTILINE
)
_SUCCESSORS = {"--no-mmap": "--load-mode none", "--mlock": "--load-mode mlock", "--mmap": "--load-mode mmap"}
_ADAPTER_FLAGS = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled")
_FILE_FLAGS = (*_ADAPTER_FLAGS, "-md", "--model-draft", "--spec-draft-model")
"""It opens their files only when it loads the model."""


async def refusals(binary: Path, args: Sequence[str], env: Mapping[str, str], folder: Path) -> list[str]:
    """What is wrong with `args`, each mistake once."""
    options = await Options.of(binary, env)
    found = []
    groups = []
    for group in _groups(args, options):
        option = options.by_flag.get(group[0])
        if option and len(group) <= option.values:
            found.append(f"{group[0]} needs a value: {group[0]} {option.hint}")
        # Reading `--rpc` connects to its servers, and their devices are unknown until then.
        elif not (option and "--rpc" in args and "rpc" in " ".join(group).lower()):
            groups.append(group)
            found += _missing_files(group, folder)
    while groups:
        # A flag that wants more values than its help says must not swallow the only `--version`, and start serving.
        answer = await ask(binary, [*(word for group in groups for word in group), *["--version"] * 3], env, folder)
        refusal = _REFUSAL.search(answer)
        if not refusal:
            break
        word = refusal[1] or refusal[2]
        group = next((group for group in groups if word == group[0]), groups[0])
        found.append(_unknown(word, options) if refusal[1] else f"{' '.join(group)}: {_cause(refusal[3])}")
        groups.remove(group)
    return list(dict.fromkeys(found))


def _groups(args: Sequence[str], options: Options) -> list[list[str]]:
    """Each flag with its values. An unknown one takes the words up to the next flag."""
    groups: list[list[str]] = []
    for word in args:
        if groups and _takes(groups[-1], word, options):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _takes(group: list[str], word: str, options: Options) -> bool:
    option = options.by_flag.get(group[0])
    if not option:
        return not is_flag(word)
    return len(group) <= option.values and word not in options.by_flag


def _missing_files(group: list[str], folder: Path) -> Iterator[str]:
    flag = group[0]
    if flag not in _FILE_FLAGS:
        return
    value = group[1] if len(group) > 1 else ""
    for item in value.split(","):
        name = item.rsplit(":", 1)[0] if flag.endswith("-scaled") else item
        if not (folder / name).is_file():
            yield f"{flag}: no such file: {folder / item}"


def _unknown(word: str, options: Options) -> str:
    if not word.startswith("-"):
        return f"`{word}` is neither a flag nor the value of one"
    successor = _SUCCESSORS.get(word)
    if successor and successor.split()[0] in options.by_flag:
        return f"this llama-server has no {word}. Write `{successor}` instead."
    nearest = difflib.get_close_matches(word, options.by_flag, n=1, cutoff=0.75)
    return f"this llama-server has no {word}." + "".join(f" Did you mean {name}?" for name in nearest)


def _cause(text: str) -> str:
    """Of a bad number, the server says only which C++ function failed."""
    return "expected a number" if re.match(r"sto(i|l|ul|ull|f|d)\b", text) else text
