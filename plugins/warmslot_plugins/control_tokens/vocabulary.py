"""Which of a model's tokens give a prompt its structure."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import regex

from warmslot.plugin import Memo, Model, RequestError

TAGS_A_CALL = 2000
"""Bounds the text that the server is given to tokenize at once."""
MAX_TRIED = 20_000
_TAG = regex.compile(r"<[^<>\s\u2061-\u206f\ue000-\uf8ff]{1,60}>|\[/?[a-z]?[A-Z_]{2,30}\]")
_PIPED = regex.compile(r"<\|.+\|>")
"""The server demotes some control tokens of this form, so that its parser sees them."""
_NOT_PLAIN_IN_JSON = re.compile(r'["\\]|[^ -~]')
_RESPELLED = (r"\\u00", r"\\/")
"""Arguments may spell any ASCII character so."""
_SAMPLE = [{"role": role, "content": f"Qz{place}"} for place, role in enumerate(("user", "assistant", "user"))]


class Patterns(NamedTuple):
    """What to escape, by where it stands."""

    controls: regex.Pattern[str]
    """Anywhere: control tokens, and any other token that ends a turn or starts one."""

    markup: regex.Pattern[str]
    """Except in system prompts and replies: also the other tokens that the template gives a meaning."""

    in_replies: regex.Pattern[str]
    """The tags, tokens or not, before which the template drops a reply's text, taking that for reasoning."""

    hint: re.Pattern[bytes]
    """Matches the JSON of any value that has one of those. Most have none, and this is far quicker to search."""

    @classmethod
    def of(cls, controls: Collection[str] = (), markup: Collection[str] = (), in_replies: Collection[str] = ()) -> Self:
        starts = {start for token in (*controls, *markup, *in_replies) for start in _starts_in_json(token)}
        hint = re.compile(_tree(sorted({*starts, *_RESPELLED})).encode())
        return cls(_any_of(controls), _any_of({*controls, *markup}), _any_of(in_replies), hint)

    def widened(self) -> list["Patterns"]:
        """For a template that refuses a chat: with every tag in replies, and then with every tag anywhere."""
        in_replies = self._replace(in_replies=_TAG, hint=re.compile(b""))
        anywhere = regex.compile(f"{self.markup.pattern}|{_TAG.pattern}")
        return [in_replies, in_replies._replace(controls=anywhere, markup=anywhere)]


class Vocabulary:
    def __init__(self) -> None:
        self._controls: set[str] = set()
        self._markup: set[str] = set()
        self._tried: Memo[str, bool] = Memo(MAX_TRIED)
        self._learning = asyncio.Lock()
        self._splitters: list[str] = []
        self.patterns = Patterns.of()

    @classmethod
    async def of(cls, model: Model) -> Self:
        sample = ""
        with contextlib.suppress(RequestError):
            sample = await model.render({"messages": _SAMPLE})
        own = (model.template or "") + sample
        between_turns = sample.partition("Qz1")[2].partition("Qz2")[0]

        vocabulary = cls()
        used = {token for token in model.special_tokens if token in own}
        vocabulary._markup = await _whole_tokens({*used, *_TAG.findall(own)}, model)
        vocabulary._controls = {one for one in vocabulary._markup if one in between_turns or _PIPED.fullmatch(one)}
        vocabulary._splitters = await _splitters({tag for tag in _TAG.findall(own) if tag[1] == "/"}, model)
        # With no list of tokens, only the template shows those that don't look like tags.
        suspects = await _pieces(own, model) - await _pieces(own, model, special=False)
        await vocabulary._learn({*model.special_tokens, *suspects}, model)
        await vocabulary._compile()
        return vocabulary

    async def learn_from(self, text: str, model: Model) -> None:
        """For a model whose list of tokens is unknown: the server has no call that gives it."""
        tags = {tag for tag in set(_TAG.findall(text, concurrent=True)) if tag not in self._tried}
        if not tags:
            return
        # Another request that quotes the same tag must not go on before the patterns have it.
        async with self._learning:
            known = len(self._controls)
            await self._learn(tags, model)
            if len(self._controls) > known:
                await self._compile()
            self._tried.update(dict.fromkeys(tags, True))

    async def _learn(self, candidates: Collection[str], model: Model) -> None:
        """A control token is one token only while the server looks for such."""
        tokens = await _whole_tokens(candidates, model)
        plain = await _whole_tokens(tokens, model, special=False)
        self._controls |= tokens - plain

    async def _compile(self) -> None:
        self.patterns = await asyncio.to_thread(Patterns.of, set(self._controls), self._markup, self._splitters)


async def _splitters(closing_tags: set[str], model: Model) -> list[str]:
    """A reply has a word before each tag. The last word that the template drops is the one before a splitter."""
    tags = sorted(closing_tags)
    found: list[str] = []
    with contextlib.suppress(RequestError):
        while tags:
            reply = "".join(f"Qz{place}z {tag} " for place, tag in enumerate(tags))
            prompt = await model.render({"messages": [_SAMPLE[0], _SAMPLE[1] | {"content": f"{reply}Qz1"}, _SAMPLE[2]]})
            dropped = [place for place in range(len(tags)) if f"Qz{place}z" not in prompt]
            if not dropped:
                break
            found.append(tags.pop(dropped[-1]))
    return found


async def _whole_tokens(candidates: Collection[str], model: Model, *, special: bool = True) -> set[str]:
    """Those that the server reads as one token. A mark needs two characters to stand between, and leaves words be."""
    tags = sorted(text for text in candidates if len(text) > 1 and text == text.strip() and not text.isalnum())
    pieces: set[str] = set()
    for start in range(0, len(tags), TAGS_A_CALL):
        pieces |= await _pieces("\n".join(tags[start : start + TAGS_A_CALL]), model, special=special)
    return pieces.intersection(tags)


async def _pieces(text: str, model: Model, *, special: bool = True) -> set[str]:
    return {piece.decode(errors="ignore").strip() for piece in await model.tokenize(text, special=special)}


def _starts_in_json(token: str) -> list[str]:
    """How a token can start in JSON, and in arguments, which are JSON inside JSON."""
    odd = _NOT_PLAIN_IN_JSON.search(token)
    if not odd:
        return [token]
    start = token[: odd.start()]
    return [start + "\\"] if odd[0].isascii() else [start + odd[0], start + r"\\u"]


def _any_of(tokens: Iterable[str]) -> regex.Pattern[str]:
    """Some models have thousands of tokens that start alike, so the pattern is a tree of their prefixes."""
    return regex.compile(_tree(sorted(tokens)) or "(?!)")


def _tree(words: list[str]) -> str:
    if len(words) == 1:
        return regex.escape(words[0])
    branches = []
    for first, group in itertools.groupby(filter(None, words), lambda word: word[0]):
        branches.append(regex.escape(first) + _tree([word[1:] for word in group]))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if words[0] == "" else "")
