from benchmarks import tables
from benchmarks.replay import Counts, Result


def test_the_best_setting_is_chosen_for_each_measure():
    runs = [
        Result("tuned", "-sps 0", Counts(waited=100, floor=100, distinct=1000, work_by_server=[2000, 1000])),
        Result("tuned", "-sps 0.9", Counts(waited=400, floor=100, distinct=1000, work_by_server=[1500])),
    ]
    rows = [line for line in tables.comparison({"team": runs}).splitlines() if "team" in line]
    assert rows == ["| team | 1.00 (`-sps 0`) |", "| team | 1.50 (`-sps 0.9`) |"]
