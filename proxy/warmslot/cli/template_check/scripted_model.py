"""A tiny model that says whatever it is cued to, so that a real server generates and parses a chosen reply.

A grammar could force a reply too, but not beside tools. The scripted model has one token for each byte and one cue
character for each token. Its only attention head looks a fixed distance back, and it says the token whose
cue it finds there.
"""

from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

REACH = 512
"""Tokens from a cue to the token that it calls for."""
CONTEXT = 16384
ARGS = ("--threads", "1", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
"""For llama-server. On a CPU these are its fastest settings for so small a model."""
START_TOKEN = "<s>"
END_TOKEN = "</s>"

_WIDTH = 32
_BITS = 9
_ROPE_BASE = 10_000.0
_SHARPNESS = 16.0
_CONTROLS = ("<unk>", START_TOKEN, END_TOKEN)
_END = _CONTROLS.index(END_TOKEN)
# A SentencePiece tokenizer reads a space as this character, and never as its byte.
_SPOKEN = [*_CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"]
_CUES = [chr(0x4E00 + token) for token in range(len(_SPOKEN))]

# The places of a token's vector: a constant, the token that it cues, and what the head has found.
_ONE = 0
_CUED = slice(1, 1 + _BITS)
_FOUND = slice(1 + _BITS, 1 + 2 * _BITS)


def cue(reply: str, after: str) -> str:
    """Text that makes the scripted model say `reply` and stop, if the prompt has only `after` behind it."""
    tokens = [len(_SPOKEN) - 1 if byte == ord(" ") else len(_CONTROLS) + byte for byte in reply.encode()]
    padding = REACH - len(tokens) - 1 - count_tokens(after)
    if padding < 0:
        raise ValueError("the reply and the generation prompt are too long for the scripted model")
    return "".join(_CUES[token] for token in [*tokens, _END]) + "." * padding


def count_tokens(text: str) -> int:
    for token in (*_CONTROLS, _SPOKEN[-1]):
        text = text.replace(token, ".")
    return sum(1 if _CUES[0] <= character <= _CUES[-1] else len(character.encode()) for character in text)


def write(path: Path, template: str, controls: Sequence[str] = ()) -> Path:
    """`controls` are further control tokens, which it reads but never says."""
    controls = [token for token in controls if token not in _CONTROLS]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_rope_freq_base(_ROPE_BASE)
    writer.add_layer_norm_rms_eps(1e-6)
    _add_vocabulary(writer, controls)
    writer.add_chat_template(template)
    for name, weights in _weights(len(controls)).items():
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, controls: Sequence[str]) -> None:
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_SPOKEN, *_CUES, *controls])
    spoken = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, kind.NORMAL]
    writer.add_token_types([*spoken, *[kind.NORMAL] * len(_CUES), *[kind.CONTROL] * len(controls)])
    writer.add_bos_token_id(_CONTROLS.index(START_TOKEN))
    writer.add_eos_token_id(_END)
    writer.add_add_space_prefix(False)


def _weights(controls: int) -> dict[str, NDArray[np.float64]]:
    spoken = len(_SPOKEN)
    codes = np.where(np.arange(spoken)[:, None] >> np.arange(_BITS) & 1, 1.0, -1.0)
    embedding, output = np.zeros((2, 2 * spoken + controls, _WIDTH))
    embedding[:, _ONE] = 1
    # Where there is no cue, the scripted model stops.
    embedding[:, _CUED] = [*[codes[_END]] * spoken, *codes, *[codes[_END]] * controls]
    output[:spoken, _FOUND] = codes
    output[len(_CONTROLS) + ord(" "), _ONE] = output[spoken:, _ONE] = -100

    # RoPE turns each pair of places by its own angle a token. The query starts turned back by the reach.
    query, key, value, idle = np.zeros((4, _WIDTH, _WIDTH))
    angles = -(REACH - 1) * _ROPE_BASE ** (-np.arange(0, _WIDTH, 2) / _WIDTH)
    query[0::2, _ONE] = _SHARPNESS * np.cos(angles)
    query[1::2, _ONE] = _SHARPNESS * np.sin(angles)
    key[0::2, _ONE] = _SHARPNESS / 4
    value[_FOUND, _CUED] = np.eye(_BITS)

    layer = {"attn_q": query, "attn_k": key, "attn_v": value, "attn_output": np.eye(_WIDTH)}
    layer |= dict.fromkeys(("attn_norm", "ffn_norm"), np.ones(_WIDTH))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), idle)
    whole = {"token_embd": embedding, "output": output, "output_norm": np.ones(_WIDTH)}
    return whole | {f"blk.0.{name}": weights for name, weights in layer.items()}
