import shutil

from benchmarks.support import models
from warmslot.provision.weights import Weights


def test_a_split_model_counts_its_own_parts_only(tmp_path):
    names = [f"X-{quant}-0000{part}-of-00002.gguf" for quant in ("Q4_K", "Q4_K_M") for part in (1, 2)]
    for name in names:
        shutil.copy(models.one_layer_model(), tmp_path / name)
    assert [path.name for path in Weights.fetch(str(tmp_path / names[0]), None).parts] == names[:2]
