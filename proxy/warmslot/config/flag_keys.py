"""The flags of llama-server that Warmslot must control, turned into the keys that mean the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

from warmslot.config.document import Document, read_text
from warmslot.config.mistakes import KeyPath
from warmslot.config.values import DEFAULT_ADDRESS, NO_PROJECTOR, Address, flattened, words
from warmslot.errors import SetupError
from warmslot.llamacpp.flags import next_number, next_value, normalized
from warmslot.platform.machine import Memory

CONTEXT_SHIFTS = 100
"""A bare server shifts without end. No request may hold a slot for ever."""

REFUSED = {
    ("-mu", "--model-url", "-dr", "--docker-repo", "-mmu", "--mmproj-url"): "download the file and name it, or use -hf",
    ("--ssl-key-file", "--ssl-cert-file"): "Warmslot does not speak TLS. Put a proxy in front of it for that",
    ("--api-prefix",): "Warmslot's routes have no prefix. Put a proxy in front of it to add one",
    ("--models-preset",): "`warmslot import FILE` turns the presets into models",
    ("--connect", "--connect-code"): "its tunnel would let others reach the server without Warmslot's keys and guards",
}
NEEDLESS = {
    ("-sps", "--slot-prompt-similarity"): "Warmslot gives each request the slot that holds most of its prompt",
    ("--cache-idle-slots",): "Warmslot keeps snapshots of idle slots",
    ("--reuse-port",): "a conversation's turns must reach the Warmslot that holds it",
    ("--log-disable",): "Warmslot reads the server's log to explain failures",
    ("--models-autoload", "--no-models-autoload"): "a model loads when it is asked for",
}
_WHY_REFUSED = {flag: reason for flags, reason in REFUSED.items() for flag in flags}
_WHY_NEEDLESS = {flag: reason for flags, reason in NEEDLESS.items() for flag in flags}
_LOCAL_ORIGINS = [f"*://{host}{port}" for host in ("localhost", "127.0.0.1", "[::1]") for port in ("", ":*")]
_SHARED_LISTS = ("api_keys", "cors_origins", "models_dir")
_TEXTS = {
    **dict.fromkeys(("-m", "--model"), "model"),
    **dict.fromkeys(("-mm", "--mmproj"), "mmproj"),
    **dict.fromkeys(("-hf", "-hfr", "--hf-repo"), "repo"),
    **dict.fromkeys(("-hff", "--hf-file"), "file"),
}


@dataclass
class FlagKeys:
    model: dict[str, Any] = field(default_factory=dict)
    """Keys of the model."""

    shared: dict[str, Any] = field(default_factory=dict)
    """Keys of the whole configuration, with a dot for each level."""

    host: str | None = None
    port: int | None = None
    args: list[str] = field(default_factory=list)
    """The other flags."""

    notes: list[str] = field(default_factory=list)
    mistakes: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, args: Sequence[str], folder: Path = Path()) -> Self:
        keys = cls()
        rest = normalized(args)
        for flag in rest:
            try:
                keys._take(flag, rest, folder)
            except (ValueError, SetupError) as error:
                keys.mistakes.append(str(error))
        repo = keys.model.pop("repo", None)
        file = keys.model.pop("file", None)
        if repo:
            keys.model["model"] = f"hf:{repo.partition(':')[0]}:{PurePosixPath(file).name}" if file else f"hf:{repo}"
        elif file:
            keys.mistakes.append("--hf-file needs --hf-repo")
        return keys

    def address(self, default: Address = DEFAULT_ADDRESS) -> Address:
        return Address(self.host or default.host, default.port if self.port is None else self.port)

    def _take(self, flag: str, rest: Iterator[str], folder: Path) -> None:
        if flag in _WHY_REFUSED:
            if flag != "--connect":
                next(rest, None)
            raise ValueError(f"{flag} can't be honoured: {_WHY_REFUSED[flag]}.")
        if flag in _WHY_NEEDLESS:
            self.notes.append(f"{flag} has no effect: {_WHY_NEEDLESS[flag]}.")
            if flag in ("-sps", "--slot-prompt-similarity"):
                next_value(flag, rest)
        elif flag == "--host":
            self.host = _host(next_value(flag, rest))
        elif flag == "--port":
            self.port = _port(next_number(flag, rest))
        elif not (self._take_own(flag, rest, folder) or self._take_shared(flag, rest, folder)):
            self.args.append(flag)

    def _take_own(self, flag: str, rest: Iterator[str], folder: Path) -> bool:
        match flag:
            case _ if flag in _TEXTS:
                self.model[_TEXTS[flag]] = next_value(flag, rest)
            case "--no-mmproj" | "--no-mmproj-auto":
                self.model.setdefault("mmproj", NO_PROJECTOR)
            case "-a" | "--alias":
                self.model.setdefault("aliases", []).extend(_items(next_value(flag, rest)))
            case "--sleep-idle-seconds":
                self.model["unload_after"] = max(next_number(flag, rest), 0) or None
            case "--context-shift" | "--no-context-shift":
                self.model["plugins.loop_guard.max_context_shifts"] = None if "no-" in flag else CONTEXT_SHIFTS
            case "--cache-prompt" | "--no-cache-prompt":
                self.model["plugins.parameters.defaults.cache_prompt"] = False if "no-" in flag else None
            case "--media-path":
                self.model["plugins.images.urls.folder"] = str((folder / next_value(flag, rest)).absolute())
            case "-v" | "--verbose" | "--log-verbose":
                self.model["plugins.parameters.defaults.verbose"] = True
                return False  # The server's log grows too.
            case _:
                return False
        return True

    def _take_shared(self, flag: str, rest: Iterator[str], folder: Path) -> bool:
        match flag:
            case "--api-key":
                self.shared.setdefault("api_keys", []).extend(_items(next_value(flag, rest)))
            case "--api-key-file":
                self.shared.setdefault("api_keys", []).extend(_keys_in(folder / next_value(flag, rest)))
            case "--cors-origins":
                origins = _items(next_value(flag, rest))
                self.shared["cors_origins"] = _LOCAL_ORIGINS if origins == ["localhost"] else origins
            case "--models-dir":
                self.shared["models_dir"] = [next_value(flag, rest)]
            case "--models-max":
                self.shared["max_loaded_models"] = next_number(flag, rest) or None
            case "-cram" | "--cache-ram":
                size = next_number(flag, rest)
                self.shared["cache.memory"] = f"{size if size >= 0 else Memory.inspect().limit // 1024**2}MB"
            case "--slot-save-path":
                self.shared["state_dir"] = str(Path(next_value(flag, rest), "warmslot"))
            case _:
                return False
        return True

    def add_to(self, entry: dict[str, Any], name: str, data: dict[str, Any], folder: Path = Path()) -> None:
        """Set the keys in the model's `entry` and the configuration's `data`. Keys that are set already prevail."""
        own = dict(self.model)
        if aliases := [alias for alias in own.pop("aliases", ()) if alias != name]:
            entry["aliases"] = list(dict.fromkeys([*map(str, flattened(entry.get("aliases") or [])), *aliases]))
        for key in ("model", "mmproj"):
            ours = entry.get(key)
            theirs = own.get(key)
            if ours and theirs and folder / str(ours) != folder / own.pop(key):
                self.mistakes.append(f"the flags name {theirs}, which contradicts `{key}`. Keep one of them.")
        for key, value in own.items():
            self._set(entry, key, value)
        for key, value in self.shared.items():
            if key in _SHARED_LISTS:
                known = flattened(data.get(key) or [])
                data[key] = [*known, *(item for item in value if item not in known)]
            else:
                self._set(data, key, value)
        if self.host or self.port is not None:
            self._set(data, "listen", str(self.address()))
        entry["args"] = self.args

    def _set(self, holder: Any, path: str, value: Any) -> None:
        if value is None:
            return
        *outer, key = path.split(".")
        for name in outer:
            if isinstance(holder, dict):
                holder[name] = {} if holder.get(name) in (None, True) else holder[name]
                holder = holder[name]
        if isinstance(holder, dict) and holder.get(key) is None:
            holder[key] = value
            return
        kept = holder[key] if isinstance(holder, dict) else "off"
        if kept != value:
            self.notes.append(f"the flags ask for `{path}: {value}`, but {kept} is set and prevails.")


def move_flags(document: Document, at: KeyPath, entry: Any) -> None:
    """Leave in the entry's `args` only flags that its servers may be given."""
    if not (isinstance(entry, dict) and entry.get("args")):
        return
    try:
        args = words(entry["args"])
    except ValueError:
        return  # Validation reports it.
    if isinstance(args, list) and all(isinstance(arg, str) for arg in args):
        keys = FlagKeys.parse(args, document.folder)
        keys.add_to(entry, str(at[-1]), document.data, document.folder)
        document.args[at] = keys.args
        document.notes += [document.place((*at, "args"), note) for note in keys.notes]
        document.mistakes += [document.place((*at, "args"), mistake) for mistake in keys.mistakes]


def _host(host: str) -> str:
    if "," in host or "/" in host or host.endswith(".sock"):
        raise ValueError(f"--host {host} can't be honoured: Warmslot listens on one IP address or host name.")
    return host.strip("[]")


def _port(port: int) -> int:
    if not 0 <= port <= 65535:
        raise ValueError(f"--port needs a number up to 65535, not {port}")
    return port


def _items(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _keys_in(path: Path) -> list[str]:
    lines = (line.strip() for line in read_text(path).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise ValueError(f"--api-key-file: {path} has no key in it")
    return keys
