"""Every layout against one process, on real gloo ranks."""

import pytest
import transformers
from helpers import model, run_cases, some_slow, wanted

COLUMN, ROW = ["tensor", None], [None, "tensor"]
MLP_RULES = [{"match": "*.up.weight", "spec": COLUMN}, {"match": "*.down.weight", "spec": ROW}]
ALL_RULES = [
    *MLP_RULES,
    {"match": "*.qkv.*", "spec": ["tensor"]},
    {"match": "*.out.weight", "spec": ROW},
    {"match": "*.norm.weight", "spec": ["tensor"]},
]
WORKLOADS = {
    "gpt": "gpt",
    "meta": ("gpt", {"meta": True}),
    "deep": ("gpt", {"layers": 5}),
    "bert": ("bert", {"size": "tiny", "seq_len": 16}),
    "llama": ("hf", {"name": "llama", "pretrained": False, "seq_len": 8}),
    **{
        name: model(f"split.{name}")
        for name in ("sequential", "residual", "transformer", "self_sharded")
    },
}


def case(world_size, kind="ddp", on="gpt", more=(), **parallel):
    return {
        "workload": WORKLOADS[on],
        "world_size": world_size,
        "parallel": (kind, parallel),
        "batch_size": 2,
        "clip_grad_norm": 0.5,
        **dict(more),
    }


def micro(count):
    return {"accumulation": count}


HARVEST, COMPILE = {"capture": "harvest"}, {"capture": "compile"}
RECOMPUTE = {"checkpointing": True}
LAYOUTS = {
    "ddp": case(2, bucket_mb=0.05),
    "zero1": case(2, "zero1"),
    "fsdp": case(2, "fsdp", more=micro(2)),
    "fsdp4": case(4, "fsdp", more=RECOMPUTE),
    "hybrid": case(4, "fsdp", shard=2),
    "tensor": case(2, tensor=2),
    "tensor4": case(4, tensor=4, sequence=True, vocab=True, more=RECOMPUTE),
    "context": case(2, context=2),
    "gpipe": case(2, pipeline=2, schedule="gpipe", more=micro(4)),
    "one_micro_batch": case(2, pipeline=2),
    "four_stages": case(4, on="deep", pipeline=4, more=micro(6) | RECOMPUTE),
    "ddp_tensor": case(4, tensor=2),
    "zero1_pipeline": case(4, "zero1", pipeline=2, more=micro(2) | HARVEST),
    "fsdp_context": case(4, "fsdp", context=2, more=HARVEST),
    "tensor_context": case(4, tensor=2, context=2, sequence=True, more=HARVEST),
    "three_d": case(8, "fsdp", on="meta", tensor=2, pipeline=2, more=micro(2)),
    "bert": case(4, on="bert", tensor=2, pipeline=2, vocab=True, more=micro(2)),
    "llama_tensor": case(2, on="llama", tensor=2, sequence=True),
    "llama_pipeline": case(4, on="llama", pipeline=2, context=2, more=micro(2)),
    "sequential": case(2, on="sequential", pipeline=2, more=micro(3)),
    "residual": case(4, "fsdp", on="residual", pipeline=2, more=micro(2)),
    "mlp_rules": case(2, on="transformer", tensor=2, rules=MLP_RULES),
    "all_rules": case(2, "fsdp", on="transformer", tensor=2, rules=ALL_RULES),
    "self_sharded": case(2, on="self_sharded", tensor=2),
    "infer": case(4, tensor=2, pipeline=2, more=micro(2) | {"mode": "infer"}),
}
COARSE = {
    "compressed": case(2, compress="bf16"),
    "fp16": case(2, "fsdp", on="sequential", more={"precision": "fp16"}),
    "bf16": case(4, tensor=2, pipeline=2, more={"precision": "bf16"}),
}
SLOW = {"tensor4", "four_stages", "zero1_pipeline", "fsdp_context", "tensor_context", "three_d"}
SLOW |= {"bert", "llama_tensor", "llama_pipeline", "residual", "infer", "bf16"}
SLOW |= {f"alone_{name}" for name in ("deep", "meta", "bert", "llama", "residual", "infer")}
INVALID = {
    "degrees": (case(4, tensor=3), "parallel.tensor=3 does not divide world_size=4"),
    "heads": (
        case(3, tensor=3),
        "parallel.tensor=3 and parallel.context=1 do not divide the model's 4 heads",
    ),
    "dimension": (
        case(3, on="transformer", tensor=3, rules=MLP_RULES),
        "tensor=3 does not divide dimension 0 of (32, 16)",
    ),
    "no_match": (
        case(2, tensor=2, rules=[{"match": "blocks.*.upp.weight", "spec": COLUMN}]),
        "'blocks.*.upp.weight' matches no parameter",
    ),
    "axis": (
        case(2, tensor=2, rules=[{"match": "*.up.weight", "spec": ["tenser"]}]),
        "unknown axis 'tenser'; did you mean 'tensor'",
    ),
    "no_rules": (case(2, on="residual", tensor=2), "needs parallel.rules"),
    "stages": (case(3, pipeline=3), "parallel.pipeline=3, but the model has 2 blocks"),
    "shard": (case(4, "fsdp", shard=3), "parallel.shard=3 does not divide the 4"),
    "graph": (
        case(2, pipeline=2, more={"capture": "graph"}),
        "capture=graph cannot take parallel.pipeline=2",
    ),
    "no_attention": (case(2, on="residual", context=2), "parallel.context=2"),
}


