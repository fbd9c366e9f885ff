from warmslot.observability.usage_table import DAYS, NAMES, UsageTable
from warmslot.usage.totals import Row, Usage

CROWD = [Row("2026-03-20", f"web/ann{number}", model, 1, 5, number, 1) for number in range(50) for model in "ab"]
PAST = [Row(f"2026-03-{day:02}", "night", "a", 1, 0, 1000, 0) for day in range(2, 12)]
USAGE = Usage([Row("2026-03-01", "web/ann", "a", 1, 0, 1, 0), *PAST, *CROWD])


def test_the_busiest_names_of_the_last_days_are_listed_and_all_are_in_the_total():
    table = UsageTable.of(USAGE)
    assert (len(table.days), table.days[0], table.names) == (DAYS, "2026-03-20", 51)
    assert [row.name for row in table.rows] == ["night", *(f"web/ann{number}" for number in range(51 - NAMES, 50))]
    assert table.total.counts(*table.days)["requests"] == len(CROWD) + DAYS - 1


def test_a_name_of_long_ago_is_found_among_busier_ones_that_contain_it():
    row = UsageTable.of(USAGE, " WEB/ann ").rows[0]
    assert (row.name, row.work()) == ("web/ann", 0)


def test_earlier_days_can_be_chosen():
    assert UsageTable.of(USAGE, last_day="2026-03-02").days == ["2026-03-02", "2026-03-01"]
