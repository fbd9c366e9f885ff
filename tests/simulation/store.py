"""A shared store that is slow, hangs, fails, fills up and loses things."""

import asyncio
import math

from warmslot.cache.shared.bucket import StoreError
from warmslot.cache.shared.layout import MANIFESTS, OBJECTS, Claim

LATEST_SECONDS = 100
"""A call that its machine has given up on may still be carried out until then."""


class FaultyStore:
    """It checks that each manifest has its blocks, at all times, unless something was damaged on purpose."""

    def __init__(self, world):
        self._world = world
        self._random = world.random
        self.objects = {}
        self.vault = None
        self.is_damaged = False
        self._needs = {}
        self.mend()

    def mend(self):
        self.latency = 0.003
        self.failing_share = 0
        self.is_full = False

    def keys(self, folder):
        return [key for key in self.objects if key.startswith(self.vault._root + folder)]

    async def list(self, folder, most=None):
        keys = await self._call(lambda: sorted(key for key in self.objects if key.startswith(f"{folder}/")))
        # A listing is not of one instant.
        return await self._call(lambda: {key: len(self.objects[key]) for key in keys if key in self.objects})

    async def size(self, key):
        return await self._call(lambda: len(self.objects[key]) if key in self.objects else None)

    async def get(self, key, most, progress):
        data = await self._call(lambda: self.objects.get(key))
        progress(len(data or b""))
        return data

    async def put(self, key, data):
        if self.is_full:
            raise StoreError("it is full")
        await self._call(lambda: self._put(key, data))

    async def delete(self, key):
        await self._call(lambda: self._delete(key))

    def damage(self):
        if not self.objects:
            return
        self.is_damaged = True
        key, other = (self._random.choice(sorted(self.objects)) for _ in range(2))
        data = self.objects.pop(key)
        flipped = data[:-1] + bytes(byte ^ 1 for byte in data[-1:])
        changes = [{}, {key: flipped}, {key: data[: len(data) // 2]}, {key: data, f"{key}0": data}]
        self.objects |= self._random.choice([*changes, {key: self.objects.get(other, b"")}])

    async def _call(self, act):
        """It may fail before or after its effect, and its effect may come after its caller has left."""
        random = self._random
        if self.latency == math.inf:
            await asyncio.Event().wait()
        fails = random.random() < self.failing_share
        results = []
        delay = min(random.expovariate(1 / self.latency), LATEST_SECONDS)
        if not fails or random.random() < 0.5:
            asyncio.get_running_loop().call_later(delay, lambda: results.append(act()))
        await asyncio.sleep(delay + random.expovariate(1 / self.latency) + 1e-6)
        if fails:
            raise StoreError("it has failed")
        return results[0]

    def _put(self, key, data):
        self._world.note("put", key[20:])
        self.objects[key] = data
        name = key.removeprefix(self.vault._root)
        if name.startswith(MANIFESTS):
            claim, _ = Claim.split(self.vault._open(name, data))
            self._needs[key] = claim
            missing = [need for need in claim.needs if self.vault._root + need not in self.objects]
            # Signs are written after their manifest.
            pieces = [need for need in missing if need in self._world.pieces]
            self._require(not pieces, claim, "a manifest is written without its blocks")

    def _delete(self, key):
        self._world.note("delete", key[20:])
        self.objects.pop(key, None)
        self._needs.pop(key, None)
        name = key.removeprefix(self.vault._root)
        if name.startswith(OBJECTS):
            self._world.counts["collected objects"] += 1
            for claim in self._needs.values():
                self._require(name not in claim.needs, claim, "a block that a manifest needs is collected")

    def _require(self, condition, claim, otherwise):
        is_forgotten = any(self.vault.name("scope", scope) in claim.subjects for scope in self._world.banned)
        self._world.require(condition or self.is_damaged or is_forgotten, otherwise)
