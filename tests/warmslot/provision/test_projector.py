"""Converting a vision encoder. tests/e2e/test_images_smolvlm.py shows that the real one then sees."""

import json

import gguf
import numpy as np
import pytest

from benchmarks.support.pictures import b64, noise
from tests.support import tiny_llama
from warmslot.errors import SetupError
from warmslot.provision import fetch_model, has_projector
from warmslot.provision.convert import UnconvertibleError, convert, convert_projector

WIDTH, INNER = 32, 64
VISION = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 64, "patch_size": 16}
PREPROCESSING = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 128}}


def repository(vision=None, extra=None, preprocessing=PREPROCESSING):
    text = tiny_llama.CONFIG
    layer = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,), "mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER)}
    biased = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    biased |= {"embeddings.patch_embedding": (WIDTH, 3, 16, 16), "post_layernorm": (WIDTH,)}
    shapes = {
        "vision_model.embeddings.position_embedding.weight": (16, WIDTH),
        "connector.modality_projection.proj.weight": (text["hidden_size"], 4 * WIDTH),
    }
    for name, shape in biased.items():
        shapes |= {f"vision_model.{name}.weight": shape, f"vision_model.{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    weights = {
        name.replace("model.", "model.text_model."): one for name, one in tiny_llama.random_weights(text).items()
    }
    for name, shape in (shapes | (extra or {})).items():
        weights[f"model.{name}"] = random.normal(0, 0.1, shape).astype(np.float32)
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3", "scale_factor": 2}
    config |= {"text_config": text, "vision_config": VISION | (vision or {}), "tie_word_embeddings": False}
    settings = {"config.json": config, "preprocessor_config.json": preprocessing}
    tokenizer = tiny_llama.byte_level_tokenizer()
    tokenizer.add_special_tokens(["<fake_token_around_image>", "<global-img>", "\n\n"])
    return tiny_llama.repository(text, weights, tokenizer) | {
        name: json.dumps(one).encode() for name, one in settings.items()
    }


@pytest.fixture
def local(home, tmp_path):
    class Folder:
        name = "org/tiny"

        def __init__(self, files):
            self.files = files

        def download(self, name):
            (tmp_path / name).write_bytes(self.files[name])
            return tmp_path / name

    return Folder


def test_a_reference_brings_its_projector_and_that_is_then_known_offline(hub):
    hub.repos["org/tiny"] = repository()
    hub.repos["org/text"] = {"m.gguf": b"GGUF", "preprocessor_config.json": b"{}"}
    assert (has_projector("hf:org/tiny"), has_projector("a.gguf"), has_projector("a.gguf", "b")) == (None, False, True)
    assert fetch_model("hf:org/tiny").mmproj.name == "mmproj-tiny-F32.gguf"
    assert fetch_model("hf:org/text").mmproj is None
    hub.requests.clear()
    assert (has_projector("hf:org/tiny:F16"), has_projector("hf:org/text"), hub.requests) == (True, False, [])


@pytest.mark.parametrize(("quant", "is_tiled"), [(None, False), ("Q8_0", False), ("F16-TILED", True)])
def test_each_kind_of_projector_runs(local, serve, quant, is_tiled):
    projector = convert_projector(local(repository()), quant)
    assert ("clip.vision.preproc_image_size" in gguf.GGUFReader(projector).fields) == is_tiled
    post = serve(convert(local(repository()), None), "--mmproj", projector)
    prompt = {"prompt_string": post("/props")["media_marker"] + "a", "multimodal_data": [b64(noise(1))]}
    assert post("/completion", prompt=prompt, n_predict=1, grammar="root ::= [a-z]")["tokens_evaluated"] > 4


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"vision": {"hidden_act": "relu"}}, "activation is relu"),
        ({"vision": {"intermediate_size": 96}}, "no tensor .*fc1"),
        ({"extra": {"connector.resampler.weight": (4,)}}, "resampler"),
        ({"preprocessing": {}}, "lacks image_mean"),
    ],
)
def test_what_would_see_wrongly_is_refused(local, recipe, reason):
    with pytest.raises(UnconvertibleError, match=reason):
        convert_projector(local(repository(**recipe)), None)


def test_a_text_model_has_none_and_a_type_that_cannot_be_made_is_refused(local):
    assert convert_projector(local(tiny_llama.repository()), None) is None
    with pytest.raises(SetupError, match="Q8_0, F16, BF16, F32"):
        convert_projector(local(repository()), "Q4_0")
