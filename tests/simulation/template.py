"""The simulated model's text. A token is four characters, and so is each piece of markup."""

import zlib

from warmslot.llamacpp import wrapper

OPENING, END, THINK, THOUGHT = "<as>", "<en>", "<th>", "</t>"
_ROLES = {"system": "<sy>", "user": "<us>", "assistant": OPENING}


def count(text):
    return -(-len(text) // 4)


def pieces(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def render(body):
    """Like many real templates, it drops the reasoning of earlier turns."""
    exact = body.get("chat_template_kwargs") or {}
    messages = body["messages"]
    opening = exact.get(wrapper.OPENING, OPENING * body.get("add_generation_prompt", True))
    if field := body.get("continue_final_message"):
        *messages, last = messages
        opening = f"{OPENING}{THINK}{last.get('reasoning_content', '')}"
        opening += f"{THOUGHT}{last['content']}" * (field == "content")
    if wrapper.HISTORY in exact:
        return exact[wrapper.HISTORY] + opening
    return "".join(f"{_ROLES[one['role']]}{one['content'] or ''}{END}" for one in messages) + opening


def answer(prompt, tokens):
    """It depends on the whole conversation, so that a reply to any other shows."""
    history = zlib.crc32(prompt.rpartition(OPENING)[0].encode())
    return [f" {(history + 997 * at) % 4096:03x}" for at in range(tokens)]


def begun(prompt):
    """The tokens of the reply that the prompt already ends with."""
    _, opening, tail = prompt.rpartition(OPENING)
    return pieces(tail) if opening and END not in tail else []


def reply(prompt, tokens, thoughts):
    said = begun(prompt)
    reasoning = []
    if thoughts and THOUGHT not in said:
        reasoning = [THINK, *[" hmm"] * thoughts, THOUGHT][len(said) :]
    answered = sum(token not in (THINK, " hmm", THOUGHT) for token in said)
    return [*reasoning, *answer(prompt, tokens)[answered:], END]
