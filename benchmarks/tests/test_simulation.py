from benchmarks.simulation import Simulation


def test_the_scheduler_finds_each_simulated_conversation_in_a_slot_or_a_snapshot():
    simulation = Simulation(slots=40, conversations=500, seed=1)
    for _ in range(300):
        simulation.turn()
    assert len(simulation.decision_seconds) >= 300
    # A turn adds a paragraph to at least nine, of which six are a shared system prompt.
    assert 0.85 < simulation.reused / simulation.asked < 1
