"""Log probabilities from a model that drafts. The server itself gives none for a drafted token."""

import json

from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import QUICK, WORDS, prose, reused, user

TOKENS = 60
TEXT = f" {prose('copied', 150)}"
COPYING = {
    "grammar": f"root ::= {json.dumps(TEXT)}",
    "logit_bias": [[f" {word}", 100] for word in WORDS],
    "temperature": 0,
}
"""The reply repeats the prompt word for word, so that most of it can be drafted."""
QUESTION = f"Repeat:{TEXT}"
CHAT = {"messages": [user(QUESTION)], **COPYING}
SCORED = {"logprobs": True, "top_logprobs": 2}
REQUESTS = {
    "/v1/chat/completions": CHAT | SCORED | {"max_tokens": TOKENS},
    "/v1/responses": {"input": QUESTION, "top_logprobs": 2, "max_output_tokens": TOKENS, **COPYING},
    "/completion": {"prompt": QUESTION, "n_probs": 2, "n_predict": TOKENS, **COPYING},
    "/v1/completions": {"prompt": QUESTION, "logprobs": 2, "max_tokens": TOKENS, **COPYING},
    "/api/chat": {"model": "chat", "messages": [user(QUESTION)], "options": {"num_predict": TOKENS}, **SCORED},
}


def alternatives(value):
    """Those of each token, wherever an API puts them."""
    if isinstance(value, list):
        return [found for item in value for found in alternatives(item)]
    if not isinstance(value, dict):
        return []
    if "token_logprobs" in value:
        return value["top_logprobs"]
    return [value["top_logprobs"]] if "logprob" in value else alternatives(list(value.values()))


def test_every_token_has_its_log_probabilities_and_conversations_stay_warm(tmp_path):
    with Warmslot(tmp_path, QUICK | {"args": "--threads 1 --spec-type ngram-simple"}) as warmslot:
        assert warmslot.chat(**CHAT, **SCORED, max_tokens=1)["choices"][0]["logprobs"]
        assert warmslot.chat(**CHAT, max_tokens=TOKENS)["timings"]["draft_n_accepted"] > TOKENS / 2
        assert reused(warmslot.chat(**CHAT, **SCORED, max_tokens=TOKENS)) > 150
        for path, body in REQUESTS.items():
            whole = alternatives(warmslot.ok(path, body | {"stream": False}))
            assert len(whole) == TOKENS or path == "/api/chat", path
            assert min(map(len, whole)) >= 2, path
        streamed = alternatives(list(warmslot.events("/v1/chat/completions", REQUESTS["/v1/chat/completions"])))
        assert [len(top) for top in streamed] == [2] * TOKENS
        assert warmslot.status()["events"]["load"] == 2
