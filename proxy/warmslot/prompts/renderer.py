"""From a request to its prompt's text, and from a rewritten prompt back to a request for the server."""

import orjson

from warmslot.errors import RequestError
from warmslot.llamacpp import wrapper
from warmslot.llamacpp.errors import UnknownPartError, UpstreamError
from warmslot.memo import Memo
from warmslot.plugin import JSON, Prompt, Request, attachments
from warmslot.prompts.media import PUBLIC_MARKER, Media, with_stand_ins
from warmslot.prompts.token_counts import Post
from warmslot.tasks import compute
from warmslot.text import common_length

MAX_OPENINGS = 256
MANY_TOKEN_IDS = 20_000
MANY_MESSAGES = 8
"""With more, the server takes longer to render a chat again than to read the text that it has rendered for us."""
_CONTROL_CHARACTERS = [chr(code) for code in range(1, 32) if not chr(code).isspace()]
_SCHEMA_FIELDS = ("json_schema", "response_format")
_SHAPING_FIELDS = (
    "chat_template_kwargs", "add_generation_prompt", "reasoning_effort", "reasoning_format", "tool_choice"
)  # fmt: skip


class TemplateError(RequestError):
    """The server can't make a prompt of a request."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, code="invalid_prompt", param=param)


class Renderer:
    """The server does the rendering: Python's differs from it on a third of real templates."""

    def __init__(self, post: Post, marker: str, *, is_wrapped: bool = False) -> None:
        self.marker = marker
        self._post = post
        self.is_wrapped = is_wrapped
        self._start: str | None = None
        self._openings: Memo[bytes, str] = Memo(MAX_OPENINGS)
        self._boundaries: Memo[str, str] = Memo(MAX_OPENINGS)

    async def render(self, body: JSON) -> str:
        return await self._render(body, Media.of(body))

    async def _render(self, body: JSON, media: Media) -> str:
        messages = with_stand_ins(body["messages"]) if media.tags else body["messages"]
        try:
            answer = await self._post("/apply-template", {**body, "messages": messages, "stream": False})
        except UnknownPartError:
            if any(one.part["type"] == "file" for one in attachments(messages)):
                raise TemplateError("llama-server reads no PDF or file. The `files` plugin does.") from None
            raise TemplateError("This llama-server is too old for video.") from None
        except UpstreamError as error:
            # The server blames itself for much that is the request's fault, such as a template's own refusal.
            raise TemplateError(error.message) from None
        return media.tagged(answer["prompt"], self.marker)

    async def own_prompt(self, request: Request) -> Prompt:
        """The prompt as the template, or the client of a raw completion, wrote it."""
        body = request.body
        if request.kind == "completion":
            is_long = isinstance(body["prompt"], list) and len(body["prompt"]) > MANY_TOKEN_IDS
            return Prompt(await compute(self._completion_text, body) if is_long else self._completion_text(body))
        media = Media.of(body)
        text = await self._render(body, media)
        is_marker_known = self.marker != PUBLIC_MARKER
        found = media.found_in(text)
        if found != media.tags and (found or is_marker_known):
            message = "The model's chat template leaves out a message that holds an image. Move it to a user message."
            raise TemplateError(message, "messages")
        if body["messages"][-1]["role"] == "assistant":
            history = await self._before_prefill(body)
            return Prompt(history, text[len(history) :]) if text.startswith(history) else Prompt("", text)
        opening = await self._opening(body, text)
        return Prompt(text[: len(text) - len(opening)], opening)

    async def drop_start_token(self, request: Request) -> None:
        """A raw prompt that spells out the start token would get two, as the server adds its own."""
        prompt = request.body["prompt"]
        text = prompt[0] if _is_mixed(prompt) else prompt
        if isinstance(prompt, dict):
            text = prompt["prompt_string"]
        if not isinstance(text, str) or not text.startswith(("<", "[")):
            return
        start = await self._start_token()
        if not start or not text.startswith(start):
            return
        text = text.removeprefix(start)
        if isinstance(prompt, dict):
            request.body["prompt"] = prompt | {"prompt_string": text}
        else:
            request.body["prompt"] = [text, *prompt[1:]] if _is_mixed(prompt) else text
        request.report_repair("start_token_dropped", "prompt")

    def end_with_text(self, request: Request) -> None:
        """The server aborts on a prompt that ends in media, unless its projector adds a closing token."""
        prompt = request.body["prompt"]
        if (
            isinstance(prompt, dict)
            and prompt.get("multimodal_data")
            and prompt["prompt_string"].endswith(PUBLIC_MARKER)
        ):
            request.body["prompt"] = prompt | {"prompt_string": prompt["prompt_string"] + "\n"}
            request.report_repair("newline_added", "prompt")

    async def _start_token(self) -> str:
        """What the server puts before every prompt, if anything."""
        if self._start is None:
            asked = {"content": "a", "with_pieces": True}
            plain = (await self._post("/tokenize", asked))["tokens"]
            first = (await self._post("/tokenize", asked | {"add_special": True}))["tokens"][0]
            self._start = "" if first == plain[0] else str(first["piece"])
        return self._start

    async def upstream_body(self, request: Request, own: Prompt, wanted: Prompt) -> JSON | None:
        """A body that makes the server evaluate `wanted`. None if there is none."""
        body = request.body
        if request.kind == "completion":
            prompt = body["prompt"]
            is_text = isinstance(prompt.get("prompt_string") if isinstance(prompt, dict) else prompt, str)
            if is_text:
                return {**body, "prompt": Media.of(body).native_prompt(wanted.text, self.marker)}
            return body if wanted == own else None
        is_prefill = body["messages"][-1]["role"] == "assistant"
        may_add = self.is_wrapped and wanted is not own and not is_prefill and not _has_template_grammar(body)
        boundary = await self._boundary(wanted.opening) if may_add else ""
        if self.is_wrapped and len(body["messages"]) > MANY_MESSAGES and wanted.opening and not is_prefill:
            return self._exactly(_without_old_text(body), wanted.history, wanted.opening + boundary)
        if wanted == own and not boundary:
            return body
        if not is_prefill:
            return self._exactly(body, wanted.history, wanted.opening + boundary)
        # The server writes a prefill itself, so the wrapper gets the plain generation prompt.
        if not own.history:
            return None
        earlier = _without_prefill(body)
        exact = self._exactly(body, wanted.history, await self._opening(earlier, await self.render(earlier)))
        return exact if await self.render(exact) == wanted.text else None

    async def _boundary(self, opening: str) -> str:
        """A character that the tokenizer drops, but that makes it split the opening as it will before a word.

        To some tokenizers a blank line is one token at the end of a text, and two before a word. The next
        turn would then part from the slot just before the reply.
        """
        if opening not in self._boundaries:
            self._boundaries[opening] = await self._find_boundary(opening)
        return self._boundaries[opening]

    async def _find_boundary(self, opening: str) -> str:
        async def tokens(text: str) -> list[int]:
            return list((await self._post("/tokenize", {"content": text}))["tokens"])

        alone = await tokens(opening)
        settled = (await tokens(f"{opening}A"))[:-1]
        if alone == settled or not opening[-1:].isspace() or not await self._is_plain_header(opening):
            return ""
        for character in _CONTROL_CHARACTERS:
            if await tokens(opening + character) == settled:
                return character
        return ""

    async def _is_plain_header(self, opening: str) -> bool:
        """Whether the opening is free of reasoning markup. After that, the parser would take a boundary for text."""
        question = {"role": "user", "content": "Qz0"}

        async def render(reply: JSON, *, thinks: bool) -> str:
            messages = [question, {"role": "assistant", "content": "Qz1", **reply}, question]
            return await self.render({"messages": messages, "chat_template_kwargs": {"enable_thinking": thinks}})

        try:
            plain = await render({}, thinks=False)
            reasoned = await render({"reasoning_content": "Qz2"}, thinks=True)
        except RequestError:
            return False
        return plain == reasoned and f"{opening}Qz1" in plain

    def _exactly(self, body: JSON, history: str, opening: str) -> JSON:
        variables = {wrapper.HISTORY: Media.of(body).marked(history, self.marker), wrapper.OPENING: opening}
        return {**body, "chat_template_kwargs": {**(body.get("chat_template_kwargs") or {}), **variables}}

    async def _opening(self, body: JSON, text: str) -> str:
        """What the generation prompt adds. It seldom depends on the history, so one rendering usually does."""
        shape = [body["messages"][-1]["role"], bool(body.get("tools")), *map(body.get, _SHAPING_FIELDS)]
        key = orjson.dumps(shape)
        known = self._openings.get(key)
        if known and text.endswith(known):
            return known
        without = await self.render({**body, "add_generation_prompt": False})
        opening = text[common_length(text, without) :]
        if len(key) < 1024:
            self._openings[key] = opening
        return opening

    async def _before_prefill(self, body: JSON) -> str:
        try:
            return await self.render({**_without_prefill(body), "add_generation_prompt": False})
        except RequestError:
            return ""

    def _completion_text(self, body: JSON) -> str:
        prompt = body["prompt"]
        if isinstance(prompt, dict):
            prompt = prompt["prompt_string"]
        if isinstance(prompt, str):
            return Media.of(body).tagged(prompt, PUBLIC_MARKER)
        # Token ids get a private character each, so that equal ids make equal prefixes.
        return "".join(part if isinstance(part, str) else chr(0x10000 + part % 0x100000) for part in prompt)


def boundary_in(body: JSON, prompt: Prompt) -> str:
    """What an upstream body sends after the prompt, to settle how its end is split into tokens."""
    sent: str = (body.get("chat_template_kwargs") or {}).get(wrapper.OPENING, "")
    return sent[len(prompt.opening) :] if sent.startswith(prompt.opening) else ""


def _is_mixed(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str)


def _has_template_grammar(body: JSON) -> bool:
    """Such a grammar begins with the generation prompt, and would wait for a boundary that no token holds."""
    return body.get("tool_choice") not in (None, "auto", "none") or any(map(body.get, _SCHEMA_FIELDS))


def _without_old_text(body: JSON) -> JSON:
    """Beside an exact prompt, the server reads the messages only for their media, and for how the chat ends."""
    *earlier, last = body["messages"]
    with_parts = [message for message in earlier if isinstance(message.get("content"), list)]
    with_media = [message for message in with_parts if any(attachments([message]))]
    return body | {"messages": [*with_media, last]}


def _without_prefill(body: JSON) -> JSON:
    kept = {key: value for key, value in body.items() if key not in ("continue_final_message", "add_generation_prompt")}
    return {**kept, "messages": body["messages"][:-1]}
