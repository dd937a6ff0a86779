"""`build_step` under plain torchrun, against the rows of a sweep and against plain PyTorch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import model, run_cases, some_slow, wanted
from models import own_loop
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.harness.ray_nodes import free_port
from orchestrator.runtime.backend import seeds

LLAMA = ("hf", {"name": "llama", "pretrained": False, "seq_len": 8})
STEM = model("own_loop.stem")
GATHERED = [
    {"match": "*.up.weight", "spec": ["tensor"]},
    {"match": "*_norm.weight", "spec": ["tensor"]},
]


def case(kind="ddp", world_size=2, on=None, more=(), **parallel):
    """Every layout has the same four micro-batches in a step."""
    return {
        "workload": on,
        "world_size": world_size,
        "parallel": (kind, parallel),
        "batch_size": 2,
        "global_batch": 8,
        "clip_grad_norm": 0.5,
        "optimizer": {"lr": 0.01},
        "schedule": ("exponential", {"gamma": 0.7}),
        "verify": False,
        **dict(more),
    }


# Each resumes from the checkpoint of the one before it.
CHAIN = {
    "ddp": case(),
    "zero1": case("zero1", more={"capture": "harvest"}),
    "fsdp": case("fsdp", more={"checkpointing": True}),
    "tensor": case(tensor=2, vocab=True, sequence=True),
    "pipeline": case(pipeline=2),
    "context": case(context=2, more={"checkpointing": True}),
    "graph": case(more={"capture": "graph"}),
}
# Its rows divide evenly over two ranks, but not over four.
ODD = ("gpt", {"width": 6, "heads": 2})
MIXTURE = model("unruly.mixture", dropout=0.0)
PAIRS = {
    "fsdp_tensor": case("fsdp", 4, ODD, tensor=2, more={"capture": "harvest"}),
    "zero1_pipeline": case("zero1", 4, ODD, pipeline=2),
    "odd": case("fsdp", on=ODD),
    "stem_pipeline": case(on=STEM, pipeline=2),
    "stem_tensor": case(on=STEM, tensor=2, rules=GATHERED),
    "odd_graph": case("fsdp", 4, ODD, tensor=2, more={"capture": "graph"}),
    "experts": case(on=MIXTURE, expert=2),
    "experts_fsdp": case("fsdp", on=MIXTURE),
    "masters": case(
        "zero1", 4, ODD, pipeline=2, more={"precision": "bf16", "master_weights": True}
    ),
    "dropout": case(on=("gpt", {"dropout": 0.2})),
    "dropout_fsdp": case("fsdp", on=("gpt", {"dropout": 0.2})),
}
OTHERS = {
    "stem_context": case(on=STEM, context=2, find_unused=True),
    "self_sharded": case(on=model("split.self_sharded"), tensor=2),
    "fp16": case(on=model("split.sequential"), pipeline=2, more={"precision": "fp16"}),
}
CASES = CHAIN | PAIRS | OTHERS
SLOW = {*PAIRS, *OTHERS}
RESUMED = [*zip(list(CHAIN)[1:], CHAIN, strict=False), ("odd", "fsdp_tensor")]
RESUMED += [("fsdp_tensor", "zero1_pipeline"), ("zero1_pipeline", "fsdp_tensor")]
RESUMED += [("stem_tensor", "stem_pipeline"), ("stem_pipeline", "stem_tensor")]
RESUMED += [("dropout_fsdp", "dropout"), ("fp16", "fp16"), ("masters", "masters")]
RESUMED += [("odd", "odd_graph"), ("odd_graph", "zero1_pipeline")]
RESUMED += [("experts", "experts_fsdp"), ("experts_fsdp", "experts")]


@pytest.fixture(
    scope="module",
    params=["gpt", pytest.param(LLAMA, marks=pytest.mark.slow)],
    ids=["gpt", "llama"],
)
def rows(module_folder, request):
    """The parameter is the model of the cases that name none."""
    shutil.rmtree("rows", ignore_errors=True)
    sizes = {"vocab_size": 62, "hidden_size": 16, "intermediate_size": 30, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    transformers.LlamaConfig(**sizes, **heads).save_pretrained("llama")
    cases = {
        name: settings | {"workload": settings["workload"] or request.param}
        for name, settings in wanted(request, CASES, SLOW).items()
    }
    for settings in cases.values():
        degrees = [
            settings["parallel"][1].get(axis, 1)
            for axis in ("tensor", "pipeline", "context", "expert")
        ]
        settings["accumulation"] = 4 * max(degrees) // settings["world_size"]
    return run_cases(cases, "ray.num_cpus=4", "timeout=120", "output=rows")


def torchrun(ranks, jobs):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*command, "own_loop.py", "rows", json.dumps(jobs)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    by_rank = [json.loads(Path(f"found{rank}.json").read_text()) for rank in range(ranks)]
    return {job: [found[job] for found in by_rank] for job in by_rank[0]}


@pytest.fixture(scope="module")
def found(rows):
    """By job, each rank's losses."""
    jobs = [("start", name, name) for name in CASES] + [("resume", *pair) for pair in RESUMED]
    jobs.append(("keep_attention", "stem_context", ""))
    jobs = [job for job in jobs if job[1] in rows]
    on_four = [job for job in jobs if CASES[job[1]]["world_size"] == 4]
    on_two = [job for job in jobs if job not in on_four]
    return (torchrun(4, on_four) if on_four else {}) | torchrun(2, on_two)


