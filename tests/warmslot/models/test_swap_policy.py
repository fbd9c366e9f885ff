from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from warmslot.models.swap_policy import Budget, ModelState, State, decide

LOAD_TICKS = 10


GPUS = Budget(devices={"CUDA0": 10, "CUDA1": 10, "RAM": 100})


def on(devices, size):
    return {frozenset(devices.split()): size}


def loaded(**fields):
    return ModelState(state=State.LOADED, swap_seconds=1, **fields)


@dataclass
class Simulation:
    """Clients who each ask one model again a tick after each answer."""

    models: list
    budget: Budget
    clients: list
    loads: int = 0
    waits: list = field(default_factory=list)

    def run(self, ticks):
        asks = dict.fromkeys(range(len(self.clients)), 0)
        running, ready_at = {}, {}
        for now in range(ticks):
            for number in [number for number, end in running.items() if end <= now]:
                model = self.clients[number][0]
                model.users, model.last_used, asks[number] = model.users - 1, now, now + 1
                del running[number]
            for model in self.models:
                if model.state is State.LOADING and ready_at[model] <= now:
                    model.state, model.loaded_at, model.swap_seconds = State.LOADED, now, LOAD_TICKS
                waiting = {n: at for n, at in asks.items() if self.clients[n][0] is model and at <= now}
                for number in waiting if model.state is State.LOADED and not model.closed else ():
                    self.waits.append(now - asks.pop(number))
                    running[number], model.users = now + self.clients[number][1], model.users + 1
                model.waiting_since = min((at for number, at in waiting.items() if number in asks), default=None)
            decision = decide(self.models, self.budget, now)
            for model in self.models:
                model.closed = model in decision.close and bool(model.users)
                if model in decision.close and not model.users:
                    model.state = State.UNLOADED
            if decision.load:
                decision.load.state, ready_at[decision.load] = State.LOADING, now + LOAD_TICKS
                self.loads += 1
            assert self.budget.holds([model for model in self.models if model.state is not State.UNLOADED])
        self.waits += [ticks - at for at in asks.values()]
        return self


@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 4), st.integers(1, 20)), min_size=1, max_size=8))
def test_nobody_starves_and_the_budget_is_never_exceeded(most, clients):
    models = [ModelState(size=1 + number % 2) for number in range(5)]
    simulation = Simulation(models, Budget(most, 4), [(models[which], length) for which, length in clients]).run(600)
    assert max(simulation.waits) <= 4 * (5 * LOAD_TICKS + 20 + 2)


def test_alternating_traffic_spends_most_of_its_time_being_served():
    models = [ModelState(), ModelState()]
    simulation = Simulation(models, Budget(1), [(model, 2) for model in models]).run(2000)
    assert 10 < simulation.loads <= 2000 / (5 * LOAD_TICKS) + 1


def test_the_idle_model_used_longest_ago_makes_way_and_never_a_pinned_one():
    pinned, busy, old, recent = loaded(pinned=True), loaded(users=1), loaded(last_used=5), loaded(last_used=9)
    decision = decide([pinned, busy, old, recent, ModelState(waiting_since=99)], Budget(4), 100)
    assert (decision.close, decision.load) == ({old}, None)


def test_a_model_over_the_budget_runs_alone():
    small, huge = loaded(size=1), ModelState(size=100, waiting_since=99)
    assert decide([small, huge], Budget(memory=10), 100).close == {small}
    assert decide([huge], Budget(memory=10), 100).load is huge
    assert not decide([loaded(size=100)], Budget(memory=10), 100).close


def test_only_an_unused_model_expires():
    idle, busy = loaded(unload_after=60, last_used=10), loaded(unload_after=60, users=1)
    assert decide([idle, busy], Budget(), 69).review_at == 70
    assert decide([idle, busy], Budget(), 70).close == {idle}


def test_an_idle_model_is_waited_for_only_if_its_client_came_straight_back():
    for gap, makes_way in [(0.1, False), (30, True)]:
        model = loaded(loaded_at=99, last_used=99 - gap)
        model.ask(99)
        model.last_used = 100
        assert bool(decide([model, ModelState(waiting_since=100)], Budget(1), 100).close) == makes_way


def test_only_a_model_on_the_device_that_is_full_makes_way():
    on_cpu, other, rival = (loaded(needs=on(name, 8)) for name in ("RAM", "CUDA1", "CUDA0"))
    newcomer = ModelState(needs=on("CUDA0", 3), waiting_since=99)
    decision = decide([on_cpu, other, rival, newcomer], GPUS, 100)
    assert (decision.close, decision.load) == ({rival}, None)
    assert decide([on_cpu, other, newcomer], GPUS, 100).load is newcomer


def test_a_model_for_several_gpus_counts_on_the_room_of_all():
    first = loaded(needs=on("CUDA0", 8))
    fitting, larger = (ModelState(needs=on("CUDA0 CUDA1", size), waiting_since=99) for size in (12, 13))
    assert decide([first, fitting], GPUS, 100).load is fitting
    assert decide([first, larger], GPUS, 100).close == {first}


def test_loaded_models_stay_though_they_took_more_than_was_expected():
    assert not decide([loaded(needs=on("CUDA0", 8)), loaded(needs=on("CUDA0", 8))], GPUS, 100).close


def test_a_background_request_waits_until_others_have_left_the_model_for_a_while():
    chat = loaded(users=1, closed=True)
    batch = ModelState(waiting_since=0, waits_in_background=True)
    assert not decide([chat, batch], Budget(1), 1000).close
    chat.users, chat.foreground_at = 0, 1000
    assert decide([chat, batch], Budget(1), 1001).review_at == 1020
    decision = decide([chat, batch], Budget(1), 1020)
    assert (decision.close, decision.hurry) == ({chat}, set())


def test_a_model_that_serves_only_a_batch_makes_way_first_and_at_once():
    used = loaded(users=1, last_used=-1)
    batch = loaded(users=9, background_users=9)
    other_batch = ModelState(waiting_since=0, waits_in_background=True)
    chat = ModelState(waiting_since=0.1)
    decision = decide([used, batch, other_batch, chat], Budget(2), 0.2)
    assert decision.close == decision.hurry == {batch}
    assert decide([used, other_batch, chat], Budget(2), 0.3).load is chat
