"""Strict replies to schemas as pydantic and Zod emit them, in all four APIs, whole and streamed.

python -m tests.long.schemas
"""

import argparse
import datetime
import decimal
import enum
import itertools
import json
import random
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
from pydantic import BaseModel, ConfigDict, Field

from benchmarks.support import forcing, models
from benchmarks.support.serving import Warmslot
from tests.support import four_apis
from warmslot.plugin import JSON

SLOTS = 4
LIMIT = 300
OUTCOMES = ("valid", "invalid", "failed", "hit the limit", "asked again")
TOPICS = ("a bakery", "a bicycle", "a hotel in Oslo", "a chess club", "a garden", "a train journey", "a library")
ZOD = Path(__file__).with_name("zod_schemas.json")
"""What `z.toJSONSchema` of Zod 4.6.7 wrote, and `zod-to-json-schema` 3.25.2 for Zod 3."""


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Review(BaseModel):
    model_config = ConfigDict(extra="forbid")
    mood: Mood
    score: float = Field(ge=0, le=1, description="From 0 to 1")
    summary: str | None = Field(max_length=30)


class Order(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]{3}-\d{4}$")
    packs: int = Field(ge=5, le=100, multiple_of=5)
    weight: float = Field(gt=0, multiple_of=0.5)


class Tags(BaseModel):
    moods: set[Mood] = Field(min_length=1, max_length=2)
    sizes: set[Annotated[int, Field(ge=1, le=9)]] = Field(max_length=3)


class Booking(BaseModel):
    id: uuid.UUID
    day: datetime.date
    room: tuple[int, bool]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    licence: str = Field(pattern=r"\d{2}", max_length=8)


class Pet(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    name: str = Field(max_length=6)
    children: list["Tree"] = Field(max_length=1)


def schemas() -> dict[str, JSON]:
    ours: tuple[type[BaseModel], ...] = (Review, Order, Tags, Booking, Pet, Tree)
    own = {f"pydantic_{model.__name__.lower()}": model.model_json_schema() for model in ours}
    return own | json.loads(ZOD.read_text())  # type: ignore[no-any-return]


def is_valid(text: str, schema: JSON) -> bool:
    """By the library as it comes. Both are read in decimals, in which 19.99 is a multiple of 0.01."""

    def exact(encoded: str) -> Any:
        return json.loads(encoded, parse_float=decimal.Decimal)

    try:
        validator = jsonschema.validators.validator_for(schema)(exact(json.dumps(schema)))
        with decimal.localcontext(prec=1000):
            return bool(validator.is_valid(exact(text)))
    except ValueError:
        return False


def serve(folder: Path, model: str) -> Any:
    """`trained` is SmolLM2-135M. `random` writes any ASCII that the grammar allows, and so finds its gaps."""
    if model == "trained":
        return Warmslot(folder, {"model": models.full_model(), "slots": SLOTS, "context": 2048, "args": "--threads 1"})
    first_byte = 3  # The scripted model's token for the byte 0.
    closing = [[first_byte + byte, 250] for byte in b'"]},']
    banned = [[first_byte + byte, False] for byte in range(128, 256)]
    sampling = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": closing + banned}
    return Warmslot(folder, forcing.scripted(folder, "steady", parameters={"set": sampling}) | {"slots": SLOTS})


def measure(server: Any, count: int, seed: int = 0) -> Iterator[tuple[str, bool, list[str]]]:
    """Each reply's API, whether it was streamed, and its outcomes."""
    chance = random.Random(seed)
    cases = list(itertools.product(schemas().values(), four_apis.APIS, (False, True)))
    chance.shuffle(cases)

    def ask(number: int) -> tuple[str, bool, list[str]]:
        schema, api, stream = cases[number % len(cases)]
        question = f"Make up a short JSON record about {TOPICS[number % len(TOPICS)]}."
        body = four_apis.body_for(api, question, schema=schema, limit=LIMIT, temperature=0.8, seed=seed + number)
        answer = four_apis.ask(server, api, body, stream=stream)
        if answer.error:
            assert "reply breaks" in answer.error, answer.error
            return api, stream, ["failed"] if stream else ["failed", "asked again"]
        verdict = "valid" if is_valid(answer.content, schema) else "invalid"
        outcomes = ["hit the limit" if answer.ending == "limit" else verdict]
        return api, stream, [*outcomes, "asked again"] if "asked_again" in answer.notes else outcomes

    with ThreadPoolExecutor(SLOTS) as threads:
        yield from threads.map(ask, range(count))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.long.schemas", description=__doc__.splitlines()[0])
    parser.add_argument("--replies", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=("random", "trained"), default="random")
    options = parser.parse_args()
    rows: dict[str, Counter[str]] = {"Whole": Counter(), "Streamed": Counter()}
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), options.model) as server:
        for api, stream, outcomes in measure(server, options.replies, options.seed):
            print(api, stream, *outcomes, sep="\t", file=sys.stderr, flush=True)
            rows["Streamed" if stream else "Whole"].update(outcomes)
    print(f"| Replies | {' | '.join(OUTCOMES)} |", "|---" * (1 + len(OUTCOMES)) + "|", sep="\n")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    sys.exit(any(counts["invalid"] for counts in rows.values()))


if __name__ == "__main__":
    main()
