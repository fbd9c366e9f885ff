"""Filler in a small batch must change neither the reply nor what is reused."""

import pytest

from tests.support import models
from tests.support.serving import Warmslot
from tests.support.talk import QUICK, TURN_MARKUP, Conversation, evaluated, reused

SCORED_YES = {"logprobs": True, "logit_bias": [[" Yes", 100]]}
# Whether padding pays is a matter of timing, so the test has it pay always.
ALWAYS = """
from warmslot.plugin import Plugin
from warmslot.slots import padding

padding.MIN_SAVING_SECONDS = -1000

class Always(Plugin):
    pass
"""


def test_a_padded_turn_reads_as_an_unpadded_one(tmp_path):
    (tmp_path / "always.py").write_text(ALWAYS)
    chat = QUICK | {"model": models.one_layer_model(), "slots": 1}
    configured = {"padded": chat, "plain": chat | {"pad_batches": False}}
    with Warmslot(tmp_path, models=configured, plugins={"always": {"path": "always.py"}}) as warmslot:
        answers = {}
        for model in configured:
            conversation, rival = Conversation("same", 100), Conversation("rival", 100)
            answers[model] = [one.ask(warmslot, 20, model=model, **SCORED_YES) for one in [conversation, rival] * 3]
    for padded, plain in zip(answers["padded"][2:], answers["plain"][2:], strict=True):
        assert padded["timings"]["padding_n"] + evaluated(padded) == 64
        assert "padding_n" not in plain["timings"]
        assert padded["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] == reused(padded) + evaluated(padded)
        assert evaluated(padded) <= 20 + TURN_MARKUP
        (ours,), (theirs,) = (answer["choices"][0]["logprobs"]["content"] for answer in (padded, plain))
        assert (ours["token"], ours["logprob"]) == (theirs["token"], pytest.approx(theirs["logprob"], abs=0.1))
