"""What is to be forgotten, and how to tell whose a scope is."""

import math
import re
from dataclasses import dataclass

KEYLESS = "keyless"
"""The account of callers who have no key. An empty account means something else: that none was recorded."""

_NARROWED = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Erasure:
    """All that some scopes hold, or all that was last used before some time."""

    name: str = ""
    """Of the key or the person. It is empty on a worker, which is told only scopes, and when forgetting by age."""

    scopes: tuple[str, ...] = ()
    """Each stands also for the scopes within it: those of a key's people, and those that were narrowed from it."""

    before: float = -math.inf
    """With `cache.max_age`, in seconds since the epoch."""

    def covers(self, scope: str, account: str = "", used: float = math.inf) -> bool:
        """Whether something must go, given its `request.scope`, its `request.caller.scope` and its last use.

        A narrowed scope is a hash. If its account is unknown it may be anyone's, so forgetting anyone covers it.
        """
        may_be_theirs = bool(self.scopes) and is_ownerless(scope, account)
        return used < self.before or self.owns(scope, account) or may_be_theirs

    def owns(self, scope: str, account: str = "") -> bool:
        """Whether the scope is known to be theirs."""
        return any(own in (scope, account) or scope.startswith(f"{own}.") for own in self.scopes)


def is_ownerless(scope: str, account: str) -> bool:
    """Release 814a365 stored a narrowed scope, which is a hash, with no account."""
    return account in ("", scope) and bool(_NARROWED.fullmatch(scope))


def lineage(scope: str, account: str) -> str:
    """The scope as a path from its key's, such as `KEY.PERSON.NARROWED`. All of an owner's paths start alike."""
    return scope if account == KEYLESS or scope.startswith(account) else f"{account}.{scope}"
