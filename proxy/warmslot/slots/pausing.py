"""Pausing a reply. The server can't suspend one, so its request is closed, and a later one goes on from its text."""

import abc
import asyncio
import contextlib

from warmslot.errors import RequestError
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.errors import KVCacheFullError, UpstreamError
from warmslot.llamacpp.views import SlotView
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.transcript import count_in
from warmslot.plugin import JSON
from warmslot.prompts.resuming import CONTENT, REASONING, AssistantPrefill, Resumable
from warmslot.scheduler import background, room
from warmslot.slots.jobs import most_room
from warmslot.slots.prefill import Leased, Prefill
from warmslot.tasks import Interrupter, Tasks

GOOD_END_TRIES = 8
"""How many tokens a part may go on for, to end where its text is sure to be split into the same tokens again."""
WHOLE_END_TRIES = 32
"""And to end outside a character or a stop string."""
CATCH_UP_SECONDS = 0.5
MAX_OVERFLOWS = 3
PARTIAL_CHARACTER = "\ufffd"


class Part(abc.ABC):
    """What one lease generates of a reply that can be paused."""

    def __init__(self, lease: Leased, generation: Generation, prefill: Prefill, listener: Listener) -> None:
        self._lease = lease
        self._grant = lease.grant
        self._generation = generation
        self._transcript = generation.transcript
        self._prefill = prefill
        self._listener = listener
        self.is_paused = False
        self.has_overflowed = False
        self.written = ""
        self.tokens = 0
        """Once it is paused: its raw text, and the length of that."""

    async def stream(self, path: str, body: JSON) -> None:
        if self._grant.must_pause.is_set():
            self.is_paused = True
            return
        try:
            await self._stream(path, body)
        except KVCacheFullError:
            # The server was too fast for the pause, and has emptied its slots. What was received is still there.
            self._transcript.overflows += 1
            if self._transcript.has_calls or self._transcript.overflows > MAX_OVERFLOWS:
                raise
            self.is_paused = True
            self.has_overflowed = True
        if self.is_paused:
            self._end()
            self._transcript.end_part(self.written, self.tokens)

    @abc.abstractmethod
    async def _stream(self, path: str, body: JSON) -> None: ...

    @abc.abstractmethod
    def _end(self) -> None:
        """Set `written` and `tokens`."""

    def _pass_on(self, event: JSON) -> bool:
        event = self._transcript.add(event)
        return bool(event) and self._listener(event)

    def _with_limit(self, body: JSON) -> JSON:
        if self._generation.turn.request.max_tokens is None:
            return body
        return body | {"n_predict": body["n_predict"] - self._transcript.tokens}


class CompletionPart(Part):
    """A raw completion has no parser, so its events are its text."""

    _tries = 0
    _last_text = ""
    _tokens_with_text = 0

    async def _stream(self, path: str, body: JSON) -> None:
        if self._transcript.tokens:
            body = self._with_limit(body) | {"prompt": self._extended(body["prompt"])}
        await self._prefill.stream(path, body, self._follow)

    def _follow(self, event: JSON) -> bool:
        # Only the next event shows that the last one did not end the reply. It is dropped, and generated again.
        if self._grant.must_pause.is_set() and not event.get("stop") and self._may_end():
            self.is_paused = True
            return True
        self._last_text = event.get(CONTENT, "")
        if self._last_text:
            self._tokens_with_text = count_in(event)
        return self._pass_on(event)

    def _may_end(self) -> bool:
        """After a token with no text, the server may be holding back the start of a stop string."""
        self._tries += 1
        if not self._transcript.part_tokens or self._tries > WHOLE_END_TRIES:
            return True
        return bool(self._last_text if self._tries > GOOD_END_TRIES else self._last_text[-1:].strip())

    def _end(self) -> None:
        transcript = self._transcript
        self.written = transcript.received(CONTENT).removeprefix(transcript.raw)
        self.tokens = transcript.part_tokens
        if self._generation.body.get("stop"):
            del transcript.ids[transcript.tokens + self._tokens_with_text :]
            self.tokens = self._tokens_with_text

    def _extended(self, prompt: str | list[str | int] | JSON) -> object:
        transcript = self._transcript
        if isinstance(prompt, dict):
            return prompt | {"prompt_string": prompt["prompt_string"] + transcript.raw}
        if len(transcript.ids) == transcript.tokens:
            return [prompt, *transcript.ids] if isinstance(prompt, str) else [*prompt, *transcript.ids]
        return prompt + transcript.raw if isinstance(prompt, str) else [*prompt, transcript.raw]


