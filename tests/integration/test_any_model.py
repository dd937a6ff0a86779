"""Layouts and kernel settings for models that bring no rules, on real ranks."""

import pytest
import torch
import transformers
from helpers import line_of, model, run_cases, some_slow, wanted

FSDP, ZERO = {"parallel": "fsdp"}, {"parallel": "zero1"}
TENSOR, PIPELINE, EXPERT = ({"parallel": {axis: 2}} for axis in ("tensor", "pipeline", "expert"))
GRAPH, BF16, ALONE = {"capture": "graph"}, {"precision": "bf16"}, {"world_size": 1}
MASTERS, SMALL_BUCKETS = BF16 | {"master_weights": True}, {"bucket_mb": 0.05}
LARGE_VOCABULARY = ("gpt", {"vocab": 8192, "seq_len": 128})
MIXTRAL = ("hf", {"name": "mixtral", "pretrained": False, "seq_len": 8})


def case(workload, settings=(), **arguments):
    own = isinstance(workload, str) and workload != "gpt"
    workload = model(f"unruly.{workload}", **arguments) if own else workload
    common = {"world_size": 2, "batch_size": 2, "clip_grad_norm": 0.5}
    return {"workload": workload, **common, **dict(settings)}


def kernels(**settings):
    return ALONE | {"kernels": settings}


EXACT = {
    "skips": case("skips", PIPELINE | {"accumulation": 2}),
    "skips_in_four": case("skips", {"parallel": {"pipeline": 4}, "world_size": 4}),
    "transposed": case("transposed", PIPELINE),
    "lopsided": case("lopsided", PIPELINE),
    "stored_heads": case("attention", TENSOR),
    "fused_heads": case("attention", TENSOR, fused=True),
    "routed_fsdp": case("mixture", FSDP),
    "routed_pipeline": case("mixture", PIPELINE | {"world_size": 4}),
    "routed_expert": case("mixture", EXPERT),
    "mixtral_expert": case(MIXTRAL, EXPERT),
    "mixtral_all": case(
        MIXTRAL, {"parallel": ("fsdp", {"tensor": 2, "expert": 2}), "world_size": 4}
    ),
    "layer_drop": case("layer_drop", FSDP),
    "weight_penalty": case("penalised", FSDP, of="weight"),
    "fsdp": case("gpt", FSDP),
    "fsdp_kept": case("gpt", {"parallel": ("fsdp", {"reshard": False})}),
    "fsdp_graph": case("gpt", FSDP | GRAPH),
    "hybrid_graph": case(
        "gpt",
        GRAPH
        | {
            "parallel": ("fsdp", {"shard": 2}),
            "world_size": 4,
            "accumulation": 2,
            "checkpointing": True,
        },
    ),
    "tensor_graph": case("gpt", TENSOR | GRAPH),
    "zero1_graph": case("gpt", GRAPH | {"parallel": ("zero1", SMALL_BUCKETS)}),
    "ddp_graph": case("gpt", GRAPH | {"parallel": SMALL_BUCKETS}),
    "ddp_graph_accumulating": case("gpt", GRAPH | {"parallel": SMALL_BUCKETS, "accumulation": 2}),
    **{
        f"{name}_fused": case("gpt", layout | {"capture": "fused"})
        for name, layout in (("fsdp", FSDP), ("tensor", TENSOR))
    },
    "zero1_fused": case("gpt", {"capture": "fused", "parallel": ("zero1", SMALL_BUCKETS)}),
    "selective": case("gpt", ALONE | GRAPH | {"checkpointing": "selective"}),
    "selective_compiled": case("gpt", ALONE | {"checkpointing": "selective", "capture": "compile"}),
    "half": case("gpt", ALONE | {"checkpointing": 0.5}),
    "math": case("gpt", ALONE | {"attention": "math"}),
    "channels_last": case("convolutions", kernels(channels_last=True)),
    "chunked": case(LARGE_VOCABULARY, kernels(loss_chunk=32) | {"batch_size": 8}),
    "chunked_fsdp": case("gpt", FSDP | {"kernels": {"loss_chunk": 16}}),
    "chunked_graph": case("gpt", GRAPH | {"kernels": {"loss_chunk": 16}}),
    "chunked_compiled": case("gpt", kernels(loss_chunk=16) | {"capture": "compile"}),
}
COARSE = {
    "fsdp_bf16": case("gpt", FSDP | BF16),
    "fsdp_bf16_graph": case("gpt", BF16 | GRAPH | {"parallel": ("fsdp", {"reduce": "bf16"})}),
    "needs_fp32": case("blended", FSDP | BF16),
    "zero1_masters": case("gpt", ZERO | MASTERS),
    "tensor_masters": case("gpt", TENSOR | MASTERS | GRAPH),
    "pipeline_masters": case("gpt", PIPELINE | MASTERS | {"capture": "harvest"}),
    "fp8": case("gpt", ALONE | {"precision": "fp8"}),
    "fp8_fsdp": case("gpt", FSDP | {"precision": "fp8"}),
}
INVALID = {
    "left_behind": (
        case("mixture", PIPELINE, balanced=True),
        line_of("models/unruly.py", "self.load"),
    ),
    "skipped": (case("layer_drop", {"parallel": {"pipeline": 2}}), "a random draw may skip"),
    "gradient_penalty": (case("penalised", FSDP, of="gradient"), "a second derivative"),
    "own_checkpoints": (case("checkpointed", FSDP | GRAPH), "set checkpointing=true"),
    "no_experts": (case("skips", EXPERT), "parallel.expert=2 finds no experts"),
    "no_attention": (case("skips", ALONE | {"attention": "math"}), "attention=math has no effect"),
    "no_kernel": (case("gpt", ALONE | {"attention": "cudnn"}), "attention=cudnn has no kernel"),
    "viewed": (case("convolutions", kernels(channels_last=True), viewed=True), "needs `reshape`"),
    "no_cudnn": (case("convolutions", kernels(cudnn_benchmark=True)), "without a GPU"),
    "split_dropout": (case(("gpt", {"dropout": 0.1}), TENSOR | GRAPH), "a seed for each rank"),
}
SAVED = {"name": "saved", "seq_len": 8}
OTHERS = {
    "whole_logits": case(LARGE_VOCABULARY, ALONE | {"batch_size": 8}),
    "loaded": case(("hf", SAVED), FSDP | {"verify": False}),
    "loaded_in_shards": case(("hf", SAVED | {"meta": True}), FSDP | {"verify": False}),
}
SLOW = {name for name in EXACT if name.endswith(("_fused", "_compiled", "_accumulating"))}
SLOW |= {"skips_in_four", "routed_pipeline", "mixtral_all", "hybrid_graph", "chunked_graph"}
SLOW |= {"fsdp_bf16_graph", "tensor_masters", "pipeline_masters", "fp8_fsdp"}


