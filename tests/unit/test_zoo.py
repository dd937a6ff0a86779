"""Architectures that others wrote, on padded batches and with dropout on. See benchmarks/zoo.py."""

import importlib

import pytest
import torch
from helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:capture=")
SOME = ["gpt2", "llama", "bert", "mixtral"]
SOME += [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("t5", "lora", "swin", "whisper", "llava")
]


@pytest.fixture
def zoo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("zoo")


@pytest.mark.parametrize("name", SOME)
def test_graph_gives_plain_pytorchs_losses(zoo, name):
    assert zoo.agreement(zoo.ARCHITECTURES[name], "graph") == ("same", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", *SOME])
def test_fused_gives_plain_pytorchs_losses(zoo, name):
    assert zoo.agreement(zoo.ARCHITECTURES[name], "fused") == ("same", "")


def test_the_librarys_own_checkpointing_reuses_its_masks(zoo):
    def build():
        workload = zoo.ARCHITECTURES["gpt2"]()
        workload.model.gradient_checkpointing_enable()
        return workload

    assert zoo.agreement(build, "graph") == ("same", "")


def test_a_model_is_saved_in_mid_training(zoo, tmp_path):
    workload = zoo.seeded(zoo.ARCHITECTURES["gpt2"])
    zoo.losses(zoo.captured(workload, "graph"), zoo.draw(workload, 2))
    workload.model.save_pretrained(tmp_path)
    loaded = type(workload.model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), workload.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["switch", "wav2vec2", "gcn"])
def test_the_advice_for_a_refused_model_works(zoo, name):
    verdict, message = zoo.agreement(zoo.ARCHITECTURES[name], "graph")
    assert verdict == "refused"
    assert "Use capture=compile_harvest" in message
    assert zoo.agreement(zoo.ARCHITECTURES[name], "compile_harvest") == ("same", "")