class ChatPart(Part):
    """A chat's events lack its markup. So it ends at a view of its slot, which has the raw text and its length."""

    def __init__(self, lease: Leased, generation: Generation, prefill: Prefill, listener: Listener) -> None:
        super().__init__(lease, generation, prefill, listener)
        self._closing = Interrupter()
        self._resumable = Resumable.ALL
        self._has_text = False
        """Until then, the slot shows the reply before this one, which may be another's."""
        self._arrived = 0
        self._held: list[JSON] | None = None
        """Events wait here while the end is sought, as they may lie beyond it."""
        self._last_view: SlotView | None = None

    async def _stream(self, path: str, body: JSON) -> None:
        if not self._transcript.tokens:
            self._resumable = await self._lease.model.resumer.resumable(body, self._generation.turn.prompt)
            await self._send(path, body)
            return
        body = self._with_limit((await self._assistant_prefill(body)).added_to(body))
        if self._transcript.has_calls:
            # A call's grammar starts at its first token, which is past. That of a required call is there all along.
            try:
                await self._send(path, body | {"tool_choice": "required"})
            except UpstreamError:
                if self._prefill.is_accepted:
                    raise
            else:
                return
        await self._send(path, body)

    async def _assistant_prefill(self, body: JSON) -> AssistantPrefill:
        transcript = self._transcript
        turn = self._generation.turn
        prefill = transcript.assistant_prefill
        prefill = prefill or await self._lease.model.resumer.prefill_for(body, turn.prompt, transcript.raw)
        if not prefill:
            # The model began its reply otherwise than the server does, as with other white space around its markup.
            thought = transcript.received(REASONING)
            field = REASONING if thought else CONTENT
            start = max(transcript.raw.find(thought), 0)
            prefill = AssistantPrefill({field: transcript.raw[start:]}, field)
            transcript.is_exact = False
        if not transcript.is_exact:
            turn.request.report_repair("reply_respelled", "messages")
        transcript.assistant_prefill = prefill
        return prefill

    async def _send(self, path: str, body: JSON) -> None:
        seeking = Tasks()
        seeking.spawn(self._seek_end())
        try:
            async with self._closing.scope():
                await self._prefill.stream(path, body, self._follow)
        except RequestError:
            self._release_held()
            raise
        finally:
            await seeking.cancel()
        self._release_held()

    def _follow(self, event: JSON) -> bool:
        is_token = self._transcript.is_decoding and "prompt_progress" not in event
        if is_token:
            self._arrived = count_in(event) or self._arrived
        if self._held is not None:
            self._held.append(event)
            return False
        if not self._has_text:
            change = event["choices"][0]["delta"] if is_token and event.get("choices") else {}
            has_text = any(map(change.get, (CONTENT, REASONING, "tool_calls")))
            if self._grant.must_pause.is_set() or (has_text and not self._may_begin(change)):
                self.is_paused = True
                return True
            self._has_text = has_text
        return self._pass_on(event)

    def _may_begin(self, change: JSON) -> bool:
        """A reply that could not be resumed needs a promise of room. If there is none, it queues again for one.

        So does a background reply that would keep the last slot.
        """
        if self._resumable is Resumable.ALL or change.get(REASONING):
            return True
        grant = self._grant
        replica = grant.slot.replica
        most = most_room(grant.job, self._lease.model.context)
        may_stay = not grant.job.is_background or background.may_keep_a_slot(self._lease.slots.scheduler.replicas)
        if may_stay and room.can_promise(most, replica, replica.running):
            grant.promised_tokens = most
            return True
        self._transcript.needs_promise = True
        return False

    async def _seek_end(self) -> None:
        await self._grant.must_pause.wait()
        if self._has_text:
            self._held = []
            with contextlib.suppress(RequestError):  # The stream fails too, if the server has.
                self._last_view = await self._view_to_end_at()
            if not self._last_view:
                return
        elif not (self._transcript.is_decoding and self._prefill.is_accepted):
            return  # The prefill's next report ends the part.
        self.is_paused = True
        self._closing.interrupt()

    async def _view_to_end_at(self) -> SlotView | None:
        """None if the reply has ended by itself. The server answers between two tokens."""
        for tries in range(WHOLE_END_TRIES):
            view = (await self._lease.client.slots())[self._grant.slot.id]
            if not view.is_busy:
                return None
            if self._is_whole(view.written or "") and (tries >= GOOD_END_TRIES or self._is_good(view)):
                break
        if self._needs_every_event:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS):
                    while self._arrived < view.decoded:  # noqa: ASYNC110
                        await asyncio.sleep(0.001)
        return view

    @property
    def _needs_every_event(self) -> bool:
        """The next part's echo brings any text that was still on its way, but not its log probabilities."""
        body = self._generation.body
        return bool(body.get("logprobs") or body.get("n_probs"))

    def _is_whole(self, written: str) -> bool:
        stops = self._generation.turn.request.raw_stops
        starts = (stop[:length] for stop in stops for length in range(1, len(stop)))
        return not written.endswith((PARTIAL_CHARACTER, *starts))

    def _is_good(self, view: SlotView) -> bool:
        """White space may join the next token. And text that the parser holds back may be the start of a call."""
        may_hide_call = self._generation.body.get("tools") and self._arrived < view.decoded
        return bool((view.written or "")[-1:].strip()) and (self._transcript.has_calls or not may_hide_call)

    def _release_held(self) -> None:
        """Pass on the events up to the part's end. A token's last event has its count."""
        events = self._held or []
        self._held = None
        if self._last_view:
            while events and not 0 < count_in(events[-1]) <= self._last_view.decoded:
                events.pop()
        for event in events:
            if self._pass_on(event):
                self.is_paused = False
                return

    def _end(self) -> None:
        if self._last_view:
            self.written = (self._last_view.written or "").rstrip(PARTIAL_CHARACTER)
            self.tokens = self._last_view.decoded
        elif self._has_text:
            self._end_at_parsed_text()

    def _end_at_parsed_text(self) -> None:
        """After an overflow, the slot no longer shows the raw reply."""
        transcript = self._transcript
        texts = {field: transcript.received(field) for field in (REASONING, CONTENT)}
        self.tokens = transcript.part_tokens
        transcript.raw = "".join(texts.values())
        transcript.assistant_prefill = AssistantPrefill(texts, CONTENT if texts[CONTENT] else REASONING)
        transcript.is_exact = False
