"""The erasures that have begun and not ended. They are written down first, so that a crash only delays them."""

import asyncio
import logging
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from warmslot.erasure import Erasure
from warmslot.provision.files import staged

log = logging.getLogger(__name__)

FILE_NAME = "forgetting.v1.json"


class Order(BaseModel):
    scopes: tuple[str, ...]

    name: str | None
    """None once this machine has done its part, and only workers are left."""

    done: set[str] = set()
    """The URLs of the workers that have done theirs."""

    @property
    def erasure(self) -> Erasure:
        return Erasure(name=self.name or "", scopes=self.scopes)


_ORDERS = TypeAdapter(list[Order])


class Pending:
    def __init__(self, state: Path | None) -> None:
        self._file = state / FILE_NAME if state else None
        self.orders: list[Order] = []
        self._saving = asyncio.Lock()

    def add(self, order: Order) -> None:
        """It takes the place of an earlier attempt."""
        others = [one for one in self.orders if one.scopes != order.scopes or one.name not in (None, order.name)]
        self.orders = [*others, order]

    def load(self) -> None:
        try:
            if self._file and self._file.exists():
                self.orders = _ORDERS.validate_json(self._file.read_bytes())
        except (OSError, ValueError):
            log.error("%s can't be read. Run the last `warmslot forget` again, as it had not finished.", self._file)

    async def save(self) -> None:
        """A full disk must not stop an erasure, which frees room."""
        try:
            async with self._saving:
                await asyncio.to_thread(self._write, _ORDERS.dump_json(self.orders) if self.orders else b"")
        except OSError as error:
            log.warning("Can't write %s (%s), so forgetting would not go on after a restart.", self._file, error)

    def _write(self, data: bytes) -> None:
        if self._file and data:
            with staged(self._file) as scratch:
                scratch.touch(0o600)
                scratch.write_bytes(data)
        elif self._file:
            self._file.unlink(missing_ok=True)
