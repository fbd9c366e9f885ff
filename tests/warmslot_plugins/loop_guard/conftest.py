import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


@pytest.fixture(scope="session")
def tokens_of():
    """Splits a text as SmolLM2 does. The tokens that only begin a character are empty."""
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))

    def split(text):
        starts = [start for start, _ in tokenizer.encode(text).offsets]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    return split
