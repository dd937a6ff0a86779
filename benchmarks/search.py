"""`tune` on an eighth of five recorded grids, beside Optuna's TPE and random search.

The search is the real one, with real traces. Like the peers, it is told single recorded runs, drawn
at random. Nothing in `tune` was chosen on the last grid. `--record NAME` measures a grid again.
"""

import json
import random
import sys
from dataclasses import asdict
from functools import partial
from statistics import median

import optuna
from common import HERE, check, finish, scratch
from harness.replay import Replay, grid_of, real_traces, run_campaign

import orchestrator
from orchestrator.core.settings import settings_of
from orchestrator.driver.search.tune.search import Search

SEEDS, WITHIN, PART = 20, 0.03, 8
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
    "bert": [
        "workload=bert",
        "workload.size=tiny",
        "batch_size=2,8,16,32",
        "capture=eager,harvest,graph",
        "precision=fp32,bf16",
        "checkpointing=false,true",
        "cpus_per_rank=1,2",
    ],
    "wide_deep": [
        "workload=wide_deep",
        "workload.size=tiny",
        "batch_size=16,64,256,1024,2048,4096",
        "capture=eager,harvest,graph,fused",
        "precision=fp32,bf16",
        "cpus_per_rank=1,2",
    ],
    "mnist_cnn": [
        "workload=mnist_cnn",
        "workload.size=tiny",
        "batch_size=4,16,64,128,256,512",
        "capture=eager,harvest,graph,fused",
        "precision=fp32,bf16",
        "cpus_per_rank=1,2",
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
        fixed = [
            "device=cpu",
            "verify=false",
            "measure.steps=15",
            "measure.budget_seconds=0",
            f"output={folder}",
        ]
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


def ours(name, rows, rates, seed, traced=None, overrides=(), runs=None):
    draw = random.Random(seed).choice
    cluster = Replay(
        lambda spec: draw(rows[key_of(name, asdict(spec))]["step_times_s"]),
        planned=traced,
        lacks_bf16=True,  # as the machine on which the grids were recorded
    )
    (space,) = grid_of(*GRIDS[name], f"seed={seed}", *overrides, search=True).spaces
    results = run_campaign(
        cluster, lambda campaign: Search(space, campaign, len(rows) // PART, None).run()
    )
    assert len(results) == len(rows) // PART
    if runs is not None:
        runs.append(len(cluster.history))
    return rates[key_of(name, results.best.config)]


def tpe(name, rows, rates, seed):
    pairs = [settings_in(key) for key in rows]
    levels = {key: list(dict.fromkeys(pair[key] for pair in pairs)) for key in swept(name)}
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)

    draw, tried = random.Random(seed).choice, []

    def objective(trial):
        chosen = (f"{k}={v[trial.suggest_int(k, 0, len(v) - 1)]}" for k, v in levels.items())
        tried.append(key := " ".join(chosen))
        return rows[key]["samples"] / draw(rows[key]["step_times_s"])

    study.optimize(objective, len(rows) // PART)
    # The peers get the benefit of the doubt: the best that they tried, even if they missed it.
    return max(map(rates.get, tried))


def at_random(name, rows, rates, seed):
    return max(random.Random(seed).sample(list(rates.values()), len(rows) // PART))


def compare(name, traced):
    rows = json.loads((HERE / f"grids/{name}.json").read_text())
    rates = rates_of(rows)
    enough = (1 - WITHIN) * max(rates.values())
    print(f"{name}: {sum(r >= enough for r in rates.values())} of {len(rows)} are within 3%")
    runs = []
    searches = {
        "random": at_random,
        "TPE": tpe,
        "tune without its plan": ours,
        "tune with measure.repeats=3": partial(
            ours, traced=traced, overrides=["measure.repeats=3"]
        ),
        "tune": partial(ours, traced=traced, runs=runs),
    }
    for title, search in searches.items():
        hits = sum(search(name, rows, rates, seed) >= enough for seed in range(SEEDS))
        print(f"      {title}: {hits} of {SEEDS} seeds end at one")
    print(f"      it makes {median(runs):.0f} runs, since replayed ones use up no time")
    check(f"{name}: share of seeds", hits / SEEDS, at_least=0.9)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    names = [name for name in GRIDS if name in sys.argv] or GRIDS
    for name in names if "--record" in sys.argv else ():
        record(name, measure(name, GRIDS[name]))
    with real_traces() as traced:
        for name in names:
            compare(name, traced)
    finish()
