"""A model of llama-server's inference loop: its slots, its KV cache, and the files that it saves."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.simulation import template
from tests.simulation.completion import Completion, Embedding, State
from tests.support.slot_files import rows_of, slot_file
from warmslot.llamacpp.capabilities import Resume
from warmslot.prefix.prefix import SHARED_SCOPE
from warmslot.text import common_length

TOKEN_BYTES = 64
STATE_BYTES = 800
NAME = slice(12, 20)
"""Where a file has its prompt. A simulated one has its key in `World.saved` there."""
MAX_CHECKPOINTS = 8
RAM_CACHE_STATES = 6
DAMAGED = "a damaged file"


@dataclass
class Slot:
    id: int
    state: State = field(default_factory=State)
    task: Completion | None = None
    last: Completion | None = None
    last_reply: str = ""
    used: float = -1
    lora: list = field(default_factory=list)

    def view(self):
        view = {"id": self.id, "is_processing": bool(self.task), "n_prompt_tokens": self.state.tokens}
        return view | (self.last.view(self.last_reply, is_busy=bool(self.task)) if self.last else {})


class Server:
    def __init__(self, world, flags, abort):
        self.world, self.flags, self._abort = world, flags, abort
        self.kind = world.scenario.capabilities
        self.slots = [Slot(number) for number in range(int(flags["--parallel"]))]
        self.capacity = int(flags["--ctx-size"])
        streams = 1 if "--kv-unified" in flags else len(self.slots)
        self.context = self.capacity // streams
        self.stalled_until = 0.0
        self._model = Path(flags["--model"]).name, streams
        self._ram_cache = []
        self._queue = []
        self._arrived = asyncio.Event()

    @property
    def is_working(self):
        return bool(self._queue) or any(slot.task for slot in self.slots)

    def submit(self, call):
        if "embeddings" in call.path:
            call.results = []
            self._queue += [Embedding(call, text) for text in call.body["input"]]
        elif call.path.startswith("/slots"):
            self._queue.append(call)
        elif (task := Completion(call, self.kind, self.flags.get("--alias"))).total < self.context:
            self._queue.append(task)
        else:
            counts = {"n_prompt_tokens": task.total, "n_ctx": self.context}
            call.refuse(400, "too long", type="exceed_context_size_error", **counts)
        self._arrived.set()

    async def run(self):
        while True:
            if not self.is_working:
                self._arrived.clear()
                await self._arrived.wait()
            if (stall := self.stalled_until - self.world.clock.now) > 0:
                await asyncio.sleep(stall)
            for task in list(self._queue):
                if self._launch(task) if isinstance(task, Completion) else await self._act(task):
                    self._queue.remove(task)
            await self._batch()

    def _launch(self, task):
        idle = [slot for slot in self.slots if not slot.task]
        if task.pin is not None:
            slot = self.slots[task.pin]
            self.world.require(not slot.task, f"a request is pinned to busy slot {slot.id}")
        else:
            least = float(self.flags.get("--slot-prompt-similarity", 0.1)) * len(task.prompt)
            alike = [slot for slot in idle if common_length(slot.state.text, task.prompt) > least]
            slot = min(reversed(alike or idle), key=lambda slot: slot.used, default=None)
        if not slot or slot.task:
            return False
        if task.pin is None and self.flags["--cache-ram"] != "0" and not isinstance(task, Embedding):
            self._ram_cache = [slot.state, *self._ram_cache[: RAM_CACHE_STATES - 1]]
            slot.state = max(self._ram_cache, key=lambda state: self._resume_point(state, task))
        task.scope = self._owner(slot.state, task)
        if task.lora and task.lora != slot.lora:
            slot.state = State()
        task.cached, slot.lora = self._resume_point(slot.state, task), task.lora
        self._check_reuse(slot.state, task)
        slot.state = slot.state.reused_by(task)
        slot.task = slot.last = task
        task.start(slot.id, self.world.clock.now)
        return True

    def _owner(self, state, task):
        """A request that evicts a conversation may first finish its prefill, which is then still that conversation's.

        No client sees what a prefill reuses. A reply that goes on from a stranger's tokens is found all the same.
        """
        held_for = state.call and state.call.scope
        if task.is_prefill and not task.is_cold and held_for not in (None, SHARED_SCOPE):
            task.call.scope = held_for
        return task.call.scope

    def _resume_point(self, state, task):
        shared = 0 if task.is_cold else min(state.shared_with(task.prompt), task.total - 1)
        if self.kind.live is Resume.ANYWHERE or shared == state.tokens:
            return shared
        return max((point for point in map(template.count, state.checkpoints) if point <= shared), default=0)

    def _check_reuse(self, state, task):
        world, reused = self.world, state.text[: 4 * task.cached]
        world.counts["reused tokens"] += task.cached
        strangers = set(state.owners[: task.cached]) - {task.scope, SHARED_SCOPE}
        if self.flags["--cache-ram"] != "0" and task.scope:  # Its lone user's chats and embeddings share the slots.
            owner = task.scope.partition("\0")[0]
            strangers -= {owner, f"{owner}\0pooling"}
        world.require(not strangers, f"{task.scope!r} reuses tokens of {sorted(strangers)}")
        if self.kind.live is not Resume.ANYWHERE and 0 < task.cached < state.tokens:
            world.require(reused in state.checkpoints, "a request resumes from another conversation's checkpoint")

    async def _batch(self):
        budget = int(self.flags.get("-b", 2048))
        work = []
        for slot in self.slots:
            if slot.task and slot.task.is_cancelled():
                self._release(slot)
            elif slot.task and (text := slot.task.next_text(slot.state.tokens, budget)):
                budget -= template.count(text)
                work.append((slot, text))
        tokens = sum(template.count(text) for _, text in work)
        if work and self._make_room(tokens):
            scenario = self.world.scenario
            idle_cells = sum(slot.state.tokens for slot in self.slots if not slot.task)
            await asyncio.sleep(0.01 + tokens * (scenario.token_seconds + idle_cells * scenario.cell_seconds))
            self.world.clock.announce("batch")
            for slot, text in work:
                self._evaluate(slot, text)

    def _evaluate(self, slot, text):
        state, task = slot.state, slot.task
        is_near_end = 0 <= task.total - state.tokens - template.count(text) < self.kind.micro_batch
        if self.kind.live is not Resume.ANYWHERE and state.text and is_near_end:
            state = replace(state, checkpoints=(*state.checkpoints, state.text)[-MAX_CHECKPOINTS:])
        slot.state = state.extended(text, task.scope)
        if task.advance(slot.state, self.context, self.world.clock.now):
            slot.last_reply = task.written
            self._release(slot)

    def _release(self, slot):
        slot.task, slot.used = None, self.world.clock.now

    def _make_room(self, tokens):
        """A full KV cache drops idle slots without a word, and then fails every running request."""
        for slot in sorted(self.slots, key=lambda slot: bool(slot.task)):
            if sum(one.state.tokens for one in self.slots) + tokens <= self.capacity:
                return True
            if slot.task:
                break
            self.world.counts["slots dropped by a server"] += bool(slot.state.text)
            slot.state = State(call=slot.state.call, is_dropped=True)
        for slot in self.slots:
            if slot.task:
                slot.task.call.refuse(500, "Context size has been exceeded.")
                slot.state = State(is_dropped=True)
                self._release(slot)
        return False

    async def _act(self, call):
        """It waits for a busy slot, and stalls all others."""
        if call.path == "/slots":
            call.answer([slot.view() for slot in self.slots])
            return True
        number, _, action = call.path.removeprefix("/slots/").partition("?action=")
        if (slot := self.slots[int(number)]).task:
            return False
        self.world.clock.announce(action)
        await asyncio.sleep(self.world.scenario.transfer_seconds)
        with self.world.disk.unwatched():
            path = Path(self.flags["--slot-save-path"], call.body.get("filename", ""))
            try:
                call.answer({"save": self._save, "restore": self._restore, "erase": self._erase}[action](slot, path))
            except (OSError, LookupError):
                call.refuse(500 if action == "save" else 400, f"Unable to {action} slot")
        return True

    def _save(self, slot, path):
        state, saved = slot.state, self.world.saved
        state = replace(state, checkpoints=()) if self.kind.saved is Resume.END else state
        name = b"%08d" % len(saved)
        rows = rows_of(state.text or " ")
        form = {"prompt": name, "slot": slot.id, "turned": len(self.slots) == 2}
        form["state"] = state.text[-40:].encode().ljust(STATE_BYTES)
        form["checkpoints"] = [
            (template.count(one), one[-40:].encode().ljust(STATE_BYTES)) for one in state.checkpoints
        ]
        # In a unified cache, the cells need not be in order. The file means the same either way.
        order = range(len(rows))[::-1] if "--kv-unified" in self.flags and len(saved) % 4 == 0 else None
        data = slot_file(rows, order=order, **form)
        files = [data, slot_file(rows, **form) if order else data]
        if path.name.startswith("probe-"):
            # The self-test swaps the halves of the cells, and keeps only the last checkpoint.
            half = len(rows) // 2
            swapped = [*range(half, len(rows)), *range(half)]
            files.append(slot_file(rows, order=swapped, **form | {"checkpoints": form["checkpoints"][-1:]}))
        saved[name] = self._model, state, files
        path.write_bytes(data[:-9] if self.world.disk.is_full else data)
        return {"n_saved": state.tokens, "n_written": len(data), "timings": self._timings}

    def _restore(self, slot, path):
        self._erase(slot, path)
        found = path.read_bytes()
        model, state, files = self.world.saved[found[NAME]]
        self.world.require(model == self._model, "another model's snapshot is restored")
        if len(found) < len(files[0]) and found not in files:
            self._abort()
        elif sum(one.state.tokens for one in self.slots) + state.tokens > self.capacity:
            raise LookupError("no room")
        state = state if found in files else replace(state, owners=(DAMAGED,) * state.tokens)
        slot.state = replace(state, checkpoints=state.checkpoints or slot.state.checkpoints)
        return {"timings": self._timings}

    def _erase(self, slot, _):
        """A build that saves no checkpoints does not remove them either."""
        slot.state = State(checkpoints=slot.state.checkpoints if self.kind.saved is Resume.END else ())
        return {}

    @property
    def _timings(self):
        return dict.fromkeys(("save_ms", "restore_ms"), 1000 * self.world.scenario.transfer_seconds)
