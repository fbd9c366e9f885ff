"""The kinds of value that the schema is made of."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from warmslot.config.reference import check_reference
from warmslot.strict import ConfigPath, from_folder

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]?)(?:I?B)?", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([smh]?)")


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        """How this machine reaches what listens here."""
        return f"http://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(self.host, self.host), self.port)}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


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


def _server_url(value: str) -> str:
    url = urlsplit(value.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or url.fragment:
        raise ValueError(f"expected a URL such as http://gpu-1:8080, not `{value}`")
    if url.username is not None:
        raise ValueError("a URL can't hold a password. Set `api_key`.")
    # People paste the base URL that they give to OpenAI clients.
    return url.geturl().rstrip("/").removesuffix("/v1")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_a_switch(value)
    if not (match := _DURATION.fullmatch(value.strip())):
        raise ValueError(f"expected a time, such as 90s, 5m or 2h, not `{value}`")
    return float(match[1]) * 60 ** "smh".index(match[2] or "s")


def _reference(value: str, info: ValidationInfo) -> str:
    if value.startswith("hf:"):
        check_reference(value)
        return value
    path = from_folder(Path(value), info)
    if not path.is_file():
        raise ValueError(f"no such file: {path}. Name a GGUF file, or hf:ORG/REPO[:QUANT].")
    return str(path)


def _words(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value.replace("\\\n", " "))
    if isinstance(value, list):
        return [str(word).lower() if isinstance(word, bool) else word for word in value]
    return value


def _byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip())):
        raise ValueError(f"expected a size, such as 512MB or 20GB, not `{value}`")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Listen = Annotated[Address, BeforeValidator(parse_address, json_schema_input_type=str | int)]
Program = Annotated[ConfigPath, AfterValidator(_existing)]
Url = Annotated[str, AfterValidator(_server_url)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=str | float)]
Reference = Annotated[str, AfterValidator(_reference)]
Words = Annotated[list[str], BeforeValidator(_words, json_schema_input_type=list[str | float] | str)]
Size = Annotated[int, Field(ge=0), BeforeValidator(_byte_count, json_schema_input_type=str | int)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
