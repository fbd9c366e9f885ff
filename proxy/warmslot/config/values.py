"""The kinds of value that the schema is made of."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from warmslot.config.reference import HubReference, is_on_hub
from warmslot.llamacpp.flags import is_flag
from warmslot.strict import ConfigPath, from_folder

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]?)(?:I?B)?", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([smhd]?)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WINDOWS_PATH = re.compile(r'(?<![^\s=])"?(?:[A-Za-z]:|\.\.?)\\\w')
# Quoted text, to be kept; then comments, and what sh, cmd and PowerShell end a line with to go on in the next.
_NOT_WORDS = re.compile(
    r"""('[^']*'|"(?:\\.|[^"\\])*"|\\\S)|^[ \t]*#.*|(?<!\S)#[ \t].*|\\[ \t\r]*$|(?<!\S)[\\^`](?!\S)|\xa0""",
    re.MULTILINE,
)
NO_PROJECTOR = "none"


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        """How this machine reaches what listens here."""
        return f"http://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(self.host, self.host), self.port)}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 8080)


def parse_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) <= 65535) or "/" in host:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:8080, not `{value}`")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"no such file: {path}")
    return path


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise ValueError(f"no such folder: {path}")
    return path


def _server_url(value: str) -> str:
    url = urlsplit(value.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or url.fragment:
        raise ValueError(f"expected a URL such as http://gpu-1:8080, not `{value}`")
    if url.username is not None:
        raise ValueError("a URL can't hold a password. Set `api_key`.")
    # People paste the base URL that they give to OpenAI clients.
    return url.geturl().rstrip("/").removesuffix("/v1")


def _store(value: str, info: ValidationInfo) -> str:
    value = value.strip()
    if value and "://" not in value:
        return str(from_folder(Path(value), info))
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#]*)?", value):
        raise ValueError("expected a folder, or s3://BUCKET/PREFIX. An S3 server's address goes in AWS_ENDPOINT_URL")
    return value.rstrip("/")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_a_switch(value)
    match = _DURATION.fullmatch(value.strip())
    if not match:
        raise ValueError(f"expected a time, such as 90s, 5m, 2h or 30d, not `{value}`")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def _reference(value: str, info: ValidationInfo) -> str:
    if is_on_hub(value):
        HubReference.parse(value)
        return value
    path = from_folder(Path(value), info)
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a GGUF file in it, or serve all of them with `models_dir`.")
    if not path.is_file():
        raise ValueError(f"no such file: {path}. Name a GGUF file, or hf:ORG/REPO[:QUANT].")
    return str(path)


def _projector(value: str, info: ValidationInfo) -> str:
    return value if value == NO_PROJECTOR else _reference(value, info)


def flattened(value: Any) -> list[Any]:
    """An alias of a list, written as an item of another, stands for its items. A lone value is a list of one."""
    return [item for part in value for item in flattened(part)] if isinstance(value, list) else [value]


def without_comments(command: str) -> str:
    return _NOT_WORDS.sub(lambda match: match[1] or " ", command)


def split_command(text: str) -> list[str]:
    """The words of a command as people paste it. With a path of Windows in it, a backslash escapes only a quote."""
    text = without_comments(text)
    if _WINDOWS_PATH.search(text):
        text = re.sub(r'\\(?!\\*")', "\0", text)  # No command has a NUL, so that can stand in for a plain backslash.
    try:
        return [word.replace("\0", "\\") for word in shlex.split(text)]
    except ValueError:
        raise ValueError("a quotation mark is not closed") from None


def is_llama_server(program: str) -> bool:
    return bool(re.search(r"(?:llama|warmslot)-server[^/\\]*$", program)) and not program.startswith("-")


def words(value: Any) -> Any:
    if isinstance(value, str):
        found = split_command(value)
        return found[1:] if found and is_llama_server(found[0]) else found
    return [word for item in flattened(value) for word in _item_words(item)] if isinstance(value, list) else value


def _item_words(item: Any) -> list[Any]:
    """An item with several flags in it is a command line, as an alias of a string gives."""
    if isinstance(item, str):
        parts = item.split()
        return split_command(item) if parts and is_flag(parts[0]) and any(map(is_flag, parts[1:])) else [item]
    return [str(item).lower() if isinstance(item, int | float) else item]


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"expected a size, such as 512MB or 20GB, not `{value}`")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Listen = Annotated[Address, BeforeValidator(parse_address, json_schema_input_type=str | int)]
Program = Annotated[ConfigPath, AfterValidator(_existing)]
Url = Annotated[str, AfterValidator(_server_url)]
Store = Annotated[str, AfterValidator(_store)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=str | float)]
Reference = Annotated[str, AfterValidator(_reference)]
Projector = Annotated[str, AfterValidator(_projector)]
Words = Annotated[list[str], BeforeValidator(words, json_schema_input_type=list[str | float | list[str | float]] | str)]
Flat = BeforeValidator(flattened)
Folders = Annotated[
    list[Annotated[ConfigPath, AfterValidator(_folder)]],
    BeforeValidator(flattened, json_schema_input_type=list[str] | str),
]
Size = Annotated[int, Field(ge=0), BeforeValidator(_byte_count, json_schema_input_type=str | int)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
