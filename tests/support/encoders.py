"""A tiny random-weight BERT, for embedding and reranking. Like the real ones, it has no cache and can't generate."""

import string

import gguf
import numpy as np

WIDTH = 32
CONTEXT = 512
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ROLES = {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "sep": "[SEP]", "eos": "[SEP]", "mask": "[MASK]"}


def write_bert(path, *, pooling=gguf.PoolingType.MEAN, classifier=True, context=CONTEXT):
    letters = string.ascii_lowercase + string.digits
    tokens = [*_SPECIAL, *letters, *string.punctuation, *(f"##{one}" for one in letters)]
    weights = {name: one for name, one in _weights(len(tokens), context).items() if classifier or name[:3] != "cls"}
    return write(path, tokens, weights, layers=1, heads=1, pooling=pooling)


def write(path, tokens, tensors, *, layers, heads, pooling):
    """`tokens` are spelled as in WordPiece, where `##` goes on with a word."""
    writer, (context, width) = gguf.GGUFWriter(path, "bert"), tensors["position_embd.weight"].shape
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(len(tensors["blk.0.ffn_up.bias"]))
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(pooling)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([one if one in _SPECIAL else f"\u2581{one}".removeprefix("\u2581##") for one in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if one in _SPECIAL else gguf.TokenType.NORMAL for one in tokens])
    writer.add_token_type_count(len(tensors["token_types.weight"]))
    for role, token in _ROLES.items():
        getattr(writer, f"add_{role}_token_id")(tokens.index(token))
    # A pair is then [CLS] query [SEP] document [SEP].
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    for name, weights in tensors.items():
        writer.add_tensor(name, weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _weights(vocabulary, context):
    random = np.random.default_rng(1)
    tables = {"token_embd": vocabulary, "token_types": 1, "position_embd": context}
    layers = {f"blk.0.{name}": WIDTH for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
    layers |= {"cls": WIDTH, "cls.output": 1}
    weights = {f"{name}.weight": random.normal(0, 0.2, (rows, WIDTH)) for name, rows in (tables | layers).items()}
    weights |= {f"{name}.bias": np.zeros(rows) for name, rows in layers.items()}
    for norm in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        weights |= {f"{norm}.weight": np.ones(WIDTH), f"{norm}.bias": np.zeros(WIDTH)}
    return weights
