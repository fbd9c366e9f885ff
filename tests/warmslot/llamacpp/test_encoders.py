"""Recognising encoders, and their flags."""

from pathlib import Path

import pytest

from warmslot.llamacpp.encoders import Encoder, outputs_of

EMBEDDER = Encoder("cls", 8192, has_token_types=False)


@pytest.mark.parametrize(
    ("keys", "pooling"),
    [
        ({}, None),
        ({"pooling_type": 0, "attention.causal": True}, None),
        ({"pooling_type": 3}, "last"),
        ({"pooling_type": 4}, "rank"),
        ({"pooling_type": 1, "decision.type": "openjev"}, None),
    ],
)
def test_a_decoder_is_told_by_its_pooling_type(keys, pooling):
    metadata = {"general.architecture": "qwen3"} | {f"qwen3.{key}": value for key, value in keys.items()}
    encoder = Encoder.of(Path("unread.gguf"), metadata)
    assert (encoder and encoder.pooling) == pooling


@pytest.mark.parametrize(
    ("args", "context", "added"),
    [
        ("", None, "--embeddings --pooling cls --ubatch-size 2048 --batch-size 2048"),
        ("--embeddings --pooling none", 32768, "--ubatch-size 8192 --batch-size 8192"),
        ("--rerank -ub 4096", None, "--batch-size 4096"),
        ("--pooling mean -b 256", 1024, "--embeddings --ubatch-size 256"),
    ],
)
def test_the_users_flags_prevail(args, context, added):
    assert " ".join(EMBEDDER.flags(args.split(), context)) == added


@pytest.mark.parametrize(
    ("encoder", "args", "outputs"),
    [(None, [], ("text",)), (None, ["--embeddings"], ("text", "embeddings")), (EMBEDDER, ["--rerank"], ("rerank",))],
)
def test_flags_bear_on_what_a_model_gives(encoder, args, outputs):
    assert outputs_of(encoder, args) == outputs
