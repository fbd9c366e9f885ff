"""A pattern for dates and times, as prompts spell them."""

import re

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?"
_FULL_WEEKDAY = r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = "|".join(
    [
        r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}",
        r"\d{1,2}[-/.]\d{1,2}[-/.]\d{4}",
        rf"{_MONTH} {{1,2}}{_DAY}(?:,? \d{{4}})?(?![\d:])",
        rf"{_DAY} {_MONTH},? \d{{4}}",
    ]
)
_ZONE = r"Z| ?(?:UTC|GMT)?[+-]\d{2}:?\d{2}| [A-Z]{1,3}T\b| UTC"
_TIME = rf"\d{{1,2}}:\d{{2}}(?::\d{{2}}(?:\.\d{{1,9}})?)?(?:\s?[AaPp][Mm]\b)?(?:{_ZONE})?"

CLOCK = re.compile(
    rf"\b(?:(?:{_WEEKDAY},? )?(?:{_DATE})(?:(?:T|,? (?:at )?){_TIME}(?: \d{{4}}\b)?)?|{_TIME}|{_FULL_WEEKDAY}\b)"
)

_OF_THE_PRESENT = re.compile(r"\b(?:today|now|current\w*|date\w*|time\w*|clock|it is|it's)\b", re.IGNORECASE)
_SECONDS = re.compile(r":\d\d:\d\d")


def is_reading(label: str, value: str) -> bool:
    """Whether it seems to tell the time, going by the words before it. A deadline or a birthday does not."""
    return not label or bool(_OF_THE_PRESENT.search(label) or _SECONDS.search(value))
