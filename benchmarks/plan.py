"""How long `plan` takes from a cold start, and how near its memory and time are on this CPU."""

import argparse
import json
import subprocess
import sys
import time
from statistics import median

import psutil
from architectures import ARCHITECTURES
from common import check, finish, scratch

import orchestrator
from orchestrator.cluster.local import local_planner
from orchestrator.core.hardware import of_cpu
from orchestrator.core.spec import Point, Spec
from orchestrator.driver.plan.calibration import calibrated
from orchestrator.driver.plan.estimate import Target
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.scheduler import Scheduler

SHAPE = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
# Beyond their configs' defaults, and their parameters.
LARGE = {
    "Llama-3-8B": (SHAPE | {"model_type": "llama", "vocab_size": 128256}, 8_030_261_248),
    "Mixtral-8x7B": (SHAPE | {"model_type": "mixtral"}, 46_702_792_704),
}
QUESTION = ["workload.seq_len=8192", "world_size=64", "plan.gpu=h100", "global_batch=512"]
QUESTION += ["plan.tokens=1e12", "price=2.5"]
ONE_ROW = ["parallel=fsdp", "precision=bf16", "batch_size=1"]
SCOREBOARD = "llama,gpt2,bert,distilbert,t5,vit,resnet,whisper,mixtral,lora"
MODELS = {
    "mlp": ["workload=mlp", "workload.width=1024", "workload.depth=4", "batch_size=256"],
    "gpt": ["workload=gpt", "workload.width=256", "workload.seq_len=128", "workload.layers=4"],
    "resnet50": ["workload=resnet50", "batch_size=4"],
}


def cold_plan(folder, words):
    """Its rows, its seconds, and the GB that its processes held together."""
    command = [sys.executable, "-m", "orchestrator", "plan", "workload=hf", *QUESTION, *words]
    command += [f"workload.name={folder}", f"output={folder}", "--format=json"]
    start, peak = time.perf_counter(), 0
    planner = psutil.Popen([*command, f"--out={folder}/rows"], stderr=subprocess.DEVNULL)
    while planner.poll() is None:
        try:
            processes = [planner, *planner.children(True)]
            peak = max(peak, sum(each.memory_info().rss for each in processes))
        except psutil.Error:
            continue
        time.sleep(0.2)
    return json.loads((folder / "rows").read_text()), time.perf_counter() - start, peak / 1e9


def speed(folder):
    for name, (config, parameters) in LARGE.items():
        (folder / "config.json").write_text(json.dumps(config))
        (row,), seconds, _ = cold_plan(folder, ONE_ROW)
        assert row["metrics"]["parameters"] == parameters
        check(f"{name}: seconds for one row", seconds, at_most=10)
        (best, *_), seconds, held = cold_plan(folder, ["--search"])
        print(f"      {best['metrics']['predicted_days']:.1f} days: {best['config']['parallel']}")
        check(f"{name}: seconds for --search", seconds, at_most=60)
        check(f"{name}: GB resident, summed over processes", held, at_most=4)


def memory(folder):
    for name, own in MODELS.items():
        overrides = [*own, "measure.warmup=1", "measure.steps=1", "measure.repeats=1"]
        overrides += [f"output={folder}/out"]
        planned = orchestrator.plan(overrides, quiet=True)[0].metrics["peak_memory_bytes"]
        measured = orchestrator.run(overrides, quiet=True).metrics["peak_memory_bytes"]
        check(f"{name}: planned / measured memory", planned / measured, at_least=0.9, at_most=1.1)


def architecture(case):
    return ARCHITECTURES[case]()


def calibration(folder):
    """Each model is predicted by a calibration on the other nine."""
    overrides = ["workload=custom", "workload._target_=plan.architecture", "batch_size=2,32"]
    overrides += [f"+workload.case={SCOREBOARD}", "device=cpu", "verify=false", "measure.steps=20"]
    rows = orchestrator.sweep([*overrides, "measure.repeats=3", f"output={folder}/ten"], quiet=True)
    specs, errors = [Spec.from_config(row.config) for row in rows], []
    with local_planner(specs) as cluster:
        (machine,) = cluster.machines
        usual = Target(None, of_cpu(machine["memory_bytes"], machine["cores"]), has_gpus=False)
        planner = Planner(Scheduler(cluster, lambda event: None).run, lambda text: None, usual)
        for name in SCOREBOARD.split(","):
            own = [row for row in rows if row.config["workload"]["case"] == name]
            planner.target = usual
            planner.target = calibrated(planner, [row for row in rows if row not in own], "ten")
            planned = planner.rows([Point(Spec.from_config(row.config), {}) for row in own])
            for plan, row in zip(planned, own, strict=True):
                errors.append(
                    plan.metrics["predicted_step_time_s"] / row.metrics["step_time_s"] - 1
                )
                print(f"      {name}, batch {row.config['batch_size']}: {errors[-1]:+.0%}")
    check("median error of a calibrated step time", median(map(abs, errors)), at_most=0.15)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, calibration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts)
    chosen = parser.parse_args().part
    with scratch() as folder:
        for name in [chosen] if chosen else parts:
            parts[name](folder)
    finish()
