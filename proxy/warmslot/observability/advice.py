"""What to tell a person about a miss, also where no setting would have helped."""

from warmslot.plugin import Miss

NO_REMEDY = "none"

_WITHOUT_REMEDY = {
    "message": (
        "All that follows a change is evaluated again, which is the normal price of an edit. "
        "If this happens on every turn, have the client keep earlier messages as they are, and put what varies last"
    ),
    "prompt": "All that follows a change is evaluated again. Have the client put what varies last",
    "reply": "Have the client send each reply back as it came, with its reasoning",
    "tools": "Have the client send the tools in the same order on each turn",
    "template": "The model's chat template does this. `warmslot template` shows what it costs",
    "tokenizer": "This is rare, and the next turn is not affected",
    "eviction": "The state has now been made again. If this happens often, more `slots` keep more conversations warm",
    "placement": "This was the quicker way, so nothing needs mending",
    "server": "Turns that only add to the conversation are not affected",
}


def advice_on(miss: Miss) -> str:
    """With no full stop at its end."""
    if miss.remedy != NO_REMEDY:
        return f"Remedy: {miss.remedy}"
    return _WITHOUT_REMEDY.get(miss.cause, "No setting would have helped")
