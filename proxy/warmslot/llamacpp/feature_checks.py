"""Counting, while serving, the failures that the self-test looks for at load."""

import logging
from collections import Counter, deque
from collections.abc import Callable

from warmslot.llamacpp.capabilities import Capabilities, Feature, describe_loss

log = logging.getLogger(__name__)

WINDOW = 20
PERSISTENT = 5
"""Failures among the last `WINDOW` uses. A few may be innocent, and a broken feature may work by luck."""


class FeatureChecks:
    def __init__(
        self, model: str, capabilities: Capabilities, events: Counter[str], on_persistent: Callable[[], None]
    ) -> None:
        self.model = model
        self._capabilities = capabilities
        self.events = events
        self._on_persistent = on_persistent
        self._outcomes = {feature: deque[bool](maxlen=WINDOW) for feature in Feature}
        self._warned: set[Feature] = set()

    @property
    def lost(self) -> dict[Feature, str]:
        """What is off since the self-test, or keeps failing now, each with its cause and consequence."""
        causes = {
            feature: f"it passed the self-test, but failed on {failures} of its last {len(outcomes)} uses"
            for feature, outcomes in self._outcomes.items()
            if (failures := outcomes.count(False)) >= PERSISTENT
        }
        causes |= self._capabilities.lost
        return {feature: describe_loss(feature, cause) for feature, cause in causes.items()}

    def observe(self, feature: Feature, *, works: bool) -> None:
        if not self._capabilities.has(feature):
            return
        self._outcomes[feature].append(works)
        if works:
            return
        self.events[f"failed_{feature}"] += 1
        if feature not in self._warned and (loss := self.lost.get(feature)):
            self._warned.add(feature)
            log.warning("%s has lost %s", self.model, loss)
            self._on_persistent()
