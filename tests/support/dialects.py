"""What the tests of the translated APIs share."""

import asyncio
import base64
import io
import json
from types import SimpleNamespace

from PIL import Image

from benchmarks.support import models
from benchmarks.support.forcing import scripted, witness
from benchmarks.support.serving import Warmslot
from warmslot.api.call import requests_of
from warmslot.cli.template_check import scripted_model
from warmslot.plugin import Request

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}


def serve(folder, **settings):
    """A puppet that reasons and calls tools, and a model that sees."""
    seeing = {"model": models.one_layer_model(), "mmproj": models.tiny_projector(), "slots": 1, "context": 2048}
    configured = {"puppet": scripted(folder, "steady") | {"slots": 2}, "seeing": seeing | {"args": "--threads 1"}}
    return Warmslot(folder, models=configured, plugins=witness(folder), **settings)


def cue(reply):
    """A last message that makes the puppet say `reply`."""
    return scripted_model.cue(reply, "<|end|>\n<|assistant|>\n")


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def picture(colour):
    """In base64."""
    file = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def parse(dialect, body, origin):
    return requests_of(dialect, dialect.parse(body, origin), origin)


def parsed(dialect, body, **origin):
    """The dialect, once it has read a call with this body."""

    async def read_json():
        return body

    parse(dialect, asyncio.run(dialect.read(SimpleNamespace(json=read_json))), Request(body={}, **origin))
    return dialect
