import pytest

from warmslot.config.reference import HubReference


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf:org/repo", HubReference("org/repo")),
        ("hf:a/Qwen3-1.7B-GGUF:ud-q4_k_xl", HubReference("a/Qwen3-1.7B-GGUF", "UD-Q4_K_XL")),
    ],
)
def test_references_are_parsed(text, expected):
    assert HubReference.parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hf:",
        "hf:repo",
        "hf:a/b/c",
        "hf:a/b:",
        "hf:a/b:Q:4",
        "hf:../b",
        "hf:a/b:../c",
        "hf://a/b",
        "hf: a/b",
        "hf:a/b\n",
    ],
)
def test_a_malformed_reference_is_shown_the_right_form(text):
    with pytest.raises(ValueError, match="hf:ORG/REPO"):
        HubReference.parse(text)
