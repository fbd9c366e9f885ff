"""Makes each prompt extend the text that its slot already holds.

`forms` undoes what clients do to a history, and `splice` what templates do to it. What a template rewrites
on purpose is followed, and prefilled between turns. `repairs` lists what can be done for a history that a template
refuses. `omissions` and `tool_texts` change only the copy that is sent, to show the model what a template leaves out.
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field, replace

from warmslot.plugin import (
    JSON,
    Change,
    ConversationMemory,
    Message,
    Model,
    Plugin,
    Prompt,
    Remedy,
    Request,
    RequestError,
    Settings,
    Thread,
    Turn,
    common_length,
    hook,
    reasoning_of,
    text_of,
)
from warmslot_plugins.canonicalize import forms, last_resorts, omissions, roles
from warmslot_plugins.canonicalize.probe import PLACEHOLDER, TemplateProbe, said
from warmslot_plugins.canonicalize.splice import Gap, RawReply, keeps_messages, splice, squash
from warmslot_plugins.canonicalize.tool_texts import ToolTexts

_PREFILL_FIELDS = ("continue_final_message", "add_generation_prompt")
_PROOF_CHARS = 32
"""If this much of what a template dropped is from a reply with reasoning, `keep_reasoning` would have kept it."""


class CanonicalizeSettings(Settings):
    keep_reasoning: bool = False
    """Keep old reasoning in the prompt even where the template would drop it."""

    prefill: bool = True
    """Evaluate the next turn's prefix while the slot is idle."""

    repair_roles: bool = True
    """Repair histories that the template would refuse, reorder or lose part of."""


@dataclass
class _Progress:
    """What one request carries from hook to hook."""

    thread: Thread

    unseen: list[Message]
    """The messages after the last recognised reply."""

    newest: str
    """The last message's text."""

    replies: dict[int, JSON] = field(default_factory=dict)
    """What is remembered of each recognised reply, by the `id` of its message: other plugins may drop some."""

    recognised: list[Message] = field(default_factory=list)
    with_our_reasoning: list[Message] = field(default_factory=list)

    keeps_reasoning: bool = False

    tools: str | None = None
    """The key under which the tools are stored, in this chat's order."""

    tail: str = ""
    """The template's text after the last reply that was found in it."""

    def add(self, message: Message, data: JSON) -> None:
        self.replies[id(message)] = data
        self.recognised.append(message)  # Kept alive, so that its id passes to no other.


