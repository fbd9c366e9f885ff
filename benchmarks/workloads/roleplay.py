"""A client that builds each prompt anew from a stored chat, as SillyTavern does."""

from benchmarks import replies
from benchmarks.scene import Scene
from benchmarks.workloads.base import TURN_TOKENS

REPLY_TOKENS = 50
NOTE_DEPTH = 4
WINDOW_TURNS = 12


def authors_note(scene: Scene) -> None:
    """A system message stays four messages from the end."""
    conversation = scene.conversation(scene.prose.passage(600))
    system, note = ({"role": "system", "content": text} for text in (conversation.system, scene.prose.passage(30)))
    for _ in range(12):
        chat = [*conversation.history, new := scene.user(TURN_TOKENS)]
        messages = [system, *chat[:-NOTE_DEPTH], note, *chat[-NOTE_DEPTH:]]
        conversation.send(new, replies.exactly(scene.ruler, scene.prose.passage(REPLY_TOKENS)) | {"messages": messages})


def sliding(scene: Scene) -> None:
    """The client sends only its last turns, so from some point on it drops one for each that it adds."""
    conversation = scene.conversation(scene.prose.passage(200))
    for _ in range(30):
        chat = [*conversation.history[-2 * WINDOW_TURNS :], new := scene.user(TURN_TOKENS)]
        messages = [{"role": "system", "content": conversation.system}, *chat]
        conversation.send(new, replies.exactly(scene.ruler, scene.prose.passage(REPLY_TOKENS)) | {"messages": messages})
