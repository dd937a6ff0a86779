"""What a report says first, and that all of it can be read."""

import re
import subprocess
from dataclasses import replace
from itertools import product

import pytest
from helpers import ROOT, measured, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

import orchestrator
from orchestrator import Results
from orchestrator.cli import main
from orchestrator.core.study import Study
from orchestrator.report import charts, formats
from orchestrator.report.snippet import shell_line
from orchestrator.report.subject import hardware_of, model_of
from orchestrator.report.variants import Variants

GPT = {"_target_": "orchestrator.workloads.gpt.build", "size": "124m"}
H100S = {"machines": [{"gpu": "NVIDIA H100", "gpu_ids": [0, 1, 2, 3]}] * 2}


def row(position, seconds, spread=1.01, samples=8, **config):
    """A verified row of three runs, whose median step takes `seconds`."""
    config = {"workload": GPT, "mode": "train", "verify": True} | config
    times = (seconds / spread, seconds, seconds * spread)
    trial = measured(str(position), *times, samples=samples, **config)
    return replace(trial, position=position, verified=True, environment=H100S)


def grid():
    """Compiling halves the step, and bf16 takes a further fifth off."""
    choices = product({"eager": 1, "fused": 0.5}.items(), {"fp32": 1, "bf16": 0.8}.items())
    return [
        row(position, a * b, capture={"name": capture}, precision=precision)
        for position, ((capture, a), (precision, b)) in enumerate(choices)
    ]


def test_the_sentence_has_the_model_the_hardware_the_change_the_gain_and_the_standing():
    document = formats.document_of(Results(grid()))
    # Two sides of three runs with a spread of 1%: t(4) x 0.00995 x sqrt(2 / 3) is 2.26%.
    assert document.sentence == (
        "For gpt 124m on 8 x H100 in 2 nodes, set capture=fused precision=bf16: it is 2.50x as "
        "fast as the baseline (95% interval 2.44x to 2.56x), and it is verified against eager fp32."
    )
    assert [(one.setting, one.instead_of, one.factor.value) for one in document.effects] == [
        ("capture=fused", "capture=eager", pytest.approx(2)),
        ("precision=bf16", "precision=fp32", pytest.approx(1.25)),
    ]
    assert document.warnings == [
        "This changes the training, so check that it learns: precision=bf16."
    ]


@pytest.mark.parametrize(("seconds", "advice"), [(0.5, "set"), (2, "keep the baseline,")])
def test_the_sentence_spells_out_a_value_that_the_table_abbreviates(seconds, advice):
    names = [f"someone/distilbert-base-uncased-finetuned-{data}" for data in ("sst-2", "squad")]
    rows = [row(0, 1, labels={"model": names[0]}), row(1, seconds, labels={"model": names[1]})]
    assert f"{advice} model={names[seconds < 1]}:" in formats.document_of(Results(rows)).sentence


@pytest.mark.parametrize(
    ("seconds", "spread", "words"),
    [
        (2.0, 1.01, "keep the baseline, precision=fp32: nothing tried beats its 8 samples/s"),
        (0.95, 1.2, "no change is clearly better: precision=bf16 is 1.05x as fast"),
    ],
)
def test_no_change_is_advised_without_a_clear_gain(seconds, spread, words):
    rows = [row(0, 1.0, precision="fp32"), row(1, seconds, spread, precision="bf16")]
    assert words in formats.document_of(Results(rows)).sentence


def test_a_larger_global_batch_is_warned_of_and_the_best_without_it_is_named():
    rows = [
        row(0, 1.0, batch_size=8, checkpointing=True),
        row(1, 0.8, batch_size=8, checkpointing=False),
        row(2, 1.0, samples=32, batch_size=32, checkpointing=True),
    ]
    document = formats.document_of(Results(rows))
    assert document.warnings[0].endswith("a global batch of 32, not 8.")
    assert any("global batch, the best is #2: 1.25x" in line for line in document.details)


def test_only_the_notes_of_the_winner_and_the_baseline_stand_beside_the_answer():
    rows = [replace(trial, notes=[f"note {trial.position}"]) for trial in grid()]
    document = formats.document_of(Results(rows))
    assert document.warnings[1:] == ["#1 note 3", "#4 note 0"]
    assert document.notes == ["#2 note 2", "#3 note 1"]


def test_a_row_that_was_cut_short_says_so():
    rows = [row(0, 1.0, seed=0), replace(row(1, 0.9, seed=1), stage="cut", verified=None)]
    assert [cells[2] for cells in formats.document_of(Results(rows)).table.rows[1:]] == [
        "ok ✓",
        "ok (cut)",
    ]


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        ({"_target_": "my_model.build"}, "my_model.build"),
        ({"_target_": "orchestrator.workloads.hf.build", "name": "/data/llama-7b/"}, "llama-7b"),
        ({"_target_": "orchestrator.workloads.hf.build", "name": "org/model"}, "org/model"),
        ({"_target_": "orchestrator.core.program.Program", "command": "python -m a.b"}, "a.b"),
        (
            {"_target_": "orchestrator.core.program.Program", "command": ["torchrun", "x/go.py"]},
            "go.py",
        ),
    ],
)
def test_the_model_is_named(workload, name):
    assert model_of(row(0, 1.0, workload=workload)) == name


def test_a_processor_is_named_without_its_trade_marks():
    machine = {"cpu": "Intel(R) Xeon(R) Gold 6148 CPU @ 2.40GHz", "cores": 40}
    trial = replace(row(0, 1.0), environment={"machines": [machine]})
    assert hardware_of(trial) == "one 40-core Intel Xeon Gold 6148 CPU"


