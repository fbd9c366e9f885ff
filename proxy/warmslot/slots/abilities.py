"""What a binary, a model and a set of flags turned out to allow."""

from dataclasses import dataclass

from warmslot.slots.prefix import Content, PrefixIndex
from warmslot.slots.state import Snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class Abilities:
    snapshots: bool = True
    """Whether a saved slot can be restored and extended. If not, the server keeps evicted conversations."""

    rewinds: bool = True
    """Whether a restored slot also serves a prompt that shares only its start."""

    fixed_bytes: int = 0
    token_bytes: float = 128 * 1024

    def snapshot_size(self, tokens: int) -> int:
        return round(self.fixed_bytes + tokens * self.token_bytes)

    def is_saved(self, content: Content, snapshots: PrefixIndex[Snapshot]) -> bool:
        """Whether some snapshot can give all of `content` back."""
        snapshot = snapshots.following(content)
        return snapshot is not None and (self.rewinds or len(snapshot.content.text) == len(content.text))

    def __str__(self) -> str:
        if not self.snapshots:
            return "no snapshots, so the server keeps evicted conversations"
        return "snapshots" if self.rewinds else "extend-only snapshots"
