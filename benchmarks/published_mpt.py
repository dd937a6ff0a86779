"""`plan` as it ships, on runs that had no part in its making: MosaicML's MPT throughput tables.

python benchmarks/published_mpt.py README.md, of llm-foundry's scripts/train/benchmarking. Each row
is planned as our own `gpt` under FSDP, through the public call.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

from common import check, finish, scratch

import orchestrator
from orchestrator.core.settings import settings_of

# Layers, width and heads.
SHAPES = {
    "125m": (12, 768, 12),
    "350m": (24, 1024, 16),
    "760m": (24, 1536, 12),
    "1b": (24, 2048, 16),
    "3b": (32, 2560, 20),
    "7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "30b": (48, 7168, 56),
    "70b": (80, 8192, 64),
}
FIXED = ["workload=gpt", "workload.vocab=50368", "parallel=fsdp", "precision=bf16"]
# The longer ones are few, and each length costs a trace.
LENGTHS = ("2048", "8192")


def rows_of(text):
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.strip("| ").split("|")]
        if cells[0] == "Model":
            names = cells
        elif cells[0] in SHAPES:
            yield dict(zip(names, cells, strict=True))


def keys_of(row):
    sizes = zip(("layers", "width", "heads"), SHAPES[row["Model"]], strict=True)
    return {f"workload.{key}": value for key, value in sizes} | {
        "workload.seq_len": int(row["SeqLen (T)"]),
        "world_size": int(row["# GPUs"]),
        "batch_size": int(row["MicroBatchSize"]),
        "accumulation": int(row["GradAccum"]),
        "checkpointing": row["Activation Checkpointing"] == "True",
    }


def errors_on(gpu, rows):
    each = [keys_of(row) for row in rows]
    zipped = [f"{key}={','.join(str(one[key]) for one in each)}" for key in each[0]]
    overrides = [*FIXED, *zipped, f"zip=[{','.join(each[0])}]", f"plan.gpu={gpu}"]
    planned = orchestrator.plan(overrides, quiet=True)
    found = [(settings_of(trial.config, {}), trial.metrics) for trial in planned]
    for row, own in zip(rows, each, strict=True):
        metrics = next(metrics for whole, metrics in found if own.items() <= whole.items())
        yield int(row["Throughput (T/s)"]) / metrics["predicted_tokens_per_s"] - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", metavar="README.md", type=Path)
    by_gpu, every = defaultdict(list), []
    for row in rows_of(parser.parse_args().table.read_text("utf-8")):
        if row["Precision"].endswith("bf16") and row["SeqLen (T)"] in LENGTHS:
            by_gpu[row["GPU"].replace("h100_80gb", "h100").replace("_", "-")].append(row)
    with scratch():
        for gpu, rows in by_gpu.items():
            every += (errors := list(errors_on(gpu, rows)))
            size, sign = median(map(abs, errors)), median(errors)
            print(f"      {gpu}, {len(errors)} runs: {size:.1%} ({sign:+.0%})", flush=True)
    check("step time, median", median(map(abs, every)), at_most=0.12)
    finish()
