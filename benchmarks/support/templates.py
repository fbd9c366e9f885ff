"""Small chat templates, one for each kind of drift, and the messages that go through them."""

from pathlib import Path

FOLDER = Path(__file__).with_name("chat_templates")


def path_of(name):
    return FOLDER / f"{name}.jinja"


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, identity="c1", name="save"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text, identity="c1"):
    return {"role": "tool", "tool_call_id": identity, "content": text}