@pytest.fixture(scope="module")
def trials(module_folder, request):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.MixtralConfig(**sizes, num_local_experts=4).save_pretrained("mixtral")
    torch.manual_seed(0)
    saved = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    )
    saved.save_pretrained("saved", max_shard_size="10KB")
    invalid = {name: settings for name, (settings, _) in INVALID.items()}
    return run_cases(wanted(request, EXACT | COARSE | OTHERS | invalid, SLOW), "ray.num_cpus=4")


def traffic(trial, kind, key="bytes"):
    return trial.metrics["collectives"][kind][key]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", some_slow(EXACT, SLOW))
def test_losses_and_gradients_are_those_of_one_plain_process(trials, name):
    trial = trials[name]
    assert (trial.status, trial.verified) == ("ok", True), trial.error or trial.verification
    assert max(trial.verification["errors"][kind] for kind in ("loss", "gradient")) < 1e-4


@pytest.mark.parametrize("name", some_slow(COARSE, SLOW))
def test_low_precisions_are_verified(trials, name):
    assert trials[name].verified, trials[name].error or trials[name].verification


@pytest.mark.parametrize("name", INVALID)
def test_what_cannot_work_is_invalid_with_its_cause(trials, name):
    assert trials[name].status == "invalid", trials[name].error
    assert INVALID[name][1] in trials[name].error


def test_stages_are_balanced_by_cost(trials):
    assert trials["lopsided"].metrics["parameter_bytes"] == 4 * (2 * 16 * 256 + 256 + 16)


def test_inferred_attention_stays_split_only_where_that_is_right(trials):
    assert not any("gathered" in note for note in trials["stored_heads"].notes)
    assert any("gathered before *.out" in note for note in trials["fused_heads"].notes)


def test_each_rank_holds_half_of_the_experts(trials):
    router, expert = 16 * 4 + 4, 16 * 16 + 16
    assert trials["routed_expert"].metrics["parameter_bytes"] == 4 * 2 * (router + 2 * expert)


def test_fsdp_in_bf16_gathers_half_the_bytes_and_reduces_in_fp32(trials):
    assert 2 * traffic(trials["fsdp_bf16"], "all_gather") == traffic(trials["fsdp"], "all_gather")
    assert len({traffic(trials[name], "reduce_scatter") for name in ("fsdp", "fsdp_bf16")}) == 1


def test_a_model_that_needs_fp32_weights_gets_them_with_a_note(trials):
    assert any("FSDP gathers fp32" in note for note in trials["needs_fp32"].notes)


def test_without_resharding_each_weight_is_gathered_once(trials):
    weights = 4 * trials["fsdp"].metrics["parameters"]
    assert (
        traffic(trials["fsdp_kept"], "all_gather")
        == weights
        < traffic(trials["fsdp"], "all_gather")
    )


def test_fsdp_in_a_graph_holds_and_sends_what_torchs_does(trials):
    ours, torchs = trials["fsdp_graph"], trials["fsdp"]
    assert ours.metrics["parameter_bytes"] == torchs.metrics["parameter_bytes"]
    assert traffic(ours, "all_gather") == traffic(torchs, "all_gather")


@pytest.mark.parametrize("name", ["ddp_graph", "zero1_graph"])
def test_a_graph_reduces_its_gradients_in_buckets(trials, name):
    gradients = 4 * trials[name].metrics["parameters"]
    assert traffic(trials[name], "all_reduce", "calls") > 4
    assert gradients <= traffic(trials[name], "all_reduce") <= gradients + 4


def test_the_chunked_loss_halves_the_memory_of_a_large_vocabulary(trials):
    chunked, whole = (trials[name] for name in ("chunked", "whole_logits"))
    assert chunked.metrics["peak_memory_bytes"] < 0.5 * whole.metrics["peak_memory_bytes"]
    assert chunked.metrics["model_flops_per_step"] == whole.metrics["model_flops_per_step"]
    assert chunked.losses == pytest.approx(whole.losses, rel=1e-5)


def test_fp8_really_rounds_more_than_bf16(trials):
    fp8, bf16 = (trials[name].verification["errors"]["gradient"] for name in ("fp8", "fsdp_bf16"))
    assert fp8 > 3 * bf16


def test_a_checkpoint_that_is_read_in_shards_gives_the_same_losses(trials):
    assert trials["loaded_in_shards"].status == "ok", trials["loaded_in_shards"].error
    assert trials["loaded_in_shards"].losses == trials["loaded"].losses
