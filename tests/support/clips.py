"""Audio and video for tests, and a random-weight projector that hears."""

import io
import random
import wave

import gguf
import numpy as np

from benchmarks.support.model_builders import SMOLLM2_WIDTH, WIDTH, _add_random, _finish
from benchmarks.support.pictures import b64

CLIP_TOKENS = 90
"""A clip of either kind takes more than this, and the words around it far fewer."""
_MP4_HEADER = b"\0\0\0\x0cftypisom"
_SIDE, _FRAMES = 64, 6


def sound(seed):
    """A WAV file with half a second of noise."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(random.Random(seed).randbytes(16000))
    return file.getvalue()


def audio_part(file):
    return {"type": "input_audio", "input_audio": {"data": b64(file), "format": "wav"}}


def video(seed):
    """Raw frames of noise behind an MP4's first bytes. Only the programs of `write_ffmpeg` can read it."""
    return _MP4_HEADER + random.Random(seed).randbytes(_FRAMES * _SIDE * _SIDE * 3)


def video_part(file):
    return {"type": "input_video", "input_video": {"data": b64(file)}}


def write_ffmpeg(folder):
    """Stand-ins for `--video-ffmpeg-dir`, as the real package takes hundreds of megabytes."""
    programs = {
        "ffprobe": f"cat >/dev/null; printf '%s\\n' width={_SIDE} height={_SIDE} r_frame_rate=4/1",
        "ffmpeg": f"exec tail -c +{len(_MP4_HEADER) + 1}",
    }
    for name, command in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / name).chmod(0o700)
    return folder


def write_audio_projector(path):
    """It fits `one_layer_model`, and no other."""
    mels, frames, stack, inner = 80, 1500, 16, 128
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_projector_type("ultravox")
    writer.add_audio_num_mel_bins(mels)
    writer.add_audio_stack_factor(stack)
    writer.add_audio_projection_dim(SMOLLM2_WIDTH)
    writer.add_audio_embedding_length(WIDTH)
    writer.add_audio_feed_forward_length(inner)
    writer.add_audio_block_count(1)
    writer.add_audio_head_count(1)
    writer.add_audio_attention_layernorm_eps(1e-6)
    biased = {f"a.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "v", "out")} | {
        "a.blk.0.ln1": (WIDTH,),
        "a.blk.0.ln2": (WIDTH,),
        "a.blk.0.ffn_up": (inner, WIDTH),
        "a.blk.0.ffn_down": (WIDTH, inner),
        "a.post_ln": (WIDTH,),
    }
    shapes = {
        "a.conv1d.1.bias": (WIDTH, 1),
        "a.conv1d.2.bias": (WIDTH, 1),
        "a.position_embd.weight": (frames, WIDTH),
        "a.blk.0.attn_k.weight": (WIDTH, WIDTH),
        "mm.a.norm_pre.weight": (WIDTH * stack,),
        "mm.a.mlp.1.weight": (2 * inner, WIDTH * stack),
        "mm.a.norm_mid.weight": (inner,),
        "mm.a.mlp.2.weight": (SMOLLM2_WIDTH, inner),
    }
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _add_random(writer, shapes)
    for number, channels in ((1, mels), (2, WIDTH)):  # ggml convolves only with kernels of half precision.
        kernel = np.random.default_rng(number).normal(0, 0.1, (WIDTH, channels, 3))
        writer.add_tensor(f"a.conv1d.{number}.weight", kernel.astype(np.float16))
    _finish(writer)
    return path
