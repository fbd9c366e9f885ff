"""The flags that a llama-server has, as its `--help` lists them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warmslot.errors import SetupError
from warmslot.llamacpp.binary import ask

_ENTRY = re.compile(
    r"^(?P<names>(?:--?\w[\w.-]*, +)*--?\w[\w.-]*)(?: (?P<value>\S+(?: \S+)*))?.*(?:\n .*)*", re.MULTILINE
)
_SWITCH = dict.fromkeys(("on", "enabled", "true", "1"), True) | dict.fromkeys(("off", "disabled", "false", "0"), False)


@dataclass(frozen=True)
class Option:
    names: tuple[str, ...]
    negations: tuple[str, ...]
    hint: str
    """What its values look like. Empty for a switch."""
    variable: str | None
    help: str

    @property
    def values(self) -> int:
        return 2 if re.fullmatch(r"[A-Z]+ [A-Z]+", self.hint) else int(bool(self.hint))

    @property
    def flag(self) -> str:
        return _long(self.names)

    def words(self, value: str, *, negated: bool = False) -> list[str]:
        """The arguments that give it a value from a variable or a preset."""
        if self.values:
            return [self.flag, value]
        is_on = _SWITCH.get(value.lower())
        if is_on is None:
            raise ValueError(f"{self.flag} is on or off, not `{value}`")
        if is_on != negated:
            return [self.flag]
        return [_long(self.negations)] if self.negations else []


class Options:
    def __init__(self, help_text: str) -> None:
        self.help = help_text
        options = list(_entries(help_text))
        self.by_flag = {name: option for option in options for name in (*option.names, *option.negations)}
        self._by_key = {name.lstrip("-"): (one, name in one.negations) for name, one in self.by_flag.items()}
        for option in options:
            if option.variable and option.variable.startswith("LLAMA_"):
                self._by_key[option.variable] = option, False
                if option.negations:
                    self._by_key[option.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")] = option, True

    @classmethod
    async def of(cls, binary: Path, env: Mapping[str, str] | None = None) -> Self:
        help_text = await ask(binary, ["--help"], env)
        if "--ctx-size" not in help_text:
            raise SetupError(f"{binary} does not answer --help as llama-server does: {help_text[-500:].strip()}")
        return cls(help_text)

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def setting(self, key: str, value: str) -> tuple[Option, list[str]]:
        """`key` is a variable, or a flag without its dashes."""
        if key not in self._by_key:
            raise ValueError(f"this llama-server has no flag or variable `{key}`")
        option, negated = self._by_key[key]
        return option, option.words(value, negated=negated)


def _entries(help_text: str) -> Iterator[Option]:
    for entry in _ENTRY.finditer(help_text):
        names = re.split(r", +", entry["names"])
        # Negations follow the last long name that is none. `--no-host` has no other name, so it is not one.
        plain = [at for at, name in enumerate(names) if name.startswith("--") and not name.startswith("--no-")]
        end = plain[-1] + 1 if plain and names[-1].startswith("--no-") else len(names)
        variable = re.search(r"\(env: (\w+)\)", entry[0])
        yield Option(tuple(names[:end]), tuple(names[end:]), entry["value"] or "", variable and variable[1], entry[0])


def _long(names: tuple[str, ...]) -> str:
    return next((name for name in names if name.startswith("--")), names[0])