class Canonicalize(Plugin):
    settings: CanonicalizeSettings

    def setup(self) -> None:
        self._memory = ConversationMemory(self.storage)

    @hook
    async def model_started(self, model: Model) -> None:
        self._probe = TemplateProbe(model)
        self._repair = roles.HistoryRepair(self._probe, self.storage)
        self._tool_texts = ToolTexts(self._probe)
        if self.settings.repair_roles:
            with contextlib.suppress(RequestError):
                await omissions.try_usual_chat(self._probe)

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        if request.kind != "chat":
            return
        if self.settings.repair_roles:
            await self._repair.repair_steps(request)
        history = _without_prefill(request.messages)
        thread = await self._memory.recall_for(request, history)
        start = thread.turns[-1].index + 1 if thread.turns else 0
        progress = request.state[self] = _Progress(thread, history[start:], text_of(request.messages[-1]))
        progress.tools = forms.restore_tools(request, self.storage, thread.turns[-1].data if thread.turns else None)
        progress.keeps_reasoning = self.settings.keep_reasoning and model.exact_prompts
        for turn in thread.turns:
            first = turn.index + 1 - len(turn.data["forms"])
            for index, form in enumerate(turn.data["forms"], first):
                forms.restore(history, index, form, with_ids=turn.is_proved or index == turn.index)
            if turn.data["reasoning"] and not (turn.is_proved or reasoning_of(history[turn.index])):
                continue  # The reasoning, and the raw reply that holds it, may be those of a look-alike.
            progress.add(history[turn.index], turn.data)
            if turn.data["reasoning"]:
                await self._give_reasoning(history[turn.index], turn.data, progress)
        if self.settings.repair_roles:
            await self._repair.fit_ids(request)  # Last, as `forms` puts back the ids that were first seen.

    @hook
    async def prepare_body(self, request: Request) -> None:
        if not self.settings.repair_roles:
            return
        progress: _Progress | None = request.state.get(self)
        kept = progress.replies if progress and progress.keeps_reasoning else {}
        await self._tool_texts.mend(request)
        mending = omissions.Omissions(self._probe, request)
        request.body["messages"] = await mending.mended(lambda reply: "gap" in kept.get(id(reply), {}))

    @hook
    async def repair_request(self, request: Request, error: RequestError, model: Model) -> bool | None:
        is_ours = self.settings.repair_roles and error.code == "invalid_prompt"
        return (is_ours and await last_resorts.repair(request, model)) or None

    @hook
    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt | None:
        progress: _Progress | None = request.state.get(self)
        if not progress:
            return None
        keep = progress.keeps_reasoning
        joined = await self._join(request, prompt, model)
        room = min(request.max_tokens or model.context, model.context // 8)
        if not (progress.with_our_reasoning or (keep and joined != prompt)) or await model.fits(request, joined, room):
            return joined
        # The client counts its context without this reasoning, so it must never be what overflows.
        for message in progress.with_our_reasoning:
            message.pop("reasoning_content", None)
        progress.with_our_reasoning.clear()
        progress.keeps_reasoning = False
        plain = await model.own_prompt(request)
        return await self._join(request, plain, model) if plain.opening == prompt.opening else None

    @hook
    async def turn_ended(self, turn: Turn) -> None:
        request = turn.request
        reply = turn.reply
        progress: _Progress | None = request.state.get(self)
        if not progress:
            return
        message = self._memory.reply_of(turn)
        data: JSON = {
            "forms": [forms.of(sent) for sent in (*progress.unseen, message)],
            "reasoning": reasoning_of(message),
            "tools": progress.tools,
        }
        # A reply that was cut inside its reasoning or a call has markup open, which only the template can close.
        is_open = reply.finish_reason == "length" and (bool(reply.tool_calls) or not reply.content.strip())
        if reply.raw is not None and not is_open and progress.tail:
            history = _without_prefill(request.messages)
            lead = await self._probe.closing(history[-1]["role"], request.body) if history else ""
            lead = lead if progress.tail.endswith(lead) else ""
            gap = Gap.of(progress.tail[: len(progress.tail) - len(lead)])
            data |= {"gap": list(gap), "lead": lead, "spoken": turn.prompt.opening + reply.raw}
            data["held"] = list(Gap.of(turn.prompt.text + reply.raw))
        self._memory.remember(progress.thread, message, data, private=squash(reply.raw or ""))
        request.state[self, "reply"] = message, data

    @hook
    async def plan_prefill(self, turn: Turn, model: Model) -> str | None:
        request = turn.request
        if not self.settings.prefill:
            return None
        if request.kind == "completion":
            return turn.prompt.text + turn.reply.content if isinstance(request.body["prompt"], str) else None
        if (self, "reply") not in request.state:
            return None
        if turn.reply.finish_reason == "length" and request.messages[-1]["role"] == "tool":
            return None  # The loop may well go on, and some templates rewrite all of one that has ended.
        remembered, data = request.state[self, "reply"]
        message = {key: value for key, value in remembered.items() if key != "reasoning_content"}
        progress: _Progress = request.state[self]
        if text_of(request.messages[-1]) == progress.newest:
            progress.add(message, data)
            await self._give_reasoning(message, data, progress)
        else:
            # An earlier plugin foresees a change before the reply, which will then stay as the client spells it.
            message["content"] = message["content"].strip()
            if any(map(reasoning_of, request.messages)):
                await self._give_reasoning(message, data, progress)
        results = [said("tool", PLACEHOLDER) | {"tool_call_id": call["id"]} for call in turn.reply.tool_calls]
        following = results or [said("user", PLACEHOLDER)]
        messages = [*_without_prefill(request.messages), message, *following]
        body = {key: value for key, value in request.body.items() if key not in _PREFILL_FIELDS}
        foreseen = replace(request, body=body | {"messages": messages}, notes={})
        if self.settings.repair_roles:
            await self._repair.fit_ids(foreseen)
        prompt = await model.prompt(foreseen)
        known, found, _ = prompt.text.partition(PLACEHOLDER)
        # A space would become part of the next message's first token.
        return known.rstrip(" ") if found else None

    @hook
    async def suggest_remedy(self, change: Change, model: Model) -> Remedy | None:
        progress: _Progress | None = change.later.state.get(self)
        if change.cause != "template" or not progress:
            return None
        lost = change.held[common_length(change.held, change.prompt.text) :]
        spoken = "".join(data.get("spoken", "") for data in progress.replies.values() if data["reasoning"])
        if not self.settings.keep_reasoning and model.exact_prompts and lost.lstrip()[:_PROOF_CHARS] in spoken:
            return Remedy({"keep_reasoning": True})
        return None if self.settings.prefill else Remedy({"prefill": True}, "It needs a pause between turns")

    async def _give_reasoning(self, message: Message, data: JSON, progress: _Progress) -> None:
        if data["reasoning"] and await self._probe.takes_reasoning(message):
            if not reasoning_of(message):
                progress.with_our_reasoning.append(message)
            message["reasoning_content"] = data["reasoning"]

    async def _join(self, request: Request, prompt: Prompt, model: Model) -> Prompt:
        progress: _Progress = request.state[self]
        if not model.exact_prompts:
            return prompt
        last = progress.replies[id(progress.recognised[-1])] if progress.recognised else {}
        end = Gap(*last["held"]).end_in(prompt.history, 0) if "held" in last else None
        if end is not None:
            progress.tail = prompt.history[end:]  # The template has kept all that the slot holds.
            return prompt
        messages = _without_prefill(request.messages)
        replies = []
        for message, following in itertools.pairwise(messages):
            data = progress.replies.get(id(message), {})
            if "gap" in data:
                delimiter = functools.partial(self._probe.delimiter, message, following["role"], request.body)
                replies.append(
                    RawReply(
                        message=message,
                        reasoning=data["reasoning"],
                        gap=Gap(*data["gap"]),
                        lead=data["lead"],
                        text=data["spoken"],
                        delimiter=delimiter,
                    )
                )
        result = await splice(prompt.history, replies, keep_reasoning=progress.keeps_reasoning)
        others = [message for message in messages if id(message) not in progress.replies]
        if result.text != prompt.history and not keeps_messages(result, prompt.history, others):
            progress.tail = ""
            return prompt
        progress.tail = result.tail
        return Prompt(result.text, prompt.opening)


def _without_prefill(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages
