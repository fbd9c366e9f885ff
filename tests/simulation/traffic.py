"""Clients, which check each answer that they get."""

import asyncio
import copy

import orjson

from tests.simulation import template
from tests.simulation.process import SCOPE
from tests.simulation.scenario import SYSTEM_PROMPTS
from warmslot.errors import RequestError
from warmslot.pipeline.context import Endpoint
from warmslot.plugin import Caller, Request
from warmslot.tasks import until

NIGHT = Caller(id="night", name="night", background=True)
LORA = [{"id": 0, "scale": 1}]
OWN_FAULTS = ("context_length_exceeded", "exceed_context_size_error")


class User:
    def __init__(self, world):
        self._world, self._random = world, (random := world.random)
        self._scope, self._model = random.choice(world.scenario.scopes), random.choice(world.scenario.models)
        self._caller = NIGHT if random.random() < 0.3 else Caller()
        self._is_raw = random.random() < 0.15
        self._fields = {"lora": LORA} if random.random() < 0.1 and world.scenario.has_adapter else {}
        system = random.choice(SYSTEM_PROMPTS)
        self.messages = [{"role": "system", "content": system}] if system else []

    async def run(self):
        random, world = self._random, self._world
        for _ in range(random.randint(1, 4)):
            await asyncio.sleep(random.choice([0, 0, 0.03, 1, 6]) * random.random())
            action = random.choices(["go on", "edit", "fork", "embed"], [7, 1, 1.5, 1])[0]
            if action == "edit":
                del self.messages[-2 * random.randint(1, 2) :]
            elif action == "fork":
                self.messages = copy.deepcopy(random.choice(world.users).messages)
            await self._unless_it_leaves(self._embed() if action == "embed" else self.turn())

    async def turn(self):
        random = self._random
        if not self.messages or self.messages[-1]["role"] != "user":
            length = random.choice([2, 2, 10, 10, 60, 450])
            self.messages.append(
                {"role": "user", "content": f"w{random.randrange(3):03}" * length + f"{random.randrange(50):04}"}
            )
        messages, choices = copy.deepcopy(self.messages), random.choice([1, 1, 1, 1, 1, 2])
        replies = await asyncio.gather(*(self._generate(messages) for _ in range(choices)))
        if replies[0] is not None and self.messages == messages:
            self.messages.append({"role": "assistant", "content": replies[0]})

    async def _generate(self, messages):
        random, prompt, streamed = self._random, template.render({"messages": messages}), []
        body = {"prompt": prompt} if self._is_raw else {"messages": copy.deepcopy(messages)}
        body |= {"tokens": random.choice([1, 3, 3, 12]), **self._fields}
        body |= {} if self._is_raw else {"thoughts": random.choice([0, 0, 0, 2, 7])}
        body |= {"cache_prompt": False} if random.random() < 0.03 else {}
        request = self._request(body, "completion" if self._is_raw else "chat")
        request.max_tokens = random.choice([None, None, 2, 20])
        emit = random.choice([None, lambda delta: streamed.append(delta.content)])
        pausing = asyncio.create_task(self._pause_someone())
        try:
            reply = await self._ask(request, emit=emit)
        finally:
            pausing.cancel()
        if not reply:
            return None
        right = "".join(template.answer(prompt, body["tokens"]))
        is_right = reply.content == right if reply.finish_reason == "stop" else right.startswith(reply.content)
        self._world.require(is_right and (not emit or "".join(streamed) == reply.content), "a reply is wrong")
        return reply.content

    async def _pause_someone(self):
        """As the scheduler does when replies outgrow a unified KV cache, which these are too short for."""
        for _ in range(self._random.choice([0, 1, 3])):
            await self._world.faults.a_moment()
            backends = [one.local for one in self._world.engine.deployments.values() if one.local]
            grants = [slot.grant for one in backends for slot in one.slots.scheduler.slots() if slot.grant]
            pausable = [grant for grant in grants if grant.can_pause and not grant.job.is_background]
            if pausable:
                self._random.choice(pausable).must_pause.set()

    async def _embed(self):
        inputs = ["text" * self._random.randint(1, 30) for _ in range(self._random.choice([1, 3, 3, 66]))]
        if self._random.random() < 0.5:
            inputs[0] = template.render({"messages": self.messages})[:256]
        if reply := await self._ask(self._request({"input": inputs}, "pooling"), Endpoint.EMBEDDINGS):
            lengths = [result["embedding"][0] for result in reply.extra["results"]]
            self._world.require(lengths == list(map(len, inputs)), "an embedding is wrong")

    def _request(self, body, kind):
        return Request(body=body, kind=kind, model=self._model, scope=self._scope, caller=self._caller)

    async def _ask(self, request, endpoint=None, emit=None):
        world, lora = self._world, request.body.get("lora")
        SCOPE.set(f"{self._scope}\0{orjson.dumps(lora).decode()}" if lora else self._scope)
        if request.kind == "pooling":
            SCOPE.set(f"{self._scope}\0pooling")
        await world.engine.forgetter.until_free(self._scope, "")
        while world.absent[self._scope]:
            await until(lambda: not world.absent[self._scope])
            await world.engine.forgetter.until_free(self._scope, "")
        world.counts["requests"] += 1
        try:
            reply = await world.engine.answer(request, endpoint, emit)
        except RequestError as error:
            world.note("refused", request.id, error.code, error.message)
            was_forgotten = error.code == "forgotten" and world.counts["forget"]
            is_excused = was_forgotten or error.code in OWN_FAULTS or world.faults.excuses(error)
            world.require(is_excused, f"a request fails with no fault to blame: {error.code}")
            return None
        world.note("answered", request.id, reply.cached_tokens, reply.prompt_tokens)
        world.counts["answers"] += 1
        return reply

    async def _unless_it_leaves(self, work):
        world, task = self._world, asyncio.create_task(work)
        if self._random.random() < world.faults.leaving_share:
            moment = asyncio.create_task(world.faults.a_moment())
            await asyncio.wait([task, moment], return_when=asyncio.FIRST_COMPLETED)
            moment.cancel()
            if task.cancel():
                world.note("a client leaves")
                world.counts["clients that left"] += 1
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
