"""What a request asks of the scheduler: its text, its room, and the places where its prefill might be cut."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from warmslot.llamacpp.capabilities import Feature
from warmslot.pipeline.generation import Generation
from warmslot.pipeline.transcript import Transcript
from warmslot.plugin import JSON, Message, Prompt, Request, Turn, listed_tools, preamble_of, text_of
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.prompts.resuming import Resumable
from warmslot.scheduler.state import Job
from warmslot.slots.slot_manager import SlotManager

REPLY_TOKENS = 512
"""How much of a unified KV cache is reserved ahead of a reply. Half of it is left when it takes more, or is paused."""
RANDOM_SEEDS = (None, -1, 2**32 - 1)
ESTIMATED_BYTES = 2048
"""A unified KV cache admits a prompt on an estimate only when this little of it is new."""
DOUBTED_BYTES = 128
"""It promises room on one only when this little is."""
SOUGHT_CHARS = 200
"""A message is found in the prompt by this much of its start or its end."""


async def for_turn(turn: Turn, model: ServedModel, slots: SlotManager) -> Job:
    launched = slots.launched
    request = turn.request
    content = _estimate(turn, model)
    max_tokens = model.context if request.max_tokens is None else request.max_tokens
    # The server knows nothing of a cap on one conversation's share of a unified KV cache.
    is_capped = model.context < launched.servers[0].context
    if is_capped and not await model.fits(request, turn.prompt, max_tokens):
        content = replace(content, tokens=await model.count_tokens(request, turn.prompt))
        max_tokens = max(min(model.context - content.tokens, max_tokens), 1)
        request.limit(max_tokens, "context")
    elif launched.layout.unified and model.counts.unknown_bytes(content) > ESTIMATED_BYTES:
        content = replace(content, tokens=await model.count_tokens(request, turn.prompt))
    return Job(
        content=content,
        max_tokens=max_tokens,
        score=functools.partial(model.hooks.score_slot, request),
        reserved_tokens=room_for(content.tokens, max_tokens, model.context),
        no_cache=request.body.get("cache_prompt") is False,
        shift_tokens=launched.shift_for(request),
        hint=request.slot_hint,
    )


async def allow_pauses(job: Job, generation: Generation, model: ServedModel, slots: SlotManager) -> Job:
    """Where replies share a KV cache, each either can be paused, or is promised all the room that it may need.

    A background reply is also paused for its slot.
    """
    layout = slots.launched.layout
    shares_room = layout.unified and layout.slots > 1
    if (shares_room or generation.turn.request.caller.background) and await _can_pause(generation, model, slots):
        return replace(job, can_pause=True)
    if not shares_room:
        return job
    # A promise must not fall short as an estimate may. No token is shorter than a byte.
    doubt = model.counts.unknown_bytes(job.content)
    if DOUBTED_BYTES < doubt <= ESTIMATED_BYTES:
        tokens = await model.count_tokens(generation.turn.request, generation.turn.prompt)
        job = replace(job, content=replace(job.content, tokens=tokens))
    margin = doubt if doubt <= DOUBTED_BYTES else 0
    return replace(job, promised_tokens=min(most_room(job, model.context) + margin, model.context))


def resumed(first: Job, transcript: Transcript, context: int) -> Job:
    """The job for the rest of a paused reply. It keeps the first one's place in the queue."""
    content = first.content.counted(transcript.prompt_tokens or first.content.tokens)
    content = content.extended(transcript.raw.encode(), transcript.tokens)
    max_tokens = first.max_tokens - transcript.tokens
    return replace(
        first,
        content=content,
        max_tokens=max_tokens,
        reserved_tokens=room_for(content.tokens, max_tokens, context),
        can_pause=not transcript.needs_promise,
        promised_tokens=most_room(first, context) if transcript.needs_promise else 0,
        can_branch=first.can_branch and not transcript.tokens,
        is_resumed=True,
    )


