"""Request fields that make a real server generate a chosen reply, whatever its model would say."""

import json

from benchmarks.ruler import Ruler
from warmslot.plugin import JSON

STEP = 100
"""A difference of bias that no model's own logits make up."""


def one_word(ruler: Ruler) -> JSON:
    """One token. It starts with a space, which the client will trim."""
    (token,) = ruler.tokens(" Yes")
    return {"max_tokens": 1, "logit_bias": {str(token): STEP}}


def exactly(ruler: Ruler, text: str) -> JSON:
    """The tokenizer's own split of `text`, then the end token."""
    tokens = ruler.tokens(text)
    return {"max_tokens": len(tokens) + 8, "grammar": "root ::= " + " ".join(f"<[{token}]>" for token in tokens)}


def reasoned_call(ruler: Ruler, thought: str, call: JSON) -> JSON:
    """The words of `thought`, each once, then `call`. The tool's schema must allow no other arguments.

    A grammar can't be sent with tools. So falling biases order the free text, and a presence penalty keeps each
    token from coming twice. Inside the call the server's own grammar decides, and the longest token wins.
    """
    words = [token for word in thought.split() if word.isalpha() for token in ruler.tokens(f" {word}")[:1]]
    script = [*ruler.tokens("<think>"), *dict.fromkeys(words), *ruler.tokens("</think><tool_call>\n")]
    penalty = STEP * (len(script) + 1)
    spelling = ruler.tokens(f"{json.dumps(call)}\n</tool_call>")
    biases = {token: 2 * penalty * len(ruler.text([token])) for token in spelling}
    top = max(biases.values()) + 2 * penalty
    biases |= {token: top - STEP * place for place, token in enumerate(script)}
    (end,) = ruler.tokens("<|im_end|>")
    biases[end] = top + 2 * penalty  # The grammar holds it back until one call is complete.
    return {
        "max_tokens": 2 * (len(script) + len(spelling)),
        "logit_bias": list(biases.items()),
        "presence_penalty": penalty,
        "repeat_last_n": len(script),
        "tool_choice": "required",
    }
