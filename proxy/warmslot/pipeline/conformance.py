"""Holding a reply to what its request asked for: its schemas, its `tool_choice`, and at most one call.

The server's grammar covers only part of that, and which part depends on the template and the build.
"""

from collections import defaultdict
from dataclasses import replace

import orjson

from warmslot.errors import RequestError
from warmslot.pipeline.generation import Emit
from warmslot.plugin import JSON, BufferingWatcher, Delta, Message, Reply, Request, Stop, text_of
from warmslot.plugin.request import MAX_PLACES
from warmslot.plugin.texts import rewritten_by
from warmslot.plugin_manager.blame import GuardedWatcher
from warmslot.validation import checker
from warmslot.validation.checker import Violation
from warmslot.validation.choices import copy_of

_CHOICE = "tool_choice"
_NOT_RUN = "This call was not run, as another call of the same reply was invalid. Make it again."


class ViolationError(RequestError):
    def __init__(self, violations: list[Violation]) -> None:
        message = f"The model's reply breaks `{violations[0].place}`: {_causes(violations)}."
        super().__init__(message, status=422, code="schema_violation", param=violations[0].place)


class Conformance:
    """One request's judge. A stream's deltas pass through it, as some must wait for the verdict."""

    def __init__(self, request: Request, emit: Emit | None) -> None:
        self.second_ask: Request | None = None
        """Set while the reply has yet to be asked for again."""
        self.violations: list[Violation] = []
        """Those of the first reply, once it has been asked for again."""
        self._request = request
        self._emit = emit
        self._original: Request | None = None
        self._held: list[Delta] = []
        self._has_answered = False
        self._has_strict_tools = False
        self._is_beside_tools = False
        self._first_reply: Reply | None = None

    def prepare(self) -> None:
        """Before the plugins change the request: a second ask must meet them as the client's next turn would."""
        request = self._request
        self._has_strict_tools = any(schema.is_strict for schema in request.tool_schemas.values())
        self._is_beside_tools = bool(request.response_schemas) and _may_call(request)
        has_strict_answer = any(schema.is_strict for schema in request.response_schemas)
        is_strict = self._has_strict_tools or has_strict_answer or request.body.get("tool_choice") == "required"
        if self._is_beside_tools or (is_strict and not self._emit):
            self._original = copy_of(request)
        if request.response_schemas or request.tool_schemas:
            checker.start()

    @property
    def emit(self) -> Emit | None:
        return self._pass_on if self._emit and (self._has_strict_tools or self._is_beside_tools) else self._emit

    async def accept(self, asked: Request, reply: Reply) -> Reply | None:
        """The reply for the client, or None if there is to be a `second_ask`. Raises if it must not have it."""
        found = await _violations(asked, reply)
        violations = [violation for some in found for violation in some]
        strict = [violation for violation in violations if violation.is_strict]
        is_cut = reply.finish_reason == "length"
        if is_cut:
            strict += [violation for violation in self.violations if violation.is_strict]
        # Beside tools no grammar held the answer, and on a second ask one will.
        is_worth_asking = strict or (violations and self._is_beside_tools and not reply.tool_calls)
        if is_worth_asking and self._original and not (self._has_answered or is_cut):
            self._ask_again(self._original, reply, found)
            return None
        if strict:
            raise ViolationError(strict)
        self._report("violations", violations)
        self._release()
        if first := self._first_reply:
            return replace(reply, prompt_tokens=first.prompt_tokens, cached_tokens=first.cached_tokens)
        return reply

    def take_second_ask(self) -> Request:
        assert self.second_ask
        request = self.second_ask
        self.second_ask = None
        return request

    def _ask_again(self, original: Request, reply: Reply, found: list[list[Violation]]) -> None:
        self.violations = [violation for some in found for violation in some]
        _add_correction(original, reply, found)
        if original.body.get("seed", -1) >= 0:
            original.body["seed"] ^= 1 << 30  # The same draws would tend to repeat the mistake.
        notes = self._request.notes  # The client and the record are given this very object.
        notes.clear()
        notes.update(original.notes)
        self._report("asked_again", self.violations)
        self.second_ask = replace(original, notes=notes)
        self._first_reply = reply
        self._original = None
        self._is_beside_tools = False
        self._held.clear()

    def _report(self, note: str, violations: list[Violation]) -> None:
        """Notes are logged, so they name the rules and do not quote the reply."""
        places = list(dict.fromkeys(violation.place for violation in violations))
        if places:
            self._request.notes[note] = places[:MAX_PLACES]
        lifted = tuple(f"{place}." for place in self._request.notes.get("not_enforced", ()))
        for violation in violations[:MAX_PLACES]:
            if not (violation.is_strict or violation.place.startswith(lifted)):
                self._request.report_not_enforced(violation.place)

    def _pass_on(self, delta: Delta) -> None:
        # In some APIs a call's start marks the last one as done, and a client runs that at once.
        is_later_call = self._has_strict_tools and any(piece["index"] for piece in delta.tool_calls)
        # Prose may lead up to a call. If it does not, it is an answer that must be asked for again.
        start = delta.content.lstrip()[:1]
        is_prose = self._is_beside_tools and not self._has_answered and start not in ("", "{", "[")
        must_wait = is_later_call or (not delta.tool_calls and (is_prose or bool(self._held)))
        self._held.append(delta)
        if not must_wait:
            self._release()

    def _release(self) -> None:
        for delta in self._held:
            assert self._emit
            self._has_answered |= bool(delta.content.strip() or delta.tool_calls)
            self._emit(delta)
        self._held.clear()


