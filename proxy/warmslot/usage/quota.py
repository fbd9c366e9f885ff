"""Holding a caller to its `tokens_per_day`."""

import math

from warmslot.errors import RequestError
from warmslot.plugin import Caller
from warmslot.usage.totals import Usage

DAY_SECONDS = 24 * 3600


def quota_refusal(usage: Usage, caller: Caller, now: float) -> RequestError | None:
    if not caller.tokens_per_day or (used := usage.tokens_today(caller.name, now)) < caller.tokens_per_day:
        return None
    message = (
        f"This key may use {caller.tokens_per_day} tokens a day (`tokens_per_day`), and has used {used}. "
        "The count starts again at midnight UTC."
    )
    wait = math.ceil(DAY_SECONDS - now % DAY_SECONDS)
    return RequestError(message, status=429, code="token_limit_exceeded", retry_after=wait)
