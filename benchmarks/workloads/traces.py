"""Published traffic, replayed with no pauses, six conversations at a time. The manual says where each trace is from."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from benchmarks import replies
from benchmarks.scene import Scene
from benchmarks.support.talk import prose, user
from warmslot.plugin import JSON, Message

AT_ONCE = 6
CONVERSATIONS = 12
SCALE = 16


def tau_bench(scene: Scene, folder: Path) -> None:
    """Each history holds the recorded replies, so every generated one is replaced."""

    def requests(messages: list[Message]) -> Iterator[list[Message]]:
        return (messages[:at] for at, message in enumerate(messages) if message["role"] == "assistant")

    chats = orjson.loads(next((folder / "tau-bench").glob("*.json")).read_bytes())
    _interleave(scene, (requests(chat["traj"]) for chat in chats))


def claude_code(scene: Scene, folder: Path) -> None:
    sessions = (orjson.loads(path.read_bytes()) for path in sorted((folder / "claude-code").glob("*.json")))
    _interleave(scene, map(_chats_of, sessions))


def _chats_of(session: JSON) -> Iterator[list[Message]]:
    """Each block becomes a few words. Ids are local to a session, but sessions with equal tools share those blocks."""
    size = session["block_size"]
    tools, preamble = session["tool_tokens"] // size, (session["tool_tokens"] + session["system_tokens"]) // size

    def text(ids: Iterable[int]) -> str:
        owners = ((session["tool_tokens"] if block <= tools else session["id"], block) for block in ids)
        return " ".join(prose(str(owner), size // SCALE) for owner in owners)

    chats: dict[tuple[int, ...], list[Message]] = {}
    for ids in (tuple(request["hash_ids"]) for request in session["requests"]):
        earlier = max((known for known in chats if ids[: len(known)] == known), key=len, default=None)
        if earlier is None:
            start = min(preamble, len(ids) // 2) if len(ids) <= preamble else preamble
            chats[ids] = [{"role": "system", "content": text(ids[:start])}, user(text(ids[start:]))]
        elif earlier != ids:
            chats[ids] = [*chats[earlier], {"role": "assistant", "content": "Yes"}, user(text(ids[len(earlier) :]))]
        yield chats[ids]


def _interleave(scene: Scene, conversations: Iterable[Iterator[list[Message]]]) -> None:
    coming, reply = itertools.islice(conversations, CONVERSATIONS), replies.one_word(scene.ruler)
    going = list(itertools.islice(coming, AT_ONCE))
    while going:
        if messages := next(chosen := scene.random.choice(going), None):
            scene.ask({"messages": messages, **reply}, f"session-{id(chosen)}")
        else:
            going = [*(one for one in going if one is not chosen), *itertools.islice(coming, 1)]