def watchers(request: Request) -> list[GuardedWatcher]:
    """They come after the plugins' watchers, which may make calls of their own."""
    wants_one_call = request.body.get("parallel_tool_calls") is False and _may_call(request)
    return [GuardedWatcher(_OneCall(), "warmslot", defaultdict(float))] if wants_one_call else []


class _OneCall(BufferingWatcher):
    """With some templates, the server's grammar lets a second call start. The first is then whole.

    It holds nothing back, but needs the last delta, to say that the reply ends in a call and was not cut short.
    """

    def __init__(self) -> None:
        self._has_cut = False

    def __call__(self, delta: Delta) -> Stop | None:
        if any(piece["index"] for piece in delta.tool_calls):
            delta.tool_calls = [piece for piece in delta.tool_calls if not piece["index"]]
            self._has_cut = True
        if self._has_cut and delta.finish_reason:
            delta.finish_reason = "tool_calls"
        return Stop("second_call") if self._has_cut else None


async def _violations(request: Request, reply: Reply) -> list[list[Violation]]:
    """Those of each call that is whole, or else of the answer."""
    is_cut = reply.finish_reason in ("length", None) or request.max_tokens == 0
    if reply.tool_calls:
        calls = reply.tool_calls[:-1] if is_cut else reply.tool_calls
        return [await _call_violations(request, call["function"]) for call in calls]
    if is_cut:
        return []
    if request.body.get("tool_choice") == "required" and _may_call(request):
        return [[Violation(_CHOICE, "it has no call, and one is required", is_strict=True)]]
    violations = []
    for schema in request.response_schemas:
        violations += await checker.violations(schema, _answer(request, reply))
    return [violations]


async def _call_violations(request: Request, function: JSON) -> list[Violation]:
    name = function["name"]
    is_allowed = request.allowed_tools is None or name in request.allowed_tools
    if not is_allowed or request.body.get("tool_choice") == "none":
        return [Violation(_CHOICE, f"`{name[:100]}` may not be called now", is_strict=True)]
    schema = request.tool_schemas.get(name)
    return await checker.violations(schema, function["arguments"] or "{}") if schema else []


def _answer(request: Request, reply: Reply) -> str:
    """A reply may or may not repeat the assistant prefill that it goes on from. Only one of the two is JSON."""
    prefill = _prefill(request)
    if not prefill:
        return reply.content
    whole = text_of(prefill[0]) + reply.content
    try:
        orjson.loads(whole)
    except orjson.JSONDecodeError:
        return reply.content if reply.content.startswith(text_of(prefill[0])) else whole
    return whole


def _add_correction(request: Request, reply: Reply, found: list[list[Violation]]) -> None:
    """Show the model its reply, and what is wrong with it. Both must pass any mask that the request has passed."""
    body = request.body
    complaint = f"That reply is invalid: {_causes(found[0])}. Write it again, corrected."
    if request.kind != "chat":
        correction = {"prompt": f"{reply.content}\n\n{complaint}\n\n"}
        _add_to_prompt(body, rewritten_by(request.rewrites, correction)["prompt"])
        return
    feedback: list[Message] = [{"role": "user", "content": complaint}]
    if reply.tool_calls:
        feedback = [_refusal(call, violations) for call, violations in zip(reply.tool_calls, found, strict=True)]
    prefill = _prefill(request)
    history = request.messages[:-1] if prefill else request.messages
    added = {"messages": [reply.message | {"content": _answer(request, reply)}, *feedback]}
    body["messages"] = [*history, *rewritten_by(request.rewrites, added)["messages"], *prefill]
    if _may_call(request) and body.get("tool_choice") != "required":
        # The model has chosen between a call and an answer, and the grammar now holds it to that.
        body["tool_choice"] = "required" if reply.tool_calls else "none"


def _add_to_prompt(body: JSON, correction: str) -> None:
    match body:
        case {"input_prefix": str(), "input_extra": list(files)}:
            files.append({"text": correction})
        case {"prompt": dict(prompt)}:
            prompt["prompt_string"] += correction
        case {"prompt": list(parts)}:
            parts.append(correction)
        case _:
            body["prompt"] += correction


def _refusal(call: JSON, violations: list[Violation]) -> Message:
    text = f"This call is invalid: {_causes(violations)}. Make it again, corrected." if violations else _NOT_RUN
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def _causes(violations: list[Violation]) -> str:
    return "; ".join(violation.message for violation in violations[:MAX_PLACES])


def _prefill(request: Request) -> list[Message]:
    return [message for message in request.messages[-1:] if message["role"] == "assistant"]


def _may_call(request: Request) -> bool:
    return request.kind == "chat" and bool(request.body.get("tools")) and request.body.get("tool_choice") != "none"
