"""A two-layer Llama repository with random weights, and a plain forward pass that says what it means."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = ["the quick brown fox jumps over 12345 lazy dogs, and then there's another 2024\n\n  thing"] * 2
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 80,  # Not a whole number of Q8_0 blocks.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
}
FULL_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def byte_level_tokenizer(pre_tokenizer=FULL_BYTES, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # Trained on unsplit text, it has merges across words, which only the right splitting rules prevent.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    _train(tokenizer, vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    return tokenizer


def sentencepiece_tokenizer(prepend_scheme):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    _train(tokenizer, vocab_size=80)
    trained = json.loads(tokenizer.to_str())["model"]
    pieces = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer.model = models.BPE(vocabulary, [tuple(pair) for pair in trained["merges"]], byte_fallback=True)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def random_weights(config):
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    for part, option in (("self_attn", "attention_bias"), ("mlp", "mlp_bias")):
        if config.get(option):
            layer |= {
                name.replace("weight", "bias"): shape[:1] for name, shape in layer.items() if name.startswith(part)
            }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    random = np.random.default_rng(0)
    # Multiples of 1/64 this small are exact in every format that the weights are stored in.
    return {
        name: np.round(random.normal(float("norm" in name), 0.15, shape) * 64).astype(np.float32) / 64
        for name, shape in shapes.items()
    }


def repository(config=CONFIG, weights=None, tokenizer=None, dtype="F32", sharded=False):
    """The repository's files, by name."""
    weights = weights or random_weights(config)
    files = {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": (tokenizer or byte_level_tokenizer()).to_str().encode(),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}).encode(),
        "chat_template.jinja": TEMPLATE.encode(),
    }
    if not sharded:
        return files | {"model.safetensors": _safetensors(weights, dtype)}
    shard_of = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        files[shard] = _safetensors({name: weights[name] for name in weights if shard_of[name] == shard}, dtype)
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": shard_of}).encode()}


def next_token_logprobs(config, weights, tokens):
    size, count = config["head_dim"], len(tokens)
    angles = np.outer(np.arange(count), np.tile(_frequencies(config), 2))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x):
        split = x.reshape(count, -1, size).swapaxes(0, 1)
        return split.repeat(config["num_attention_heads"] // len(split), axis=0)

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], axis=-1) * np.sin(angles)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(normed, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(size)))
        attended = scores / scores.sum(-1, keepdims=True) @ v
        x = x + linear(attended.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    logits = linear(norm(x[-1], "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
    return logits - np.log(np.exp(logits).sum())


def _frequencies(config):
    plain = config["rope_theta"] ** (-np.arange(0, 1, 2 / config["head_dim"]))
    if not (scaling := config.get("rope_scaling")):
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    waves = scaling["original_max_position_embeddings"] / (2 * np.pi / plain)
    share = np.clip((waves - low) / (high - low), 0, 1)
    return share * plain + (1 - share) * slowed


def _train(tokenizer, **options):
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<end>"], show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)


def _safetensors(weights, dtype):
    """Written by hand, because numpy has no bfloat16 to give to the safetensors library."""
    header, data = {}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            stored = (values.view(np.uint32) >> 16).astype(np.uint16)
        else:
            stored = values.astype({"F32": np.float32, "F16": np.float16, "I8": np.int8}[dtype])
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + stored.nbytes],
        }
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data