def test_names_say_only_what_differs_from_the_baseline():
    base = {"capture": "eager", "world_size": 1, "parallel.tensor": 1, "checkpointing": False}
    changes = [{}, {"capture": "fused"}, {"world_size": 8, "parallel.tensor": 2}]
    variants = Variants([base | one for one in [*changes, {"checkpointing": True}]], baseline=0)
    names = list(map(variants.name, range(4)))
    assert names == ["baseline", "fused", "8 ranks, TP 2", "checkpointing"]


WORDS = st.text("ab/._-=模", min_size=1, max_size=70)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(WORDS, min_size=6, max_size=6), min_size=2, max_size=5), st.integers(1, 6))
def test_a_terminal_table_fits_100_columns_and_loses_no_figure(values, keys):
    (original, *_) = orchestrator.load(ROOT / "tests/stored/format-1")
    trials = [
        replace(
            original,
            id=str(number),
            config=original.config | {"labels": {f"key{k}": texts[k] for k in range(keys)}},
            profile={},
        )
        for number, texts in enumerate(values)
    ]
    results = Results(trials)
    text = formats.as_table(results)
    tables = [part for part in text.split("\n\n") if "───" in part]
    assert max(cell_len(line) for table in tables for line in table.splitlines()) <= 100
    figures = [c for c in formats.document_of(results).table.columns if c.role != "setting"]
    assert [cell for c in figures for cell in (c.title, *c.cells) if cell not in text] == []


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text("a '\"$`\\!*;~\n", max_size=6), min_size=1, max_size=6))
def test_a_printed_command_gives_a_shell_its_words_back(words):
    line = f"printf '%s\\0' {shell_line(words)}"
    assert subprocess.check_output(["sh", "-c", line], text=True).split("\0")[:-1] == words


def test_a_captured_winner_has_a_roofline_with_no_profile():
    best = orchestrator.load(ROOT / "tests/stored/format-1").best
    config = best.config | {"capture": {"name": "fused"}}
    results = Results([replace(best, config=config, capture_used="fused", profile={})])
    (chart,) = [one for one in formats.document_of(results).charts() if one.id == "roofline"]
    roof, step = chart.traces
    metrics, ranks = best.metrics, config["world_size"]
    rate = metrics["executed_flops_per_step"] / metrics["step_time_s"] / ranks
    assert step["y"] == [pytest.approx(rate)]
    assert max(roof["y"]) == pytest.approx(metrics["peak_flops"] / ranks)


def test_points_that_lie_together_get_one_label():
    places = {"#1": (100, 10), "#2": (101, 9.9), "#3": (100, 5), "#4": (50, 9.9)}
    (plot,) = charts.speed_against_memory([(n, n, *at) for n, at in places.items()], "samples/s")
    assert sorted(filter(None, plot.traces[0]["text"])) == ["#1", "#3", "#4"]


def planned(ranks, precision, rate):
    """Of 864 million samples, at 1 for each rank and hour."""
    hours = 864e6 / rate / 3600
    metrics = {
        "fits": True,
        "peak_memory_bytes": 2**30,
        "predicted_samples_per_s": rate,
        "predicted_days": hours / 24,
        "predicted_cost": hours * ranks,
    }
    config = {"workload": GPT, "world_size": ranks, "precision": precision}
    return orchestrator.Trial(f"{ranks}{precision}", "ok", config=config, metrics=metrics)


def test_a_plan_names_its_gpus_and_the_best_of_each_size():
    rows = [planned(8, "bf16", 4000), planned(32, "bf16", 10_000), planned(32, "fp8", 12_000)]
    study = Study(search={"plan": {"hardware": "NVIDIA H200"}})
    document = formats.document_of(Results(rows, study=study))
    assert document.sentence == (
        "For gpt 124m on 32 x H200, the fastest that fits (32 ranks, fp8) is predicted to reach "
        "about 12,000 samples/s with 1 GiB a rank, so training takes 20 hours and costs 640."
    )
    assert document.details[1:] == [
        "On 8 ranks, the fastest is #3: about 4,000 samples/s, 2.5 days, a cost of 480.",
        "On 32 ranks, the fastest is #1: about 12,000 samples/s, 20 hours, a cost of 640.",
    ]
    assert document.warnings == [
        "This changes the training, so check that it learns: precision=fp8."
    ]


def test_a_search_names_the_whole_layout_though_its_rows_share_most_of_it():
    shared = {"parallel": {"name": "fsdp", "tensor": 8, "pipeline": 1}, "checkpointing": False}
    rows = [
        replace(trial := planned(64, "bf16", rate), config=trial.config | shared | own)
        for rate, own in [(900, {"batch_size": 2}), (800, {"batch_size": 1})]
    ]
    study = Study(["plan", "--search"], search={"plan": {"considered": 50}})
    document = formats.document_of(Results(rows, study=study))
    assert "(fsdp, TP 8, bf16, batch 2)" in document.sentence
    assert document.details[0] == (
        "Predicted fastest: parallel=fsdp parallel.tensor=8 precision=bf16 batch_size=2"
    )
    assert document.warnings[0].endswith("check that it learns: precision=bf16.")


def test_a_comparison_opens_with_its_worst_change(tmp_path, capsys):
    slower = [*grid()[:3], row(3, 0.6, capture={"name": "fused"}, precision="bf16")]
    folders = stored(tmp_path / "base", grid()), stored(tmp_path / "new", slower)
    assert main(["compare", *folders, "--format", "html"]) == 1
    (sentence,) = re.findall("<h1>(.*)</h1>", capsys.readouterr().out)
    assert sentence == (
        "For gpt 124m on 8 x H100 in 2 nodes, 1 of 4 configurations got worse, namely "
        "precision=bf16 capture=fused: the step time changed by +50.0% "
        "(95% interval +46.7% to +53.4%)."
    )
