"""Converted models compute and tokenize as their originals do, or are refused."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split, Whitespace

from tests.support import tiny_llama
from tests.support.tiny_llama import CONFIG, FULL_BYTES, byte_level_tokenizer, sentencepiece_tokenizer
from warmslot.errors import SetupError
from warmslot.provision.convert import UnconvertibleError, convert
from warmslot.provision.convert.vocabulary import LLAMA3_PATTERN

LLAMA3_SPLIT = Sequence([Split(Regex(LLAMA3_PATTERN), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WEIGHTS = tiny_llama.random_weights(CONFIG)


@pytest.fixture
def converted(home, tmp_path):
    """Convert in this process, from a folder, which spares each test the import of transformers."""

    def run(files, quant=None):
        def download(name):
            (tmp_path / name).write_bytes(files[name])
            return tmp_path / name

        return convert(SimpleNamespace(name="org/tiny", files=list(files), download=download), quant)

    return run


@pytest.mark.parametrize(
    ("settings", "storage", "quant", "tolerance"),
    [
        ({}, {}, "F32", 0.02),
        ({"tie_word_embeddings": True}, {"dtype": "BF16", "sharded": True}, "F16", 0.02),
        ({"rope_scaling": LLAMA3_ROPE}, {"dtype": "F16"}, "F32", 0.02),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {}, "F32", 0.02),
        ({"attention_bias": True, "mlp_bias": True}, {}, "F32", 0.02),
        ({}, {}, "BF16", 0.2),
        ({}, {}, None, 0.2),
    ],
    ids=["plain", "tied-sharded-bf16", "llama3-rope", "linear-rope", "biases", "to-bf16", "to-q8_0"],
)
def test_the_server_predicts_what_the_original_weights_do(converted, serve, settings, storage, quant, tolerance):
    config = CONFIG | settings
    weights = tiny_llama.random_weights(config)
    tokens = list(range(10, 250, 3))
    post = serve(converted(tiny_llama.repository(config, weights, **storage), quant))

    reply = post("/completion", prompt=tokens, n_predict=1, n_probs=20, grammar="root ::= [a-z]")
    top = reply["completion_probabilities"][0]["top_logprobs"]
    expected = tiny_llama.next_token_logprobs(config, weights, tokens)[[entry["id"] for entry in top]]
    assert len(top) == 20
    np.testing.assert_allclose([entry["logprob"] for entry in top], expected, atol=tolerance)


@pytest.mark.parametrize(
    "tokenizer",
    [
        byte_level_tokenizer(),
        byte_level_tokenizer(Sequence([Digits(individual_digits=True), FULL_BYTES])),
        byte_level_tokenizer(LLAMA3_SPLIT, ignore_merges=True),
        byte_level_tokenizer(LLAMA3_SPLIT),
        sentencepiece_tokenizer("first"),
        sentencepiece_tokenizer("never"),
    ],
    ids=["gpt-2", "smollm", "llama3", "llama3-always-merging", "llama2", "llama2-no-space"],
)
def test_the_server_tokenizes_as_the_original_does(converted, serve, tokenizer):
    post = serve(converted(tiny_llama.repository(tokenizer=tokenizer)))
    for text in (tiny_llama.CORPUS[0], "then 2024123 naïve 🙂 foxes THERE'S\n over</s>"):
        assert post("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text).ids
    assert post("/props")["chat_template"] == tiny_llama.TEMPLATE


def test_every_end_token_of_the_generation_config_ends_a_reply(converted, serve):
    files = tiny_llama.repository() | {"generation_config.json": json.dumps({"eos_token_id": [1, 2]}).encode()}
    post = serve(converted(files))
    for token in (1, 2):
        assert post("/completion", prompt=[10], n_predict=4, logit_bias=[[token, 100]])["stop_type"] == "eos"


def normalized(tokenizer):
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"config": CONFIG | {"architectures": ["Qwen3ForCausalLM"]}}, "architecture is Qwen3ForCausalLM"),
        ({"config": CONFIG | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "dynamic RoPE"),
        ({"config": CONFIG | {"rope_interleaved": True}}, "interleaved RoPE"),
        ({"config": CONFIG | {"hidden_act": "gelu"}}, "activation is gelu"),
        ({"config": CONFIG | {"quantization_config": {"quant_method": "awq"}}}, "already quantized"),
        ({"config": CONFIG | {"vocab_size": 300}}, "has no embedding"),
        ({"config": CONFIG | {"intermediate_size": 96}, "weights": WEIGHTS}, "no tensor .*gate_proj"),
        ({"weights": WEIGHTS | {"model.gate.weight": np.ones(4, np.float32)}}, "model.gate.weight"),
        ({"dtype": "I8"}, "stored as I8"),
        ({"tokenizer": byte_level_tokenizer(Whitespace())}, "splits text by rules"),
        ({"tokenizer": normalized(byte_level_tokenizer())}, "splits text by rules"),
        ({"tokenizer": Tokenizer(models.WordLevel({"a": 0}, "a"))}, "not plain BPE"),
    ],
)
def test_what_would_give_wrong_answers_is_refused(converted, home, recipe, reason):
    with pytest.raises(UnconvertibleError, match=reason):
        converted(tiny_llama.repository(**recipe))
    assert not list(home.rglob("*.gguf*"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("config.json", "config.json cannot"),
        ("tokenizer.json", "tokenizer cannot"),
        ("model.safetensors", "cut short"),
    ],
)
def test_a_damaged_file_is_named(converted, name, reason):
    files = tiny_llama.repository()
    with pytest.raises(UnconvertibleError, match=reason):
        converted(files | {name: files[name][:-10]})


def test_a_quantization_that_cannot_be_made_lists_those_that_can(converted):
    with pytest.raises(SetupError, match="Q8_0, F16, BF16, F32"):
        converted(tiny_llama.repository(), "Q4_K_M")


def test_a_conversion_interrupted_while_writing_leaves_no_file(converted, home, monkeypatch):
    def interrupt(*_):
        assert list(home.rglob("*.partial"))
        raise KeyboardInterrupt

    monkeypatch.setattr("gguf.quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converted(tiny_llama.repository())
    assert not list(home.rglob("*.gguf*"))
