"""A tiny random-weight BERT, for embedding and reranking. Like the real ones, it has no cache and can't generate."""

import string

import gguf
import numpy as np

WIDTH = 32
CONTEXT = 512
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_bert(path):
    letters = string.ascii_lowercase + string.digits
    tokens = [*_SPECIAL, *(f"\u2581{one}" for one in letters + string.punctuation), *letters]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if one in _SPECIAL else gguf.TokenType.NORMAL for one in tokens])
    writer.add_token_type_count(2)
    for name, number in {"pad": 0, "unk": 1, "bos": 2, "sep": 3, "eos": 3, "mask": 4}.items():
        getattr(writer, f"add_{name}_token_id")(number)
    for name, weights in _weights(len(tokens)).items():
        writer.add_tensor(name, weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _weights(vocabulary):
    random = np.random.default_rng(1)
    tables = {"token_embd": vocabulary, "token_types": 2, "position_embd": CONTEXT}
    layers = {f"blk.0.{name}": WIDTH for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
    layers |= {"cls": WIDTH, "cls.output": 1}
    weights = {f"{name}.weight": random.normal(0, 0.2, (rows, WIDTH)) for name, rows in (tables | layers).items()}
    weights |= {f"{name}.bias": np.zeros(rows) for name, rows in layers.items()}
    for norm in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        weights |= {f"{norm}.weight": np.ones(WIDTH), f"{norm}.bias": np.zeros(WIDTH)}
    return weights
