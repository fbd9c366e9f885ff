"""Who gives way when a store that scopes share is full."""

from collections import OrderedDict

LARGE_SHARE = 1 / 8


class Shares:
    """What each holder has of a store. The one that holds most gives way first.

    Among small holders, the one that added something longest ago does. If size counted there too, those who have left
    would fill the store for good.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._large: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __getitem__(self, holder: str) -> int:
        return self._sizes.get(holder, 0)

    def add(self, holder: str, size: int) -> None:
        """A negative size takes away."""
        total = self._sizes[holder] = self[holder] + size
        if not total:
            del self._sizes[holder]
        elif size > 0:
            self._sizes.move_to_end(holder)
        if total > LARGE_SHARE * self._limit:
            self._large.add(holder)
        else:
            self._large.discard(holder)

    def largest(self) -> str | None:
        """None if all holders are small."""
        return max(sorted(self._large), key=self.__getitem__, default=None)

    def next_to_give_way(self) -> str:
        largest = self.largest()
        return next(iter(self._sizes)) if largest is None else largest
