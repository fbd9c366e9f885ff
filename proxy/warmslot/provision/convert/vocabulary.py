"""A tokenizer and chat template, as llama.cpp wants them.

llama.cpp does not read a tokenizer's splitting rules: it has sets of its own, chosen by name. A wrong
name gives a model that loads and answers badly, so rules that are not recognised are refused.
"""

import json
import re
from typing import Any

import gguf
from gguf import TokenType
from transformers import TokenizersBackend

from warmslot.provision.convert.source import UnconvertibleError

Definition = dict[str, Any]  # The content of tokenizer.json, or a part of it.

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT2_WORDS = _BYTES | {"use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_LLAMA3_WORDS = {
    "type": "Split",
    "pattern": {"Regex": LLAMA3_PATTERN},
    "behavior": "Isolated",
    "invert": False,
}
_ADD_SPACE = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}

# llama.cpp's name, the steps that it stands for, and whether a word in the vocabulary skips merging.
_BYTE_LEVEL_RULES: list[tuple[str, list[Definition], bool]] = [
    ("gpt-2", [_GPT2_WORDS], False),
    ("smollm", [_DIGITS, _GPT2_WORDS], False),
    ("llama-bpe", [_LLAMA3_WORDS, _BYTES], True),
    ("dbrx", [_LLAMA3_WORDS, _BYTES], False),
]
# The steps, and whether they put a space before the text.
_SENTENCEPIECE_RULES: list[tuple[list[Definition], bool]] = [
    ([_ADD_SPACE, _MARK_SPACES], True),
    ([_MARK_SPACES], False),
    ([_METASPACE | {"prepend_scheme": "first"}], True),
    ([_METASPACE | {"prepend_scheme": "always"}], True),
    ([_METASPACE | {"prepend_scheme": "never"}], False),
]
_UNKNOWN_RULES = "its tokenizer splits text by rules that are not Llama's, SmolLM's or GPT-2's"


def describe(writer: gguf.GGUFWriter, tokenizer: TokenizersBackend, size: int, stops: list[int]) -> None:
    """Add a vocabulary of `size` entries, in which `stops` end a reply."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    model = definition["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnconvertibleError(f"its tokenizer ({model['type']}) is not plain BPE")
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])

    texts, types = _entries(tokenizer, size, has_byte_tokens=model["byte_fallback"])
    writer.add_token_list(texts)
    writer.add_token_types(types)
    if model["byte_fallback"]:
        _describe_sentencepiece(writer, model, steps, texts)
    else:
        _describe_byte_level(writer, model, steps)
    _describe_special_tokens(writer, tokenizer, stops)

    template = tokenizer.chat_template
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)


def _steps(stage: Definition | None) -> list[Definition]:
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        members = stage.get("normalizers") or stage.get("pretokenizers") or []
        return [step for member in members for step in _steps(member)]
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]


def _entries(tokenizer: TokenizersBackend, size: int, has_byte_tokens: bool) -> tuple[list[str], list[int]]:
    # The embedding matrix is often padded beyond the tokenizer's last id.
    texts = [f"[PAD{index}]" for index in range(size)]
    types: list[int] = [TokenType.UNUSED] * size
    added = tokenizer.added_tokens_decoder
    for text, index in tokenizer.get_vocab().items():
        if index >= size:
            raise UnconvertibleError(f"its token {text!r} has no embedding")
        texts[index] = text
        if index in added:
            types[index] = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        elif has_byte_tokens and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = TokenType.BYTE
        else:
            types[index] = TokenType.NORMAL
    return texts, types


def _describe_byte_level(writer: gguf.GGUFWriter, model: Definition, steps: list[Definition]) -> None:
    for name, known_steps, skips_merges in _BYTE_LEVEL_RULES:
        if steps == known_steps and model["ignore_merges"] == skips_merges:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(name)
            writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
            return
    raise UnconvertibleError(_UNKNOWN_RULES)


def _describe_sentencepiece(
    writer: gguf.GGUFWriter, model: Definition, steps: list[Definition], texts: list[str]
) -> None:
    adds_space = next((adds for known_steps, adds in _SENTENCEPIECE_RULES if steps == known_steps), None)
    if adds_space is None:
        raise UnconvertibleError(_UNKNOWN_RULES)
    # llama.cpp merges whichever pair makes the best-scored piece, so an earlier merge must score higher.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(adds_space)
    writer.add_token_scores([-float(ranks.get(text, len(model["merges"]))) for text in texts])


def _describe_special_tokens(writer: gguf.GGUFWriter, tokenizer: TokenizersBackend, stops: list[int]) -> None:
    stops = [token for token in dict.fromkeys([tokenizer.eos_token_id, *stops]) if token is not None]
    setters = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    if not 1 <= len(stops) <= len(setters):
        raise UnconvertibleError(f"it has {len(stops)} end tokens, where a GGUF names one to three")
    for setter, token in zip(setters, stops, strict=False):
        setter(token)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])
    writer.add_add_eos_token(False)
