"""One user, whose prefix is broken by the template, the tokenizer or the client."""

import time
from datetime import datetime, timedelta

from benchmarks import replies
from benchmarks.contenders import UnableError
from benchmarks.scene import Scene
from benchmarks.workloads.base import TURN_TOKENS, TURNS

PAUSE_SECONDS = 1


def sampled(scene: Scene, pause: float = 0) -> None:
    conversation = scene.conversation(scene.prose.passage(200))
    for _ in range(1 + TURNS):
        fields = {"max_tokens": 80, "temperature": 0.9, "seed": scene.random.getrandbits(31)}
        conversation.send(scene.user(TURN_TOKENS), fields)
        time.sleep(pause)


def thinking(scene: Scene) -> None:
    conversation = scene.conversation(scene.prose.passage(200))
    for turn in range(1 + TURNS):
        time.sleep(PAUSE_SECONDS if turn else 0)
        text = f"<think>\n{scene.prose.passage(60)}\n</think>\n\n{scene.prose.passage(250)}"
        reply = conversation.send(scene.user(TURN_TOKENS), replies.exactly(scene.ruler, text))
        if not (reply.get("reasoning_content") and reply["content"]):
            raise UnableError("no reasoning comes back")


def clock(scene: Scene, pause: float = 0) -> None:
    instructions, now = scene.prose.passage(1200), datetime(2026, 3, 2, 9)
    conversation = scene.conversation(instructions)
    for _ in range(1 + TURNS):
        now += timedelta(seconds=scene.random.randrange(20, 200))
        conversation.system = f"The time is {now}.\n\n{instructions}"
        conversation.send(scene.user(TURN_TOKENS), replies.one_word(scene.ruler))
        time.sleep(pause)


def side(scene: Scene) -> None:
    """After each turn the client asks for a title, in a request that quotes the conversation."""
    conversation, reply = scene.conversation(scene.prose.passage(1500)), replies.one_word(scene.ruler)
    for tokens in [400, *[TURN_TOKENS] * TURNS]:
        conversation.send(scene.user(tokens), reply)
        quoted = "\n".join(f"{message['role']}: {message['content']}" for message in conversation.history[-2:])
        scene.conversation("Give this conversation a short title.").send({"role": "user", "content": quoted}, reply)


def overflow(scene: Scene, pause: float = 0) -> None:
    """Forty turns, which grow to twice the context."""
    conversation, reply = scene.conversation(scene.prose.passage(200)), replies.one_word(scene.ruler)
    for _ in range(40):
        conversation.send(scene.user(2 * scene.contender.rig.context // 40 - 17), reply)
        time.sleep(pause)
