"""Inputs that are too long to embed or rerank: naming the first, or cutting them all.

Nothing is counted until the server has refused a batch, so inputs that fit cost no extra call.
"""

from dataclasses import dataclass
from typing import Any

from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError, longest_input
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.prompts.model import ServedModel

JOIN_TOKENS = 2
"""A document may split a little differently once it is in the reranker's template."""


@dataclass
class LongInputs:
    ctx: RequestContext
    model: ServedModel
    limit: int

    async def fit(self, field: str, lease: Lease) -> bool:
        """Deal with all that have no result yet. Returns whether any was cut."""
        request = self.ctx.request
        inputs = request.body[field]
        taken = await self._tokens_around(lease)
        cut = []
        for index in range(len(self.ctx.results), len(inputs)):
            given = inputs[index]
            if isinstance(given, dict):
                continue  # Only the server can count an image.
            tokens = await self._tokenize(given, add_special=self.ctx.endpoint is not Endpoint.RERANK)
            if taken + len(tokens) <= self.limit:
                continue
            if not request.body.get("truncate"):
                counted = f"{taken + len(tokens)} tokens{' with the query' if taken else ''}"
                raise self._refusal(f"{field}[{index}]", counted, "Split it, or send `truncate: true`.")
            if self.ctx.endpoint is Endpoint.RERANK:
                inputs[index] = await self._cut_document(tokens, max(self.limit - taken - JOIN_TOKENS, 0))
            else:
                inputs[index] = await self._cut_tokens(given, tokens)
            cut.append(index)
        if cut:
            request.notes["truncated"] = sorted({*request.notes.get("truncated", ()), *cut})
        return bool(cut)

    async def _tokens_around(self, lease: Lease) -> int:
        """What the query and the reranker's template add to each document. Only the server knows the template."""
        if self.ctx.endpoint is not Endpoint.RERANK:
            return 0
        query = self.ctx.request.body["query"]
        try:
            answer = await lease.post(Endpoint.RERANK, {"query": query, "documents": [""]})
        except UpstreamError as error:
            if not longest_input(error):
                raise
        else:
            taken = int(answer["usage"]["prompt_tokens"])
            if taken < self.limit:
                return taken
        counted = f"{len(await self._tokenize(query))} tokens, which leaves no room for a document"
        raise self._refusal("query", counted, "Shorten it.")

    async def _cut_tokens(self, given: Any, tokens: list[int]) -> list[int]:
        """The token that ends a text stays, as some models read the vector from it."""
        ending = int(isinstance(given, str) and tokens[-1] in await self._tokenize("", add_special=True))
        return tokens[: self.limit - ending] + tokens[len(tokens) - ending :]

    async def _cut_document(self, tokens: list[int], room: int) -> str:
        """The server takes a document only as text, which may come back as more tokens than it was made from."""
        text: str = (await self.model.post("/detokenize", {"tokens": tokens[:room]}))["content"]
        while (count := len(await self._tokenize(text))) > room:
            text = text[: len(text) * room // count]
        return text

    async def _tokenize(self, content: Any, *, add_special: bool = False) -> list[int]:
        body = {"content": content, "add_special": add_special, "parse_special": add_special}
        return list((await self.model.post("/tokenize", body))["tokens"])

    def _refusal(self, param: str, counted: str, remedy: str) -> RequestError:
        message = f"`{param}` is too large to process. "  # llama-server's words, on which some clients split a text.
        message += f"It has {counted}, and model `{self.model.name}` takes at most {self.limit}. {remedy}"
        if self.limit + 1 < self.model.context:
            message += f" A larger `-ub` in the model's `args` allows up to {self.model.context}."
        details = {"max_input_tokens": self.limit}
        return RequestError(message, code="context_length_exceeded", param=param, details=details)
