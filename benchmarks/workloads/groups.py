"""Several users who take their turns in shuffled order, or all at once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from benchmarks import replies
from benchmarks.scene import Scene
from benchmarks.workloads.base import TURN_TOKENS, TURNS


@dataclass(frozen=True, kw_only=True)
class Group:
    users: int
    system_tokens: int
    opening_tokens: int
    shares_system: bool = True
    turns: int = TURNS
    at_once: bool = False
    restarts: bool = False

    declares: bool = False
    """Each user has a scope, as with a key each, and the operator declares the system prompt. First turns count."""

    def __call__(self, scene: Scene) -> None:
        systems = [scene.prose.passage(self.system_tokens) for _ in range(1 if self.shares_system else self.users)]
        names = scene.contender.rig.names
        conversations = [
            scene.conversation(systems[user % len(systems)], names[user % len(names)]) for user in range(self.users)
        ]
        reply = replies.one_word(scene.ruler)
        if self.declares:
            scene.contender.declare(systems[0])
            first = scene.conversation(systems[0])
            first.send(scene.user(TURN_TOKENS), reply)
            for conversation in conversations:
                conversation.last = first.last
        with ThreadPoolExecutor(self.users if self.at_once else 1) as clients:
            for turn, tokens in enumerate([self.opening_tokens, *[TURN_TOKENS] * self.turns]):
                if turn and self.restarts:
                    scene.contender.restart()
                if len(names) == 1:  # With several models, users keep their order, so that every turn is a swap.
                    scene.random.shuffle(conversations)
                messages = [scene.user(tokens) for _ in conversations]
                list(clients.map(lambda user, message: user.send(message, reply), conversations, messages))


TEAM = Group(users=4, system_tokens=1500, opening_tokens=400)
TEAM_WITH_KEYS = replace(TEAM, declares=True)
AGENTS = replace(TEAM, system_tokens=3000, opening_tokens=120)
CROWD = replace(TEAM, users=12)
RUSH = replace(TEAM, users=8, at_once=True)
STRANGERS = Group(users=12, system_tokens=600, opening_tokens=TURN_TOKENS, shares_system=False)
RESTART = replace(STRANGERS, users=3, system_tokens=1500, turns=3, restarts=True)
SWAP = replace(RESTART, users=2, restarts=False)
CHAT = replace(STRANGERS, users=1, turns=20)
