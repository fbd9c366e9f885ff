"""Replies that repeat for good reason. Each kind is a function of a random source and a number of rows."""

import json
import random

from benchmarks.support.talk import prose


def users(rng, rows):
    made = [{"id": n, "name": f"User {n}", "email": f"user{n}@example.com", "active": True} for n in range(1, rows + 1)]
    return json.dumps(made, indent=rng.choice([None, 2, 4]))


def csv(rng, rows):
    step = rng.randint(1, 9)
    return "id,item,price\n" + "".join(f"{n},widget {n},{n * step}.00\n" for n in range(rows))


def sql(rng, rows):
    table = rng.choice(["people", "orders"])
    return f"INSERT INTO {table} VALUES\n" + ",\n".join(f"({n}, 'name {n}', NULL)" for n in range(rows)) + ";"


def hosts(rng, rows):
    port = rng.choice([22, 8080])
    return "hosts:\n" + "".join(f"  - name: web{n}\n    address: 10.0.0.{n}\n    port: {port}\n" for n in range(rows))


def log(rng, rows):
    line = f"INFO {prose(rng.random(), 4)}"
    return "".join(f"2026-01-01 12:{n // 60:02}:{n % 60:02} {line} request {n}\n" for n in range(rows))


def steps(rng, rows):
    line = prose(rng.random(), 5)
    return "".join(f"Day {n}: {line}.\n" for n in range(1, rows + 1))


def options(rng, rows):
    first = rng.randint(1900, 2000)
    return "".join(f'<option value="{first + n}">Year {first + n}</option>\n' for n in range(rows))


def long_tokens(rng, rows):
    """Few tokens, but many bytes."""
    return "".join(f"{n}. {prose(rng.random(), 9)}\n" for n in range(rows)) + ("-" * 128 + "\n") * rows


def blank_table(rng, rows):
    columns = rng.randint(3, 6)
    return "| Name " * columns + "|\n" + "|---" * columns + "|\n" + ("|      " * columns + "|\n") * rows


def drawing(rng, rows):
    wall, floor = rng.choice(["#.", "|~", "█░"])
    width = rng.randint(8, 30)
    return wall * (width + 2) + "\n" + f"{wall}{floor * width}{wall}\n" * rows + wall * (width + 2)


def zeros(rng, rows):
    return json.dumps([[0] * rng.randint(4, 12)] * rows)


def lines(rng, rows):
    return f"I will not {prose(rng.random(), 4)}.\n" * rows


def file_twice(rng, rows):
    text = "".join(f"{prose(rng.random(), 8)}\n" for _ in range(rows))
    return f"Before:\n{text}\nAfter:\n{text}"


VARYING = (users, csv, sql, hosts, log, steps, options, file_twice)
EXACT = (blank_table, drawing, zeros, lines)
MOST_TOKENS = 8000
MOST_EXACT_TOKENS = 3900


def generate(count, count_tokens, seed=0):
    """Names and texts. The first of each kind is as long as it may be."""
    rng = random.Random(seed)
    kinds = [*VARYING, *EXACT, long_tokens]
    for number in range(count):
        kind = kinds[number % len(kinds)]
        most = MOST_EXACT_TOKENS if kind in EXACT else MOST_TOKENS
        wanted = most if number < len(kinds) or kind is long_tokens else rng.randint(600, most)
        rows = 100
        for _ in range(2):
            rows = max(rows * wanted // count_tokens(kind(random.Random(number), rows)), 1)
        while count_tokens(text := kind(random.Random(number), rows)) > wanted:
            rows = rows * 19 // 20
        yield f"{kind.__name__}-{number}", text
