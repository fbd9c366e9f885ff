from dataclasses import dataclass, field

from hypothesis import given
from hypothesis import strategies as st

from warmslot.engine.hosting.swaps import Room, State, Tenant, decide

LOAD_TICKS = 10


def loaded(**fields):
    return Tenant(state=State.LOADED, swap_seconds=1, **fields)


@dataclass
class Simulation:
    """Clients who each ask one model again a tick after each answer."""

    tenants: list
    room: Room
    clients: list
    loads: int = 0
    waits: list = field(default_factory=list)

    def run(self, ticks):
        asks = dict.fromkeys(range(len(self.clients)), 0)
        running, ready_at = {}, {}
        for now in range(ticks):
            for number in [number for number, end in running.items() if end <= now]:
                tenant = self.clients[number][0]
                tenant.users, tenant.last_used, asks[number] = tenant.users - 1, now, now + 1
                del running[number]
            for tenant in self.tenants:
                if tenant.state is State.LOADING and ready_at[tenant] <= now:
                    tenant.state, tenant.loaded_at, tenant.swap_seconds = State.LOADED, now, LOAD_TICKS
                waiting = {n: at for n, at in asks.items() if self.clients[n][0] is tenant and at <= now}
                for number in waiting if tenant.state is State.LOADED and not tenant.closed else ():
                    self.waits.append(now - asks.pop(number))
                    running[number], tenant.users = now + self.clients[number][1], tenant.users + 1
                tenant.waiting_since = min((at for number, at in waiting.items() if number in asks), default=None)
            decision = decide(self.tenants, self.room, now)
            for tenant in self.tenants:
                tenant.closed = tenant in decision.close and bool(tenant.users)
                if tenant in decision.close and not tenant.users:
                    tenant.state = State.UNLOADED
            if decision.load:
                decision.load.state, ready_at[decision.load] = State.LOADING, now + LOAD_TICKS
                self.loads += 1
            assert self.room.holds([tenant for tenant in self.tenants if tenant.state is not State.UNLOADED])
        self.waits += [ticks - at for at in asks.values()]
        return self


@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 4), st.integers(1, 20)), min_size=1, max_size=8))
def test_nobody_starves_and_the_room_is_never_exceeded(models, clients):
    tenants = [Tenant(size=1 + number % 2) for number in range(5)]
    simulation = Simulation(tenants, Room(models, 4), [(tenants[which], length) for which, length in clients]).run(600)
    assert max(simulation.waits) <= 4 * (5 * LOAD_TICKS + 20 + 2)


def test_alternating_traffic_spends_most_of_its_time_being_served():
    tenants = [Tenant(), Tenant()]
    simulation = Simulation(tenants, Room(1), [(tenant, 2) for tenant in tenants]).run(2000)
    assert 10 < simulation.loads <= 2000 / (5 * LOAD_TICKS) + 1


def test_the_idle_model_used_longest_ago_makes_way_and_never_a_pinned_one():
    pinned, busy, old, recent = loaded(pinned=True), loaded(users=1), loaded(last_used=5), loaded(last_used=9)
    decision = decide([pinned, busy, old, recent, Tenant(waiting_since=99)], Room(4), 100)
    assert (decision.close, decision.load) == ({old}, None)


def test_a_model_over_the_budget_runs_alone():
    small, huge = loaded(size=1), Tenant(size=100, waiting_since=99)
    assert decide([small, huge], Room(memory=10), 100).close == {small}
    assert decide([huge], Room(memory=10), 100).load is huge
    assert not decide([loaded(size=100)], Room(memory=10), 100).close


def test_only_an_unused_model_expires():
    idle, busy = loaded(unload_after=60, last_used=10), loaded(unload_after=60, users=1)
    assert decide([idle, busy], Room(), 69).review_at == 70
    assert decide([idle, busy], Room(), 70).close == {idle}


def test_an_idle_model_is_waited_for_only_if_its_client_came_straight_back():
    for gap, makes_way in [(0.1, False), (30, True)]:
        tenant = loaded(loaded_at=99, last_used=99 - gap)
        tenant.ask(99)
        tenant.last_used = 100
        assert bool(decide([tenant, Tenant(waiting_since=100)], Room(1), 100).close) == makes_way
