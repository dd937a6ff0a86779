"""`plan --search`, days and cost, scripts, and hardware that was measured."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import model, run_cases, stored

import orchestrator
from benchmarks.harness.processes import Driver
from benchmarks.harness.scripts import COMMANDS, copy_scripts, script
from orchestrator.config.hardware import read_hardware
from orchestrator.core.errors import ConfigError

GPT = ["workload=gpt", "workload.size=1558m", "workload.layers=6", "workload.heads=20"]
QUICK = ["measure.steps=4", "measure.repeats=1"]


def about(results):
    return results.study.search["plan"]


@pytest.fixture(scope="module")
def searched(module_folder):
    Path("small.yaml").write_text("like: a100\nmemory: 5GiB\ndevices_per_node: 2\n")
    question = ["world_size=4", "global_batch=64", "plan.tokens=1e10", "price=2", "capture=eager"]
    return orchestrator.plan([*GPT, *question, "plan.hardware=small.yaml"], search=True, quiet=True)


def test_a_search_ranks_what_fits_and_keeps_what_was_named(searched):
    assert about(searched)["considered"] > len(searched) > 3
    for trial in searched:
        config, metrics = trial.config, trial.metrics
        assert metrics["peak_memory_bytes"] < metrics["predicted_reserved_bytes"] <= 5 * 2**30
        assert (config["world_size"], config["capture"]["name"]) == (4, "eager")
        assert metrics["samples_per_step"] == 64
        assert config["parallel"]["tensor"] <= 2
    rates = [trial.metrics["predicted_samples_per_s"] for trial in searched]
    assert rates[0] == pytest.approx(max(rates), rel=0.01)


def test_days_cost_and_mfu_follow_from_the_step_time(searched):
    metrics = searched[0].metrics
    step = metrics["predicted_step_time_s"]
    parts = (metrics[f"predicted_{name}_s"] for name in ("compute", "communication", "bubble"))
    assert sum(parts) == pytest.approx(step)
    hours = 1e10 / (64 * 1024) * step / 3600
    assert metrics["predicted_days"] == pytest.approx(hours / 24)
    assert metrics["predicted_cost"] == pytest.approx(hours * 4 * 2)
    per_token = 6 * (24 * 1600**2 + 4 * 1024 * 1600) + 2 * 1600 * 50257
    assert metrics["predicted_mfu"] == pytest.approx(3 * per_token * 64 * 1024 / step / 4 / 312e12)
    assert 0.2 < metrics["predicted_mfu"] < 0.7 and "step_time_s" not in metrics


def test_if_nothing_fits_it_says_what_is_nearest(folder):
    Path("tiny.yaml").write_text("like: a100\nmemory: 1GiB\n")
    results = orchestrator.plan([*GPT, "plan.hardware=tiny.yaml"], search=True, quiet=True)
    assert {trial.status for trial in results} == {"oom"}
    over = results[0].metrics["predicted_reserved_bytes"] / 2**30 - 1
    assert f"{over:.0%}" in about(results)["nearest"]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["plan.gpu=h101"], "h100"),
        (["plan.hardware=none.yaml"], "none.yaml"),
        (["plan.calibration=none"], "plan.calibration"),
        (["plan.gpu=h100", "plan.tflops=100"], "plan.tflops"),
        (["plan.gpu=h100", "plan.tokens=0"], "plan.tokens"),
    ],
)
def test_an_impossible_request_gets_one_line(folder, overrides, named):
    with pytest.raises(ConfigError, match=named) as error:
        orchestrator.plan(overrides, search=True, quiet=True)
    assert "\n" not in str(error.value)


def test_ranks_that_share_out_experts_do_all_of_the_work_between_them(folder):
    Path("config.json").write_text(json.dumps({"model_type": "mixtral", "num_hidden_layers": 1}))
    mixtral = ["workload=hf", "workload.name=.", "precision=bf16", "plan.gpu=h100", "world_size=4"]
    mixtral += ["workload.seq_len=4096", "master_weights=true", "parallel.tensor=4"]
    layouts = ["parallel.expert=1,4,4", "parallel.sequence=false,false,true"]
    layouts += ["zip=[parallel.expert,parallel.sequence]"]
    copied, shared, in_parts = orchestrator.plan([*mixtral, *layouts], quiet=True)
    at_the_peak = shared.metrics["model_flops_per_step"] / 4 / 989e12
    computing = [trial.metrics["predicted_compute_s"] for trial in (shared, copied)]
    assert at_the_peak < computing[0] < computing[1]
    assert in_parts.status == "invalid" and "the same tokens" in in_parts.error


def test_a_model_that_checkpoints_itself_is_planned_for_a_gpu(folder):
    case = {"workload": model("known.checkpointed"), "precision": "bf16"}
    trial = run_cases({"own": case}, "device=auto", "plan.gpu=h100", plan=True)["own"]
    assert trial.status == "ok", trial.error
    assert trial.metrics["executed_flops_per_step"] > trial.metrics["model_flops_per_step"]


@pytest.mark.slow
def test_the_config_and_the_command_of_a_search_run(folder):
    question = ["workload=gpt", "world_size=2", "global_batch=8", "capture=eager", "precision=fp32"]
    planned = orchestrator.plan([*question, *QUICK, "output=out"], search=True, quiet=True)
    alone = Driver("--config-dir", "out", "--config-name", "planned", "--format=json")
    assert alone.finish() == 0, alone.stderr
    assert [row["id"] for row in json.loads(alone.stdout)] == [planned[0].id]
    top = Driver(*shlex.split(about(planned)["measure"])[1:], "--format=json")
    assert top.finish() == 0, top.stderr
    assert {row["id"] for row in json.loads(top.stdout)} == {trial.id for trial in planned[:3]}


@pytest.mark.parametrize(
    "names",
    [
        ("plain", "scaler", "gan", "torchrun"),
        pytest.param(("ema", "recurrent", "trainer", "lightning"), marks=pytest.mark.slow),
    ],
)
def test_a_script_is_planned_as_it_runs(folder, names):
    copy_scripts(".")
    cases = {n: {"workload": script(COMMANDS[n].format(world_size=1))} for n in names}
    before = set(Path().iterdir())
    plans = run_cases(cases, "verify=false", plan=True)
    assert set(Path().iterdir()) - before == {Path("cases")}
    for name, run in run_cases(cases, "verify=false").items():
        planned = plans[name]
        assert planned.status == "ok", planned.error
        for key in ("parameters", "samples_per_step", "model_flops_per_step"):
            assert planned.metrics[key] == run.metrics[key], (name, key)
        peak = pytest.approx(run.metrics["peak_memory_bytes"], rel=0.1)
        assert planned.metrics["peak_memory_bytes"] == peak, name
        assert any("traced alone" in note for note in planned.notes)


@pytest.mark.slow
def test_a_results_folder_calibrates_a_plan(folder):
    """Its rows are made twice as slow, which no timing here decides."""
    mlp = ["workload=mlp", "workload.width=512", "device=cpu", "verify=false", *QUICK]
    rows = orchestrator.sweep([*mlp, "batch_size=8,64,512", "output=fast"], quiet=True)
    for trial in rows:
        trial.metrics["step_time_s"] *= 2
    stored(Path("slow"), rows)
    fast, slow = (
        orchestrator.plan([*mlp, "batch_size=128", f"plan.calibration={name}"], quiet=True)[0]
        for name in ("fast", "slow")
    )
    ratio = slow.metrics["predicted_step_time_s"] / fast.metrics["predicted_step_time_s"]
    assert ratio == pytest.approx(2, rel=0.1)
    assert any("calibrated on 3 rows" in note for note in fast.notes)


@pytest.mark.slow
def test_doctor_writes_hardware_that_a_plan_takes(folder):
    doctor = Driver("doctor", "--out", "here.yaml", "ray.num_cpus=2")
    assert doctor.finish() == 0, doctor.stdout
    assert "network_gb_per_s is not measured" in doctor.stdout
    hardware = read_hardware("here.yaml")
    assert (hardware.is_gpu, hardware.devices_per_node) == (False, 2)
    (trial,) = orchestrator.plan(["world_size=2", "plan.hardware=here.yaml"], quiet=True)
    assert trial.metrics["predicted_communication_s"] > 0
