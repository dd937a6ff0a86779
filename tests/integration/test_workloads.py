"""The built-in workloads, and the gate over each of them in every mode."""

import pytest
import torch
import transformers
from helpers import run_cases

from orchestrator.workloads import bert, gpt

TEXT = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**TEXT, "intermediate_size": 32}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**TEXT, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**WIDE, num_key_value_heads=1),
    "bert": transformers.BertConfig(**WIDE),
    "t5": transformers.T5Config(
        vocab_size=64,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "vit": transformers.ViTConfig(**WIDE, image_size=16, patch_size=8),
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
}


def hf(name, **settings):
    return "hf", {
        "name": f"hf/{name}",
        "pretrained": False,
        "seq_len": 8,
        "image_size": None,
        **settings,
    }


@pytest.fixture(scope="module")
def configs(module_folder):
    for name, config in CONFIGS.items():
        config.save_pretrained(f"hf/{name}")


@pytest.fixture(scope="module")
def trials(configs):
    saved = transformers.GPT2LMHeadModel(CONFIGS["gpt2"])
    for parameter in saved.parameters():
        torch.nn.init.zeros_(parameter)
    saved.to(torch.bfloat16).save_pretrained("hf/zeros")
    cases = {
        "gpt2": {"workload": hf("gpt2"), "capture": "graph"},
        "llama": {"workload": hf("llama"), "capture": "graph"},
        "bert": {"workload": hf("bert"), "world_size": 2},
        "t5": {"workload": hf("t5")},
        "vit": {"workload": hf("vit")},
        "resnet": {"workload": hf("resnet", image_size=32), "capture": "graph"},
        "saved": {"workload": hf("zeros", pretrained=True)},
        "deeper": {"workload": hf("llama", config={"num_hidden_layers": 2})},
        "too_long": {"workload": hf("bert", seq_len=513)},
        "mistyped": {"workload": hf("llama", config={"num_hiden_layers": 2})},
        "missing": {"workload": hf("nowhere/at/all")},
    }
    return run_cases(cases, "ray.num_cpus=2")


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_each_kind_of_hugging_face_model_trains(trials, name):
    trial = trials[name]
    assert trial.status == "ok", trial.error
    assert trial.verified is (None if name in ("t5", "vit") else True)
    assert trial.metrics["model_flops_per_step"] > 0
    assert not any("FLOPs leave out" in note for note in trial.notes)


@pytest.mark.slow
def test_saved_weights_are_loaded_in_fp32(trials):
    metrics = trials["saved"].metrics
    assert trials["saved"].losses[0] == pytest.approx(torch.tensor(64.0).log().item(), abs=1e-6)
    assert metrics["gradient_bytes"] == 4 * metrics["parameters"]


@pytest.mark.slow
def test_the_models_config_can_be_overridden(trials):
    layer = 2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 32 + 2 * 16
    assert trials["deeper"].metrics["parameters"] == trials["llama"].metrics["parameters"] + layer


@pytest.mark.slow
def test_wrong_settings_are_named(trials):
    assert (trials["too_long"].status, "512" in trials["too_long"].error) == ("invalid", True)
    assert "did you mean 'num_hidden_layers'" in trials["mistyped"].error
    assert "workload.name=hf/nowhere/at/all" in trials["missing"].error


@pytest.mark.parametrize(
    ("size", "parameters"), [("124m", 124_439_808), ("355m", 354_823_168), ("1558m", 1_557_611_200)]
)
def test_gpt_has_the_published_number_of_parameters(size, parameters):
    with torch.device("meta"):
        model = gpt.GPT(gpt.SIZES[size])
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_bert_has_as_many_parameters_as_transformers_bert_for_pretraining():
    with torch.device("meta"):
        models = (
            bert.build("base", 128, 0.1).model,
            transformers.BertForPreTraining(transformers.BertConfig()),
        )
    ours, theirs = (sum(parameter.numel() for parameter in m.parameters()) for m in models)
    assert ours == theirs == 110_106_428


def test_gpt_computes_what_transformers_gpt2_computes():
    torch.manual_seed(0)
    ours = gpt.GPT(gpt.Shape(layers=1, width=16, heads=2, vocab=64)).eval()
    theirs = transformers.GPT2LMHeadModel(CONFIGS["gpt2"]).eval()
    block, their_block = ours.blocks[0], theirs.transformer.h[0]
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.normal_(std=0.3)
        theirs.transformer.wte.weight.copy_(ours.tokens.weight)
        theirs.transformer.wpe.weight.copy_(ours.positions.weight)
        by_kind = torch.arange(48).view(2, 3, 8).transpose(0, 1).flatten()
        for mine, other, order in [
            (block.qkv, their_block.attn.c_attn, by_kind),
            (block.out, their_block.attn.c_proj, ...),
            (block.up, their_block.mlp.c_fc, ...),
            (block.down, their_block.mlp.c_proj, ...),
            (block.attention_norm, their_block.ln_1, ...),
            (block.mlp_norm, their_block.ln_2, ...),
            (ours.norm, theirs.transformer.ln_f, ...),
        ]:
            other.weight.copy_(mine.weight[order].t())
            other.bias.copy_(mine.bias[order])
        tokens = torch.randint(64, (2, 9))
        torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "workload",
    [
        "mlp",
        "gpt",
        ("bert", {"size": "tiny", "seq_len": 16}),
        ("resnet50", {"size": "tiny"}),
        "mnist_cnn",  # torch 2.13 miscompiles the tiny one, and the gate says so
        ("wide_deep", {"size": "tiny"}),
        ("arcface", {"size": "tiny", "sample_rate": 0.3}),
        hf("gpt2"),
        hf("llama"),
    ],
    ids=str,
)
def test_the_gate_passes_every_workload_in_every_mode(configs, workload):
    modes = {name: name for name in ("eager", "compile", "harvest", "graph", "fused")}
    modes["blocks"] = ("compile", {"blocks": True})
    cases = {
        f"train_{name}": {"workload": workload, "capture": mode} for name, mode in modes.items()
    }
    cases |= {
        f"infer_{mode}": {"workload": workload, "capture": mode, "mode": "infer"}
        for mode in ("compile", "graph", "fused")
    }
    cases["train_eager"]["precision"] = "bf16"
    cases["everything"] = {
        "workload": workload,
        "capture": "fused",
        "precision": "bf16",
        "world_size": 2,
        "accumulation": 2,
        "clip_grad_norm": 0.5,
    }
    trials = run_cases(cases, "ray.num_cpus=2")
    if workload == "mnist_cnn":  # it magnifies rounding
        noisy = trials.pop("everything")
        assert noisy.verified or "rounding to bf16 alone swamps" in noisy.verification["reason"]
    assert {name: t.error or t.notes for name, t in trials.items() if not t.verified} == {}
