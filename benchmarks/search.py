"""`tune` on a quarter of two recorded grids, beside Optuna's TPE and random search.

The search is the real one. Like the peers, it is told each configuration's recorded median. Then
it is tried on single recorded runs, drawn at random. `--record` measures the grids again.
"""

import json
import random
import sys
from dataclasses import asdict
from statistics import median

import optuna
from common import HERE, check, finish, scratch
from harness.replay import Replay, grid_of, run_campaign

import orchestrator
from orchestrator.core.spec import settings_of
from orchestrator.driver.search.tune.search import Search

SEEDS, WITHIN = 20, 0.03
GRIDS = {
    "gpt": [
        "workload=gpt",
        "batch_size=1,2,4,8,16,32",
        "capture=eager,harvest,graph,fused",
        "precision=fp32,bf16",
        "checkpointing=false,true",
    ],
    "resnet50": [
        "workload=resnet50",
        "workload.size=tiny",
        "batch_size=8,16,32,64,128,256",
        "workload.channels_last=false,true",
        "precision=fp32,bf16",
        "cpus_per_rank=1,2",
        "capture=eager,graph",
    ],
}


def swept(name):
    return [line.partition("=")[0] for line in GRIDS[name] if "," in line]


def key_of(name, config):
    settings = settings_of(config, {})
    return " ".join(f"{key}={settings[key]}" for key in swept(name))


def settings_in(key):
    return dict(pair.split("=") for pair in key.split())


def measure(name, overrides):
    with scratch() as folder:
        fixed = ["device=cpu", "verify=false", "measure.steps=15", f"output={folder}"]
        results = orchestrator.sweep(overrides + fixed)
    return {
        key_of(name, trial.config): {
            "samples": trial.metrics["samples_per_step"],
            "step_times_s": [round(r["step_time_s"], 7) for r in trial.earlier_runs or trial.runs],
        }
        for trial in sorted(results, key=lambda trial: trial.position)
    }


def rates_of(rows):
    return {key: row["samples"] / median(row["step_times_s"]) for key, row in rows.items()}


def record(name, rows):
    """Three runs cannot say which is best within 3%, so the top eight get nine more."""
    top = sorted(rows, key=rates_of(rows).get)[-8:]
    settings = [settings_in(key.lower()) for key in top]
    overrides = [line for line in GRIDS[name] if "," not in line]
    overrides += [f"{key}={','.join(one[key] for one in settings)}" for key in swept(name)]
    overrides += [f"zip=[{','.join(swept(name))}]", "measure.repeats=9"]
    for key, row in measure(name, overrides).items():
        rows[key]["step_times_s"] += row["step_times_s"]
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    (HERE / f"grids/{name}.json").write_text(f"{{\n{lines}\n}}\n")


def ours(name, rows, rates, seed, draw=median):
    cluster = Replay(lambda spec: draw(rows[key_of(name, asdict(spec))]["step_times_s"]))
    (space,) = grid_of(*GRIDS[name], f"seed={seed}", search=True).spaces
    results = run_campaign(
        cluster, lambda campaign: Search(space, campaign, len(rows) // 4, None).run()
    )
    assert len(results) == len(rows) // 4
    return rates[key_of(name, results.best.config)]


def ours_with_noise(name, rows, rates, seed):
    return ours(name, rows, rates, seed, random.Random(seed).choice)


def tpe(name, rows, rates, seed):
    pairs = [settings_in(key) for key in rows]
    levels = {key: list(dict.fromkeys(pair[key] for pair in pairs)) for key in swept(name)}
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)

    def objective(trial):
        chosen = (f"{k}={v[trial.suggest_int(k, 0, len(v) - 1)]}" for k, v in levels.items())
        return rates[" ".join(chosen)]

    study.optimize(objective, len(rows) // 4)
    return study.best_value


def at_random(name, rows, rates, seed):
    return max(random.Random(seed).sample(list(rates.values()), len(rows) // 4))


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for name in GRIDS:
        if "--record" in sys.argv:
            record(name, measure(name, GRIDS[name]))
        rows = json.loads((HERE / f"grids/{name}.json").read_text())
        rates = rates_of(rows)
        enough = (1 - WITHIN) * max(rates.values())
        print(f"{name}: {sum(r >= enough for r in rates.values())} of {len(rows)} are within 3%")
        for search in (at_random, tpe, ours_with_noise, ours):
            hits = sum(search(name, rows, rates, seed) >= enough for seed in range(SEEDS))
            print(f"      {search.__name__}: {hits} of {SEEDS} seeds find one")
        check(f"{name}: share of seeds", hits / SEEDS, at_least=0.9)
    finish()
