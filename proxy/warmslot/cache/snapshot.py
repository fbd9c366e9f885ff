"""What is known of a saved slot, wherever its bytes are."""

from dataclasses import KW_ONLY, dataclass

from warmslot.prefix.prefix import Prefix

TYPICAL_PAUSE_SECONDS = 120


@dataclass(slots=True, eq=False)
class Snapshot:
    content: Prefix
    name: str = ""
    _: KW_ONLY
    model: str = ""
    fingerprint: str = ""

    size: int = 0
    """Of its whole file."""

    seconds: float = 0.0
    """What evaluating its tokens would take."""

    used: float = 0.0
    """On the monotonic clock."""

    returns: int = 0
    """How often it, or an earlier snapshot of its conversation, has been restored."""

    crashes: int = 0
    """How often a server has been lost while it was to restore this."""

    is_branch: bool = False
    """It ends where prompts part, and so is of use to more than the conversation that it was taken from."""

    is_stale: bool = False
    """A slot holds its conversation, at this turn or a later one. So it is the first to go."""

    can_cut: bool = False
    """Whether the self-test has proved its file's layout, so that it may be cut into blocks."""

    due: float = 0.0
    """When it is to be written to disk."""

    def value(self, now: float) -> float:
        """The seconds that each of its bytes is expected to save, up to a factor.

        The chance of a return grows with earlier returns, and falls with the length of the silence.
        """
        chance = (1 + self.returns) / (3 + self.returns) / (TYPICAL_PAUSE_SECONDS + now - self.used)
        return 0.0 if self.is_stale else chance * self.seconds / max(self.size, 1)

    def is_superseded_by(self, later: "Snapshot") -> bool:
        if self.is_branch != later.is_branch or not later.content.continues(self.content):
            return False
        # A branch point that several conversations share has no key.
        key = self.content.conversation_key
        return not self.is_branch or (bool(key) and key == later.content.conversation_key)

    def is_left_behind_by(self, wanted: Prefix) -> bool:
        """Whether its own conversation goes on from it, so that the slot will hold all that it does."""
        return not self.is_branch and wanted.continues(self.content)
