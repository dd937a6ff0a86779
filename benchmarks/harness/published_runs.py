"""Turns the rows of a table of published runs into the steps that `plan` makes of them."""

import csv
import math
from dataclasses import dataclass, replace

from harness.other_steps import deepened, keeping_every_second_product, step_of
from orchestrator.cluster.local import local_planner
from orchestrator.core import gpus
from orchestrator.core.errors import InvalidTrial
from orchestrator.core.hardware import Hardware, of_gpu
from orchestrator.core.spec import Spec
from orchestrator.driver.plan.step import PlannedStep
from orchestrator.driver.plan.strategy import Strategy
from orchestrator.driver.plan.traces import Traces, Unplanned
from orchestrator.driver.scheduler import Scheduler

ENGINE, MEGATRON, NANOTRON, TITAN = "TransformerEngine", "Megatron", "nanotron", "torchtitan"
# A first, a middle and a last. The middle one stands for the others.
TRACED_LAYERS = 3
# Beyond that, repeats of this source's runs differ by 16%.
MOST_TIMED_GPUS = {"ultrascale": 16}
# Two sources with one trainer are left out together.
ORIGINS = {"torchao": "torchtitan"}


def known(name, **changes):
    return replace(of_gpu(gpus.GPUS[name]), **changes)


def card(tflops, gb_per_s, multiprocessors):
    """From its maker's sheet. These ran alone, in fp32."""
    return Hardware(
        tflops={"fp32": tflops}, memory_gb_per_s=gb_per_s, multiprocessors=multiprocessors
    )


# It has 500 W of the usual 700, and a chip's clock goes about with the cube root of its power.
CAPPED_H100 = known("h100", memory=known("h100-nvl").memory, memory_gb_per_s=2400)
CAPPED_H100 = replace(
    CAPPED_H100, tflops={name: t * (500 / 700) ** (1 / 3) for name, t in CAPPED_H100.tflops.items()}
)
HARDWARE = {
    "A100": known("a100-40gb"),
    "A100-SXM-80GB": known("a100-80gb"),
    "B200": known("b200"),
    "B200-power-limited": known("b200"),
    "H100": CAPPED_H100,
    "H100-96GB-HBM2e-500W": CAPPED_H100,
    "H100-SXM-80GB": known("h100"),
    "H200": known("h200"),
    "MI300X": known("mi300x"),
    "V100-SXM2-16GB": known("v100-16gb"),
    "NVIDIA_A100-PCIE-40GB": known("a100-40gb"),
    "NVIDIA_A100_80GB_PCIe": known("a100-80gb"),
    "NVIDIA_H100_80GB_HBM3": known("h100"),
    "AMD_Instinct_MI100": card(46.1, 1229, 120),
    "AMD_Instinct_MI210": card(45.3, 1638, 104),
    "AMD_Instinct_MI250": card(45.3, 1638, 104),
    "NVIDIA_L4": card(30.3, 300, 58),
    "Tesla_P100-PCIE-16GB": card(9.3, 732, 56),
    "Tesla_P4": card(5.5, 192, 20),
    "Tesla_T4": card(8.1, 320, 40),
    "Tesla_V100-PCIE-32GB": card(14, 900, 80),
}


@dataclass
class Run:
    row: dict
    step: PlannedStep
    hardware: Hardware
    # Model FLOPs of a step, over the peak of all its GPUs.
    ideal_s: float

    @property
    def origin(self):
        return ORIGINS.get(self.row["source"], self.row["source"])

    @property
    def seconds(self):
        return float(self.row["step_time_s"]) if is_timed(self.row) else None

    @property
    def bytes(self):
        return float(self.row["memory_gib"]) * 2**30 if is_weighed(self.row) else None

    def predicted_seconds(self, constants):
        return sum(self.step.time(replace(self.hardware, constants=constants)))

    @property
    def predicted_bytes(self):
        if self.row["memory_kind"] == "peak_allocated":
            return self.step.memory["peak_memory_bytes"]
        return self.step.reserved_bytes(self.hardware)


def is_timed(row):
    is_steady = int(row["gpus"]) <= MOST_TIMED_GPUS.get(row["source"], math.inf)
    return is_steady and "input-bound" not in row["notes"]


def is_weighed(row):
    """Where the kind of memory is unstated, so is the stage that it was read on."""
    return bool(row["memory_gib"]) and (row["memory_kind"] != "unstated" or row["pp"] == "1")


def read_runs(path):
    """The runs, and why each of the other rows is left out."""
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    specs, left_out = [], []
    for row in rows:
        if not (is_timed(row) or is_weighed(row)):
            left_out.append((row, "its source's notes advise against it"))
        elif not row["micro_batch"]:
            left_out.append((row, "it states no micro-batch"))
        elif "fp8" in row["precision"] and row["tp"] != "1":
            left_out.append((row, "`plan` takes no fp8 under tensor parallelism"))
        else:
            specs.append((row, spec_of(row)))
    traces, every = Traces(), [spec for _, spec in specs]
    with local_planner(every) as cluster:
        list(Scheduler(cluster, lambda event: None).run(traces.fetching(every, scale=True)))
    runs = []
    for row, spec in specs:
        try:
            runs.append(run_of(row, spec, traces.of(spec)))
        except (Unplanned, InvalidTrial) as error:
            left_out.append((row, str(error)))
    return runs, left_out


