"""Keeps e-mail addresses from the model, the log and the state folder, and gives them back to the client.

plugins:
  mask: {path: ./mask.py, secret: "${MASK_SECRET}"}

An address in a picture, or sent as token ids, is not found.
"""

import hmac
import re
import secrets

from pydantic import SecretStr

from warmslot.plugin import Plugin, Replacer, Request, Settings, Watcher, hook, rewrite_text

ADDRESS = re.compile(r"(?<![\w.+%-])[\w.+%-]+@[\w-]+(?:\.[\w-]+)+")
MASK = re.compile(r"user-[0-9a-f]{10}@masked\.invalid")


class MaskSettings(Settings):
    secret: SecretStr = SecretStr(secrets.token_hex())
    """Without it, nobody can test a guess against a mask. Set it, so that cached prompts outlast a restart."""


class Mask(Plugin):
    settings: MaskSettings

    @hook
    def request_started(self, request: Request) -> None:
        """This hook fires on every route, and attached files are text by then."""
        addresses = request.state[self] = {}

        def hide(found: re.Match[str]) -> str:
            if MASK.fullmatch(found[0]):
                return found[0]
            mask = self.mask_of(found[0], request.scope)
            addresses[mask] = found[0]
            return mask

        rewrite_text(request, lambda text: ADDRESS.sub(hide, text) if "@" in text else text)
        request.is_confidential = True

    @hook
    def watch_reply(self, request: Request) -> Watcher | None:
        addresses: dict[str, str] = request.state[self]
        return Replacer(MASK, lambda mask: addresses.get(mask, mask)) if addresses else None

    def mask_of(self, address: str, scope: str) -> str:
        """It is the same on every turn, so the conversation keeps its prefix."""
        key = self.settings.secret.get_secret_value().encode()
        digest = hmac.digest(key, f"{scope} {address}".encode(), "sha256")
        return f"user-{digest.hex()[:10]}@masked.invalid"
