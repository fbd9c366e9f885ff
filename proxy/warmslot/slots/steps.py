"""How long the steps of a long prefill are, and how long it pauses between them.

The server fills each batch with one prompt before it turns to the next, and gives each running reply one token a batch.
So a prompt that goes whole stalls every other request.
"""

import asyncio
import contextlib
import time

from warmslot.llamacpp.capabilities import Resume
from warmslot.llamacpp.views import Progress
from warmslot.scheduler import background
from warmslot.scheduler.planner import STEP_SECONDS
from warmslot.scheduler.state import Grant
from warmslot.slots.slot_manager import SlotManager

TOKEN_SECONDS = 1e-5
"""Each step sends the whole prompt so far, so steps grow with it, to keep that at a few percent."""
CHECKPOINT_FACTOR = 4
"""Where each step also costs two checkpoints, steps are this much longer."""
CHECKPOINTS_A_STEP = 3
LEAST_STEPS = 4
"""With the server to itself, a prompt of fewer steps than this is not worth tokenizing for them."""
YIELDED_SHARE = 0.5
MAX_YIELDED_SECONDS = 3.0
"""A prefill has this long to spend on pauses. Each step adds that share of its own duration, up to this again."""


class Pace:
    def __init__(self, slots: SlotManager, grant: Grant) -> None:
        capabilities = slots.costs.capabilities
        self._slots = slots
        self._grant = grant
        self._batch = capabilities.efficient_batch
        self._rate = slots.costs.prefill.value
        self._credit = MAX_YIELDED_SECONDS
        self._seconds = STEP_SECONDS + TOKEN_SECONDS * grant.content.tokens
        self._least_tokens = 0
        if capabilities.live is Resume.CHECKPOINTS:
            self._seconds *= CHECKPOINT_FACTOR
            # Too many steps would push out the checkpoints from which an edit of this very message resumes.
            if grant.unevaluated < grant.content.tokens:
                most_steps = max(capabilities.max_checkpoints // CHECKPOINTS_A_STEP - 1, 1)
                self._least_tokens = grant.unevaluated // most_steps

    @property
    def is_needed(self) -> bool:
        steps = 1.5 if self._others or self._grant.job.is_background else LEAST_STEPS
        return self._grant.job.can_step and self._grant.unevaluated > steps * self.step

    @property
    def step(self) -> int:
        """In tokens."""
        tokens = self._seconds / self._rate
        if not (self._others or self._grant.job.is_background):
            tokens = max(tokens, self._least_tokens)
        return self._batch * max(round(tokens / self._batch), 1)

    async def after(self, step: Progress) -> None:
        """Learn from a step, and then let the others run."""
        seconds = step.milliseconds / 1000
        tokens = step.total - step.cached
        if seconds and tokens >= self._batch:
            self._rate = seconds / tokens
        if self._grant.job.is_background:
            await self._give_way(seconds)
            return
        self._credit = min(self._credit + YIELDED_SHARE * seconds, MAX_YIELDED_SECONDS)
        # A prompt that is nearly done would lose more by waiting than the others gain.
        longest_pause = min(self._credit, self._grant.unevaluated * self._rate)
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(longest_pause):
                while any(not other.is_stepping for other in self._others):
                    await self._slots.changed()
        self._credit = max(self._credit - (time.monotonic() - started), 0)

    async def _give_way(self, step_seconds: float) -> None:
        """It waits only for jobs that run: one in the queue may be waiting for this very prefill."""
        grant = self._grant
        replica = grant.slot.replica
        background.note_stall(replica, step_seconds, time.monotonic())
        while grant.has_slot and not grant.must_pause.is_set():
            seconds = background.seconds_to_rest(replica, time.monotonic())
            if seconds == 0:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._slots.changed()

    @property
    def _others(self) -> list[Grant]:
        """Those that it yields to. Nobody waits for a background reply's next token."""
        return [other for other in self._grant.slot.replica.foreground if other is not self._grant]
