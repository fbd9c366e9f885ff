"""The installed server, the converted SmolLM2 and the models made from it really work."""

import base64

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.support import models

CHAT = "/v1/chat/completions"


def picture(red, green, blue):
    pixels = b"P6 32 32 255\n" + bytes([red, green, blue]) * 32 * 32
    url = "data:image/x-portable-pixmap;base64," + base64.b64encode(pixels).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_converted_smollm2_tokenizes_as_its_publisher_does_answers_and_stops(serve):
    post = serve(models.full_model())
    original = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    text = "<|im_start|>user\nIt's  12345.67 €,\n\n\tnaïve 你好 🙂 def f(x):\n    return x<|im_end|>"
    assert post("/tokenize", content=text, add_special=True)["tokens"] == original.encode(text).ids

    question = [{"role": "user", "content": "What is the capital of France?"}]
    choice = post(CHAT, messages=question, temperature=0, max_tokens=60)["choices"][0]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("model", [models.one_layer_model, models.sliding_window_model, models.recurrent_model])
def test_stand_in_models_chat_with_smollm2s_template(serve, model):
    post = serve(model(), "-c", "8192")
    messages = [{"role": "user", "content": "hello " * 200}]
    assert post("/props")["default_generation_settings"]["n_ctx"] == 8192
    assert post("/apply-template", messages=messages)["prompt"].endswith("<|im_start|>assistant\n")
    assert post(CHAT, messages=messages, temperature=0, max_tokens=8)["usage"]["completion_tokens"] == 8


def test_the_projector_lets_a_model_tell_images_apart(serve):
    post = serve(models.one_layer_model(), "--mmproj", models.tiny_projector())
    replies = [
        post(
            CHAT,
            messages=image,
            temperature=0,
            max_tokens=1,
            logprobs=True,
            top_logprobs=3,
            cache_prompt=False,
        )
        for image in (picture(255, 0, 0), picture(255, 0, 0), picture(0, 0, 255))
    ]
    red, red_again, blue = (reply["choices"][0]["logprobs"] for reply in replies)
    assert red == red_again != blue
