"""Models that take turns on a GPU. The server is the fake one, and its listing is made up."""

from dataclasses import replace

import pytest

from benchmarks.support import models
from warmslot.launch.host import Host
from warmslot.llamacpp.devices import Device


@pytest.fixture
def probed(monkeypatch):
    """Changes what the binary is found to have."""
    probe = Host.probe

    def change(**fields):
        async def changed(self, binary, env):
            return replace(await probe(self, binary, env), **fields)

        monkeypatch.setattr(Host, "probe", changed)

    return change


@pytest.mark.parametrize(
    ("second", "left"),
    [
        ({}, ["b"]),
        ({"memory": "1GB"}, ["chat", "b"]),
        ({"devices": "cpu", "memory": "1GB"}, ["chat", "b"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, ["chat", "b"]),
    ],
    ids=["too-large", "small", "on-the-cpu", "on-another-gpu"],
)
async def test_a_second_model_unloads_the_first_only_from_a_full_gpu(serve, probed, second, left):
    probed(gpus=[Device("CUDA0", "A card", 8192, 8000)])
    model = {"model": models.one_layer_model(), "slots": 1, "context": 256, "memory": "5GB"}
    warmslot = await serve(models={"chat": model, "b": model | {"preload": True} | second})
    assert warmslot.deployment.local
    assert (await warmslot.chat("Hello", model="b"))[0] == 200
    assert [name for name, one in warmslot.engine.deployments.items() if one.local] == left


async def test_a_failed_driver_is_told_at_the_start_and_on_the_status_page(serve, probed, caplog):
    probed(gpu_failure="ggml_cuda_init: failed to initialize CUDA: unknown error")
    warmslot = await serve()
    async with warmslot.client.get("/admin/view") as page:
        for text in (caplog.text, await page.text()):
            assert "The GPU is unused" in text
            assert "failed to initialize CUDA: unknown error" in text
