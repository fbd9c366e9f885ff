"""The embedding and rerank routes."""

from typing import Any

from warmslot.engine import errands
from warmslot.engine.core import Engine
from warmslot.plugin import JSON, Request
from warmslot.validation.chat import check_prompt, check_size
from warmslot.validation.fields import expect, invalid, optional

MAX_INPUTS = 2048
MAX_INPUT = 1024**2


async def embeddings(engine: Engine, body: JSON, origin: Request) -> Any:
    """OpenAI's form."""
    origin.model, dimensions = optional(body, "model", str, ""), optional(body, "dimensions", int)
    form = optional(body, "encoding_format", str, "float")
    if form not in ("float", "base64"):
        raise invalid("encoding_format", 'must be "float" or "base64"')
    checked = _embedding_body(body) | {"encoding_format": form}
    async with engine.running(origin) as (backend, trace):
        answer = await errands.embed(backend, origin.scope, "/v1/embeddings", checked)
        trace.record.prompt_tokens = answer["usage"]["prompt_tokens"]
        if dimensions is not None and dimensions != (actual := _dimensions(answer["data"][0]["embedding"])):
            raise invalid("dimensions", f"can't be chosen: this model gives {actual}")
    return {"model": origin.model, **answer}


async def native_embeddings(engine: Engine, body: JSON, origin: Request) -> Any:
    origin.model = optional(body, "model", str, "")
    checked = _embedding_body(body)
    async with engine.running(origin) as (backend, _):
        return await errands.embed(backend, origin.scope, "/embeddings", checked)


async def rerank(engine: Engine, body: JSON, origin: Request) -> Any:
    """Jina's and Cohere's form, or with `texts` that of Text Embeddings Inference."""
    origin.model, query = optional(body, "model", str, ""), expect(body.get("query"), str, "query")
    check_size(query, "query", MAX_INPUT)
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    documents = []
    for index, document in enumerate(_counted(expect(body.get(field), list, field), field)):
        text = expect(document.get("text") if isinstance(document, dict) else document, str, f"{field}[{index}]")
        check_size(text, f"{field}[{index}]", MAX_INPUT)
        documents.append(text)
    if (best := optional(body, "top_n", int, len(documents))) < 1:
        raise invalid("top_n", "must be 1 or more")
    with_text = optional(body, "return_text" if field == "texts" else "return_documents", bool)
    async with engine.running(origin) as (backend, trace):
        answer = await errands.rerank(backend, origin.scope, query, documents)
        trace.record.prompt_tokens = answer["usage"]["prompt_tokens"]
    results = answer["results"][:best]
    for result in results:
        shown = {"text": documents[result["index"]]}
        if field == "texts":
            result |= {"score": result.pop("relevance_score"), **(shown if with_text else {})}
        elif with_text:
            result["document"] = shown
    return results if field == "texts" else {"model": origin.model, **answer, "results": results}


def _embedding_body(body: JSON) -> JSON:
    field = "content" if "content" in body and "input" not in body else "input"
    given = body.get(field)
    is_one = not isinstance(given, list) or any(isinstance(part, int) for part in given)
    inputs = _counted([given] if is_one else given, field)
    for index, one in enumerate(inputs):
        name = field if is_one else f"{field}[{index}]"
        check_prompt(one, name)
        check_size(one["prompt_string"] if isinstance(one, dict) else one, name, MAX_INPUT)
        if not one:
            raise invalid(name, "is empty")
    norm = optional(body, "embd_normalize", int)
    return {"input": inputs} if norm is None else {"input": inputs, "embd_normalize": norm}


def _counted(inputs: Any, param: str) -> list[Any]:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise invalid(param, f"must hold from 1 to {MAX_INPUTS} items")
    return list(inputs)


def _dimensions(vector: str | list[float]) -> int:
    return len(vector) if isinstance(vector, list) else len(vector.rstrip("=")) * 3 // 4 // 4
