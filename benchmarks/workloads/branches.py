"""Prompts that part from earlier ones, which a hybrid or sliding-window model can't simply rewind to."""

from benchmarks import replies
from benchmarks.scene import Scene

MESSAGE_TOKENS = 100


def sessions(scene: Scene) -> None:
    """Six sessions on one system prompt, an unrelated request after each, and a restart after the fourth."""
    system, reply, last = scene.prose.passage(3000), replies.one_word(scene.ruler), None
    for number in range(1, 7):
        session = scene.conversation(system)
        session.last = last  # So a later session's first turn counts.
        for _ in range(3):
            session.send(scene.user(MESSAGE_TOKENS), reply)
        last = session.last
        scene.conversation(scene.prose.passage(200)).send(scene.user(MESSAGE_TOKENS), reply)
        if number == 4:
            scene.contender.restart()


def new_session(scene: Scene) -> None:
    """One agent's sessions, with other work between them. Only a later session's first turn counts."""
    system, reply, last = scene.prose.passage(3000), replies.one_word(scene.ruler), None
    for _ in range(3):
        session = scene.conversation(system)
        session.last = last
        session.send(scene.user(MESSAGE_TOKENS), reply)
        last = session.last
        scene.conversation(scene.prose.passage(200)).send(scene.user(MESSAGE_TOKENS), reply)


def second_thoughts(scene: Scene) -> None:
    """Six users take four turns. Then each rewrites the last message, and then the one before it."""
    users, reply = [scene.conversation(scene.prose.passage(600)) for _ in range(6)], replies.one_word(scene.ruler)
    for undone in (0, 0, 0, 0, 1, 2):
        scene.random.shuffle(users)
        for user in users:
            del user.history[len(user.history) - 2 * undone :]
            user.send(scene.user(MESSAGE_TOKENS), reply)
