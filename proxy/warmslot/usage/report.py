"""Choosing, summing and printing the totals."""

import csv
import datetime
import io
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.strict import suggest
from warmslot.usage.totals import COUNTS, KEYS, Usage, key_name_of

FILTERS = ("from", "to", "name", "model", "by")
# Where commas are decimal marks, a spreadsheet starts a new cell at a semicolon, even inside our quotes.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-+=@\uff0d\uff0b\uff1d\uff20])")


def report(usage: Usage, query: Mapping[str, str], *, with_people: bool = True) -> JSON:
    """`query` may hold the `FILTERS`. A key's `name` also selects its people, if `with_people`."""
    first = _day(query, "from", datetime.date.min)
    last = _day(query, "to", datetime.date.max)
    by = list(dict.fromkeys(key.strip() for key in query["by"].split(","))) if "by" in query else list(KEYS)
    if unknown := [key for key in by if key not in KEYS]:
        raise _invalid("by", f"has no `{unknown[0][:40]}`. {suggest(unknown[0][:40], KEYS)}")
    groups: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for day in (day for day in usage.days if first <= day <= last):
        for name, models in usage.days[day].items():
            if query.get("name", name) not in (name, key_name_of(name) if with_people else name):
                continue
            for model, counts in models.items():
                if query.get("model", model) == model:
                    keys = {"day": day, "name": name, "model": model}
                    groups[tuple(map(keys.__getitem__, by))].update(counts)
    rows = [dict(zip(by, keys, strict=True)) | {one: groups[keys][one] for one in COUNTS} for keys in sorted(groups)]
    totals = {count: sum(group[count] for group in groups.values()) for count in COUNTS}
    return {"columns": [*by, *COUNTS], "data": rows, "totals": totals}


def as_csv(table: JSON) -> str:
    out = io.StringIO()
    csv.writer(out).writerows([table["columns"], *(map(_inert, row.values()) for row in table["data"])])
    # Without a byte order mark, Excel reads anything beyond ASCII in a legacy encoding.
    return text if (text := out.getvalue()).isascii() else f"\ufeff{text}"


def _inert(cell: Any) -> Any:
    """After an apostrophe, a spreadsheet takes a formula for text."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell


def _day(query: Mapping[str, str], name: str, default: datetime.date) -> str:
    try:
        return (datetime.date.fromisoformat(query[name].strip()) if name in query else default).isoformat()
    except ValueError:
        raise _invalid(name, "must be a day, such as 2026-01-31.") from None


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}", code="invalid_value", param=param)