def runtime_of(row):
    names = (ENGINE, MEGATRON, NANOTRON, TITAN, "transformers")
    return next((name for name in names if name in row["framework"]), None)


def spec_of(row):
    runtime, tensor, pipeline = runtime_of(row), int(row["tp"]), int(row["pp"])
    precision = row["precision"].partition("_")[0].replace("mxfp8", "fp8")
    split = {"tensor": tensor, "pipeline": pipeline}
    if tensor > 1:
        split |= {"vocab": True, "sequence": row["sequence_parallel"] == "true"}
    optimizer = {"_target_": "torch.optim.AdamW", "fused": True}
    if row["arch"] == "resnet":
        optimizer = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}
    return Spec(
        workload=workload_of(row, runtime),
        mode="infer" if row["mode"] == "infer" else "train",
        batch_size=int(row["micro_batch"]),
        accumulation=int(row["accumulation"] or 1),
        world_size=int(row["gpus"]),
        device="cuda",
        precision=precision,
        master_weights=precision != "fp32" and row["sharding"] != "fsdp",
        capture={"name": "compile" if row["compile"] == "true" else "eager"},
        parallel={"name": row["sharding"].replace("none", "ddp"), **split},
        checkpointing={"full": True, "selective_op": "selective"}.get(row["checkpointing"], False),
        optimizer=optimizer,
        clip_grad_norm=None if row["arch"] == "resnet" else 1.0,
    )


def workload_of(row, runtime):
    if row["arch"] == "resnet":
        target = "orchestrator.workloads.resnet50.build"
        return {"_target_": target, "size": "full", "channels_last": False}
    sizes = {key: int(row[key]) for key in ("hidden", "heads", "kv_heads", "ffn")}
    # Megatron pads it, so that each rank's share is aligned.
    multiple = 128 * int(row["tp"]) if runtime == MEGATRON else 1
    return sizes | {
        "_target_": "harness.other_runtimes.build",
        "runtime": runtime or "transformers",
        "arch": row["arch"],
        # Ranks that share a sequence count as replicas, since they average their gradients too.
        "seq_len": int(row["seq_len"]) // int(row["cp"]),
        "context": int(row["cp"]),
        "tensor": int(row["tp"]),
        "layers": TRACED_LAYERS,
        "vocab": -(-int(row["vocab"]) // multiple) * multiple,
        "tied": row["tied_embeddings"] == "true",
        "dropout": 0.0 if row["arch"] == "llama" or row["mode"] == "infer" else 0.1,
        "splits_sequence": row["sequence_parallel"] == "true" and row["tp"] != "1",
        "recomputes_attention": row["checkpointing"] == "selective_attention",
    }


def run_of(row, spec, trace):
    runtime, strategy = runtime_of(row), Strategy.of(spec)
    if row["layers"]:
        # nanotron balances its stages by cost, as we do. The others give each as many layers.
        stages = spec.degree("pipeline")
        trace = deepened(trace, int(row["layers"]), stages, is_even=runtime != NANOTRON)
    if row["mode"] == "fwd_bwd":
        trace = trace | {"update": None}
    if "fp32_grads" in row["precision"]:
        strategy = replace(strategy, gradient_size=4)
    if runtime == MEGATRON:  # it averages all gradients at once, after backward
        strategy = replace(strategy, bucket_bytes=2.0**60)
    if runtime == TITAN and not is_of_2024(row):  # it compiles its loss too
        strategy = replace(strategy, compiles_the_rest=strategy.compiles_blocks)
    if runtime == TITAN:
        trace = keeping_every_second_product(trace, row)
        strategy = replace(strategy, expands_segments=True)  # as its launch script asks
    if runtime == NANOTRON and row["dp"] != "1":
        # A copy of the weights' size: DDP's buckets, or the one tensor that its ZeRO-1 gathers
        # into. No freed activation is large enough for that, so the allocator keeps it besides.
        copy = sum(weight.elements * weight.size for weight in trace["weights"])
        trace = trace | {"buffer_bytes": copy / spec.degree("pipeline")}
        strategy = replace(strategy, broadcasts_buffers=False)
    hardware = HARDWARE[row["gpu"]]
    if row["gpu"] == "A100" and row["inter_node_gbps"]:  # vTrain's cluster, and not its lone node
        hardware = known("a100-80gb")
    if row["inter_node_gbps"]:
        hardware = replace(hardware, network_gb_per_s=float(row["inter_node_gbps"]) / 8)
    passes = 3 if strategy.trains else 1
    flops = passes * sum(trace["units"][call.unit]["forward_flops"] for call in trace["calls"])
    peak = hardware.flops(spec.precision.replace("fp8", "bf16")) * spec.degree("pipeline")
    return Run(row, step_of(trace, strategy), hardware, spec.accumulation * flops / peak)


def is_of_2024(row):
    """Of torchtitan's reports on that GPU, only the one of December 2024 gives the memory."""
    return row["gpu"] == "H100-96GB-HBM2e-500W" and bool(row["memory_gib"])
