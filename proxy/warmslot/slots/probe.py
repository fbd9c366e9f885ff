"""Finding out by trial whether snapshots work. A restore can succeed, be reused, and still be wrong."""

import contextlib
import dataclasses
import secrets
from dataclasses import dataclass
from pathlib import Path

import orjson

from warmslot.servers.client import Client, RefusalError
from warmslot.slots.abilities import Abilities
from warmslot.slots.keeper import overwrite

FOLDER = "probes/v1"
SHORT = 24
TOLERANCE = 0.02
"""How far a log probability may move. The batches are the same in both runs, so only noise is allowed for."""
_TEXT = "The harbour froze early that year, and 17 ships lay waiting for the thaw. Nobody kept count. "


@dataclass(frozen=True)
class _Outcome:
    reused: int
    logprobs: list[float]

    def matches(self, live: "_Outcome") -> bool:
        pairs = zip(self.logprobs, live.logprobs, strict=False)
        return self.reused >= live.reused and all(abs(ours - theirs) <= TOLERANCE for ours, theirs in pairs)


async def probe(client: Client, folder: Path, length: int) -> Abilities:
    """Try slot 0 with `length` tokens, which must be more than any window of the model keeps."""
    words: list[int] = (await client.post("/tokenize", {"content": _TEXT}))["tokens"]
    tokens = [words[(index + index // len(words)) % len(words)] for index in range(length + 4)]
    saved, extended, rewound = tokens[:length], tokens, tokens[:SHORT] + words[:4]
    file = {"filename": f"probe-{secrets.token_hex(8)}"}

    async def ask(prompt: list[int]) -> _Outcome:
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 4, "temperature": 0, "id_slot": 0}
        answer = await client.post("/completion", body)
        steps = answer.get("completion_probabilities") or [{"top_logprobs": []}]
        return _Outcome(answer["timings"]["cache_n"], [top["logprob"] for top in steps[0]["top_logprobs"]])

    async def save() -> int:
        return int((await client.post("/slots/0?action=save", file))["n_written"])

    async def ask_restored(prompt: list[int]) -> _Outcome:
        await overwrite(client, 0)
        await client.post("/slots/0?action=restore", file)
        return await ask(prompt)

    try:
        await ask(tokens[:SHORT])
        short_size = await save()
        live_rewound = await ask(rewound)
        await ask(saved)
        size = await save()
        if not size or (folder / file["filename"]).stat().st_size != size:
            raise OSError(f"{folder} has no room for a snapshot")
        live_extended = await ask(extended)
        extends = (await ask_restored(extended)).matches(live_extended) and live_extended.reused >= length
        rewinds = extends and (await ask_restored(rewound)).matches(_Outcome(SHORT, live_rewound.logprobs))
    except RefusalError:
        return Abilities(snapshots=False)
    finally:
        (folder / file["filename"]).unlink(missing_ok=True)
    await overwrite(client, 0)
    token_bytes = max(size - short_size, 0) / (length - SHORT)
    fixed_bytes = max(round(short_size - SHORT * token_bytes), 0)
    return Abilities(snapshots=extends, rewinds=rewinds, fixed_bytes=fixed_bytes, token_bytes=token_bytes)


def recall(state: Path | None, fingerprint: str) -> Abilities | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if state:
            return Abilities(**orjson.loads((state / FOLDER / f"{fingerprint}.json").read_bytes()))
    return None


def remember(state: Path | None, fingerprint: str, abilities: Abilities) -> None:
    with contextlib.suppress(OSError):
        if state:
            (state / FOLDER).mkdir(parents=True, exist_ok=True)
            (state / FOLDER / f"{fingerprint}.json").write_bytes(orjson.dumps(dataclasses.asdict(abilities)))