@pytest.fixture(scope="module")
def llama(module_folder):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2).save_pretrained(
        "llama"
    )


@pytest.fixture(scope="module")
def trials(llama, request):
    alone = {f"alone_{name}": case(1, on=name) for name in WORKLOADS}
    alone["alone_infer"] = case(1, more={"mode": "infer"})
    invalid = {name: settings for name, (settings, _) in INVALID.items()}
    cases = wanted(request, LAYOUTS | COARSE | invalid | alone, SLOW)
    return run_cases(cases, "ray.num_cpus=8", "timeout=120")


@pytest.fixture(scope="module")
def plans(llama):
    return run_cases(LAYOUTS | COARSE, plan=True)


def assert_like_one_process(trial):
    assert (trial.status, trial.verified) == ("ok", True), trial.error or trial.notes
    errors = trial.verification["errors"]
    assert max(errors.get(kind, 0) for kind in ("loss", "gradient", "gradient norm")) < 1e-5


@pytest.mark.parametrize("name", some_slow(LAYOUTS, SLOW))
def test_losses_gradients_and_flops_are_those_of_one_process(trials, name):
    assert_like_one_process(trials[name])
    (on,) = [key for key, workload in WORKLOADS.items() if workload == LAYOUTS[name]["workload"]]
    alone, metrics = (
        trials["alone_infer" if name == "infer" else f"alone_{on}"].metrics,
        trials[name].metrics,
    )
    micro_batches = metrics["samples_per_step"] // 2
    assert metrics["model_flops_per_step"] == micro_batches * alone["model_flops_per_step"]
    assert metrics["parameters"] == alone["parameters"]


@pytest.mark.parametrize("name", some_slow(COARSE, SLOW))
def test_low_precision_layouts_are_verified(trials, name):
    assert trials[name].verified, trials[name].error or trials[name].notes


@pytest.mark.parametrize("name", INVALID)
def test_an_illegal_layout_is_invalid_with_its_key_and_numbers(trials, name):
    assert trials[name].status == "invalid", trials[name].error
    assert INVALID[name][1] in trials[name].error


@pytest.mark.parametrize(
    ("name", "samples"), some_slow([("tensor", 2), ("ddp_tensor", 4), ("three_d", 8)], SLOW)
)
def test_samples_are_counted_per_replica(trials, name, samples):
    assert trials[name].metrics["samples_per_step"] == samples


def test_outputs_stay_split_only_where_that_is_right(trials):
    def notes(name):
        return [note for note in trials[name].notes if "gathered" in note]

    assert notes("mlp_rules") == []
    assert len(notes("all_rules")) == 1
    assert ".out" in notes("all_rules")[0]


def test_collectives_are_counted(trials):
    gradients = 4 * trials["ddp"].metrics["parameters"]
    all_reduce = trials["ddp"].metrics["collectives"]["all_reduce"]
    assert (all_reduce["bytes"], all_reduce["sent_bytes"]) == (gradients, gradients)
    assert all_reduce["calls"] > 3
    assert trials["compressed"].metrics["collectives"]["all_reduce"]["bytes"] == gradients // 2
    # Two layers, each with two sums forward and two backward, and one for the norm.
    activation = 4 * 2 * 32 * 64
    assert trials["tensor"].metrics["collectives"] == {
        "all_reduce": {"calls": 9, "bytes": 8 * activation + 4, "sent_bytes": 8 * activation + 4}
    }
    assert trials["gpipe"].metrics["collectives"]["send"]["bytes"] == 4 * activation


def test_sharding_divides_memory(trials):
    def held(name, *parts):
        return sum(trials[name].metrics[f"{part}_bytes"] for part in parts)

    both = ("parameter", "optimizer")
    assert held("fsdp4", *both) / held("ddp", *both) == pytest.approx(0.25, abs=0.01)
    assert held("hybrid", *both) / held("ddp", *both) == pytest.approx(0.5, abs=0.01)
    assert held("zero1", "optimizer") / held("ddp", "optimizer") == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    "name", [name for name in LAYOUTS | COARSE if name not in ("all_rules", "residual", "fp16")]
)
@pytest.mark.slow
def test_planned_traffic_and_flops_are_the_measured_ones(trials, plans, name):
    assert plans[name].status == "ok", plans[name].error
    planned, measured = plans[name].metrics, trials[name].metrics
    assert planned["executed_flops_per_step"] == measured["executed_flops_per_step"]
    expected = {kind: totals["bytes"] for kind, totals in measured["collectives"].items()}
    if name == "llama_pipeline":
        # On fake tensors, transformers repeats the keys and values for all the query heads.
        expected["all_to_all"] = expected["all_to_all"] * 4 // 3
    assert {kind: totals["bytes"] for kind, totals in planned["collectives"].items()} == expected


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_compile_harvest_and_checkpointing_work_with_each_layout(llama):
    layouts = {
        "zero1": {"kind": "zero1"},
        "fsdp": {"kind": "fsdp"},
        "tensor": {"tensor": 2, "sequence": True, "vocab": True},
        "context": {"context": 2},
        "pipeline": {"pipeline": 2},
    }
    cases = {
        f"{name}_{mode['capture']}": case(2, **layout, more=mode | RECOMPUTE | micro(2))
        for name, layout in layouts.items()
        for mode in (HARVEST, COMPILE)
    }
    for trial in run_cases(cases, "ray.num_cpus=2").values():
        assert_like_one_process(trial)
