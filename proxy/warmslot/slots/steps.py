"""Evaluating a long prompt in steps, so that other requests get in between them.

The server fills each batch with one prompt before it turns to the next, and gives each running reply one token a batch.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from warmslot.llamacpp.capabilities import Resume
from warmslot.llamacpp.views import Progress
from warmslot.scheduler.planner import STEP_SECONDS
from warmslot.scheduler.state import Job, Phase, Replica
from warmslot.slots.slot_manager import SlotManager

TOKEN_SECONDS = 1e-5
"""Each step sends the whole prompt so far, so steps grow with it, to keep that at a few percent."""
CHECKPOINT_FACTOR = 4
"""Where each step also costs two checkpoints, steps are this much longer."""
CHECKPOINTS_A_STEP = 3
LEAST_STEPS = 4
"""With the server to itself, a prompt that is shorter than this is not worth tokenizing for steps."""
YIELDED_SHARE = 0.5
MAX_YIELDED_SECONDS = 3.0
"""Each step earns the others that share of its time, of which they can save up this much."""


@dataclass
class Pace:
    slots: SlotManager
    job: Job
    replica: Replica

    def __post_init__(self) -> None:
        capabilities = self.slots.costs.capabilities
        self._rate = self.slots.costs.prefill.value
        self._credit = MAX_YIELDED_SECONDS
        self._seconds = STEP_SECONDS + TOKEN_SECONDS * self.job.content.tokens
        self._least = 0
        if capabilities.live is Resume.CHECKPOINTS:
            self._seconds *= CHECKPOINT_FACTOR
            # Too many steps would push out the checkpoints from which an edit of this very message resumes.
            if self.job.unevaluated < self.job.content.tokens:
                self._least = self.job.unevaluated // max(capabilities.max_checkpoints // CHECKPOINTS_A_STEP - 1, 1)

    @property
    def is_needed(self) -> bool:
        return self.job.yields and self.job.unevaluated > self.step * (1.5 if self._others else LEAST_STEPS)

    @property
    def step(self) -> int:
        """In tokens."""
        unit = self.slots.costs.capabilities.efficient_batch
        tokens = self._seconds / self._rate
        return unit * max(round((tokens if self._others else max(tokens, self._least)) / unit), 1)

    async def after(self, step: Progress) -> None:
        """Learn from a step, and then let the others run."""
        seconds, tokens = step.milliseconds / 1000, step.total - step.cached
        if seconds and tokens >= self.slots.costs.capabilities.efficient_batch:
            self._rate = seconds / tokens
        self._credit = min(self._credit + YIELDED_SHARE * seconds, MAX_YIELDED_SECONDS)
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            # A prompt that is nearly done would lose more by waiting than the others gain.
            async with asyncio.timeout(min(self._credit, self.job.unevaluated * self._rate)):
                while any(not job.is_stepping for job in self._others):
                    await self.slots.changed()
        self._credit = max(self._credit - (time.monotonic() - started), 0)

    @property
    def _others(self) -> list[Job]:
        return [job for job in self.replica.jobs if job is not self.job and job.phase is not Phase.RELEASING]