def room_for(tokens: int, max_tokens: int, context: int) -> int:
    """The share of a unified KV cache for a text that may grow by `max_tokens`."""
    return min(tokens + min(max_tokens, REPLY_TOKENS, context // 4), context)


def most_room(job: Job, context: int) -> int:
    return min(job.content.tokens + job.max_tokens, context)


def for_pooling(request: Request, model: ServedModel, slots: SlotManager) -> Job:
    # A model that can't generate has no KV cache, so all scopes may share its slots.
    scope = f"{request.scope}\0pooling" if slots.launched.capabilities.generates else "\0pooling"
    # The watchdog allows a job the time that its tokens could take.
    tokens = min(slots.launched.batch_tokens, model.context)
    content = Prefix(scope, b"", tokens)
    return Job(content=content, no_cache=True, is_pooling=True)


def allow_cuts(job: Job, turn: Turn, slots: SlotManager) -> Job:
    """Token ids have no text to cut, and a cut prompt would lose the runs that `--cache-reuse` moves."""
    request = turn.request
    capabilities = slots.launched.capabilities
    is_text = request.kind == "chat" or isinstance(request.body.get("prompt"), str | dict)
    if not (is_text and capabilities.snapshots) or job.no_cache or job.shift_tokens:
        return job
    job = replace(job, can_step=slots.launched.layout.slots > 1 or request.caller.background)
    if capabilities.rewinds:
        return job  # Every token is a resume point already.
    starts_tool_loop = request.body.get("tools") and request.messages and request.messages[-1]["role"] == "user"
    return replace(
        job,
        can_branch=True,
        preamble=(*preamble_ends(request, turn.prompt), *_ends_of(request.shared_ends, turn.prompt)),
        rewritten_from=job.content.history_length if starts_tool_loop and slots.rewrites_turns else 0,
    )


def system_length(request: Request, prompt: Prompt) -> int:
    """The bytes up to the end of the system prompt's own text. 0 if there is none, or it can't be found."""
    system = preamble_of(request.messages)
    return next(_ends_of(map(text_of, system[-1:]), prompt), 0)


def _ends_of(texts: Iterable[str], prompt: Prompt) -> Iterator[int]:
    """In bytes, for those of the texts that can be found."""
    for text in filter(None, map(str.strip, texts)):
        before, found, _ = prompt.history.partition(text[-SOUGHT_CHARS:])
        if found:
            yield len((before + found).encode())


def preamble_ends(request: Request, prompt: Prompt) -> tuple[int, ...]:
    """In bytes: the start of the first message that is no system prompt, and of a system prompt that follows tools."""
    system = preamble_of(request.messages)
    tools = listed_tools(request.body)
    if len(system) == len(request.messages) or not (system or tools):
        return ()
    text = prompt.history.encode()
    system_start = text.find(_opening(system[0])) if system else 0
    system_end = system_length(request, prompt)
    last_tool = max((text.find(tool["function"]["name"].encode()) for tool in tools), default=0)
    places = [text.find(b"<__media:")]
    if question := _opening(request.messages[len(system)]):
        # A short message, such as "Hi", may also stand in the system prompt or the tools, so search after those.
        places.append(text.find(question, max(system_end, last_tool)))
    end = min((place for place in places if place >= 0), default=system_end)
    return (system_start, end) if 0 < last_tool < system_start else (end,)


async def _can_pause(generation: Generation, model: ServedModel, slots: SlotManager) -> bool:
    turn = generation.turn
    capabilities = slots.launched.capabilities
    defaults = slots.servers[0].props.get("default_generation_settings", {}).get("params", {})
    if _has_sampler_state(defaults | generation.body) or "input_prefix" in generation.body:
        return False
    features = (Feature.PROGRESS, Feature.SLOT_STATES, Feature.RAW_REPLIES)
    if not (slots.sends_slot_ids and all(map(capabilities.has, features))):
        return False
    if turn.request.kind == "completion":
        return generation.body.get("json_schema") is None
    return await model.resumer.resumable(generation.body, turn.prompt) is not Resumable.NONE


def _has_sampler_state(settings: JSON) -> bool:
    """A new request starts a client's grammar again, and the random numbers, and what a sampler has adapted to."""
    is_seeded = settings.get("seed") not in RANDOM_SEEDS
    is_adaptive = settings.get("mirostat") or "adaptive_p" in (settings.get("samplers") or ())
    is_sampled = settings.get("temperature") != 0
    return bool(settings.get("grammar") or (is_sampled and (is_seeded or is_adaptive)))


def _estimate(turn: Turn, model: ServedModel) -> Prefix:
    content = model.counts.content(turn.request, turn.prompt.text)
    opening = turn.prompt.opening
    if content.media_tokens:
        return replace(content, tail=len(Media.of(turn.request.body).weighted(opening)))
    return replace(content, tail=len(opening.encode()))


def _opening(message: Message) -> bytes:
    return text_of(message).strip()[:SOUGHT_CHARS].encode()