def mean_losses(by_rank):
    assert not isinstance(by_rank[0], str), by_rank[0]
    return [fmean(step) for step in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("name", some_slow(CASES, SLOW))
def test_it_gives_the_rows_losses(rows, found, name):
    assert rows[name].status == "ok", rows[name].error
    assert mean_losses(found[f"start {name} {name}"]) == pytest.approx(
        rows[name].losses[:5], rel=1e-6
    )


@pytest.mark.parametrize(("name", "saved"), some_slow(RESUMED, SLOW))
def test_training_resumes_in_another_layout(rows, found, name, saved):
    resumed = mean_losses(found[f"resume {name} {saved}"])
    assert resumed == pytest.approx(rows[saved].losses[own_loop.BEFORE : 5], rel=1e-5)


def plain_steps(workload, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        total = 0.0
        for index in range(4):
            batch = workload.batch(2, torch.Generator().manual_seed(seeds.derive(0, step, index)))
            (loss := workload.loss(workload.model, batch) / 4).backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(workload.model.parameters(), 0.5)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.7
        yield total


def plain_training(trial):
    torch.manual_seed(0)
    workload = (
        own_loop.stem() if trial.choices["workload"] == "custom" else own_loop.builder_of(trial)()
    )
    return workload, torch.optim.AdamW(workload.model.train().parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "name",
    some_slow([*CHAIN, "fsdp_tensor", "zero1_pipeline", "stem_pipeline", "stem_tensor"], SLOW),
)
def test_a_plain_model_and_optimizer_go_on_from_a_checkpoint(rows, found, name):
    expected, optimizer = plain_training(rows[name])
    list(plain_steps(expected, optimizer, range(own_loop.BEFORE)))
    workload, loaded = plain_training(rows[name])
    state = dict(zip(("model", "optimizer"), get_state_dict(workload.model, loaded), strict=True))
    dcp.load(state, checkpoint_id=f"saved/{name}")
    set_state_dict(
        workload.model, loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    # Adam magnifies rounding where a gradient is nearly zero. A step moves a weight by 1e-2.
    torch.testing.assert_close(
        workload.model.state_dict(), expected.model.state_dict(), atol=5e-4, rtol=0
    )
    losses = list(plain_steps(workload, loaded, range(own_loop.BEFORE, 5)))
    assert losses == pytest.approx(rows[name].losses[own_loop.BEFORE : 5], rel=1e-5)


@pytest.mark.slow
def test_attention_that_cannot_be_split_is_refused(found):
    for message in found["keep_attention stem_context "]:
        assert "cannot reach a call of scaled_dot_product_attention" in message
