import pytest

from warmslot.config.reference import HubReference
from warmslot.errors import SetupError
from warmslot.provision.gguf_files import Role, candidates, choose

FILES = [
    "README.md",
    "imatrix.gguf",
    "mtp-m-Q8_0.gguf",
    "m-BF16.gguf",
    "m-fp16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q6_K_XL.gguf",
    "m.q2_k.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "mmproj-m-F32.gguf",
    "mmproj-m-f16.gguf",
    "mmproj-m-Q8_0.gguf",
]


def chosen(quant, role=Role.MODEL, files=FILES):
    return choose(candidates(files, role, quant), HubReference("org/m", quant), role)


@pytest.mark.parametrize(
    ("quant", "role", "expected"),
    [
        (None, Role.MODEL, "m-Q4_K_M.gguf"),
        ("F16", Role.MODEL, "m-fp16.gguf"),
        ("FP16", Role.MODEL, "m-fp16.gguf"),
        ("BF16", Role.MODEL, "m-BF16.gguf"),
        ("Q2_K", Role.MODEL, "m.q2_k.gguf"),
        ("UD-Q6_K_XL", Role.MODEL, "m-UD-Q6_K_XL.gguf"),
        ("Q6_K_XL", Role.MODEL, "m-UD-Q6_K_XL.gguf"),
        ("Q8_0", Role.MODEL, "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("M-IQ4_XS.GGUF", Role.MODEL, "m-IQ4_XS.gguf"),
        (None, Role.PROJECTOR, "mmproj-m-f16.gguf"),
        ("Q8_0", Role.PROJECTOR, "mmproj-m-Q8_0.gguf"),
    ],
)
def test_the_named_or_usual_file_is_chosen(quant, role, expected):
    assert chosen(quant, role) == expected


@pytest.mark.parametrize("quant", ["Q6_K", "Q4_XS", "F32"])
def test_a_near_miss_is_refused_with_what_is_on_offer(quant):
    with pytest.raises(SetupError, match=f"no {quant} model.*BF16, F16, IQ4_XS, Q2_K, Q4_K_M"):
        chosen(quant)


@pytest.mark.parametrize("tag", ["NVFP4", "MXFP8", "PQ2_0", "APEX-I-Compact", "4.25bpw"])
def test_any_tag_names_its_file(tag):
    assert chosen(tag.upper(), files=[*FILES, f"m-{tag}.gguf"]) == f"m-{tag}.gguf"


def test_an_only_model_is_chosen_whatever_its_name():
    assert chosen(None, files=["imatrix.gguf", "model.gguf", "mmproj.gguf"]) == "model.gguf"


def test_unlabelled_models_are_not_guessed_between():
    with pytest.raises(SetupError, match=r"more than one model.*base\.gguf, chat\.gguf"):
        chosen(None, files=["base.gguf", "chat.gguf"])


@pytest.mark.parametrize("mark", ["mtp-", "eagle3-", "dflash-", "dspark-"])
@pytest.mark.parametrize("pattern", ["{}m-Q8_0.gguf", "m-{}Q8_0.gguf", "heads/m.{}Q8_0.gguf"])
def test_a_draft_head_is_chosen_only_by_its_file_name(mark, pattern):
    files = [head := pattern.format(mark), "m-MXFP4.gguf"]
    assert chosen(None, files=files) == "m-MXFP4.gguf"
    with pytest.raises(SetupError, match=r"no Q8_0 model.*one of: MXFP4$"):
        chosen("Q8_0", files=files)
    assert chosen(head.removeprefix("heads/").upper(), files=files) == head


@pytest.mark.parametrize(
    "files",
    [
        ["m-MTP-Q4_K_M.gguf", "m-F16.gguf"],
        ["mtp-builds/m-Q4_K_M.gguf", "m-F16.gguf"],
        ["m-mtp-Q8_0.gguf", "EAGLE3-m-Q4_K_M.gguf"],
    ],
)
def test_a_whole_model_is_not_taken_for_a_draft_head(files):
    assert chosen(None, files=files) == files[0]
