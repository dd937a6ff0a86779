"""Unchanged training scripts: measured, given settings from outside, verified, and run for real."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_cases, stored

import orchestrator
from benchmarks.harness.scripts import COMMANDS, copy_scripts, logged, run, script

KEPT = {"kept/last.pt": "a", "kept/model.safetensors": "b", "kept/older/x.pt": "c"}
# The samples in a step of each.
LIGHT = {"plain": 16, "scaler": 16, "ema": 4, "gan": 16, "hydra": 16, "torchrun": 8}
HEAVY = {"autocast": 16, "trainer": 8, "lora": 8, "accelerate": 16, "lightning": 8}
SMALL = "python plain.py --depth 2 --eval-every 4"


def scripted(case, **settings):
    return {"workload": script(f"python scripted.py {case}"), **settings}


CASES = {
    **{name: {"workload": script(COMMANDS[name]), "capture": "graph"} for name in LIGHT},
    "plain": {"workload": script(SMALL), "capture": "graph", "checkpointing": True},
    "ddp": {"workload": script("python ddp.py"), "capture": "graph", "world_size": 2},
    "sequence_first": {"workload": script(COMMANDS["recurrent"])},
    "named_dimension": {"workload": script(COMMANDS["recurrent"], batch_dim=0)},
    "alone": scripted("plain", world_size=2),
    "own_autocast": {"workload": script(COMMANDS["autocast"]), "precision": "bf16"},
    "bf16": scripted("plain", precision="bf16", capture="harvest"),
    "only_bf16": scripted(
        "plain", precision="bf16", transform={"_target_": "scripted.too_large_in_fp32"}
    ),
    "paced": scripted("paced"),
    "workers": scripted("augmented", loader={"workers": 1}),
    "no_workers": scripted("plain", loader={"workers": 0}),
    "harmless_patch": scripted("plain", transform={"_target_": "scripted.renaming"}),
    "wrong_patch": scripted("plain", transform={"_target_": "scripted.halving"}),
    "unrepeatable": scripted("unrepeatable", capture="harvest"),
    "reads": scripted("reads", capture="graph"),
    **{case: scripted(case) for case in ("saves", "never", "short", "waits", "raises", "exits")},
    "spawns": scripted("spawns"),
    **{
        case: {"workload": script(f"python collated.py {case}"), "capture": capture}
        for case, capture in {"joined": "eager", "pairs": "eager", "features": "graph"}.items()
    },
    **{case: scripted(case, capture="graph") for case in ("long_twice", "long_once")},
}


@pytest.fixture(scope="module")
def rows(module_folder):
    copy_scripts(module_folder)
    for name, text in KEPT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return run_cases(CASES, "ray.num_cpus=2")


@pytest.mark.parametrize(("name", "samples"), [*LIGHT.items(), ("ddp", 16)])
def test_a_script_is_captured_and_verified(rows, name, samples):
    trial = rows[name]
    assert (trial.status, trial.verified, trial.capture_used) == ("ok", True, "graph"), trial.error
    assert trial.verification["curve_steps"] == len(trial.losses) == 9
    assert trial.metrics["samples_per_step"] == samples


def test_the_losses_are_those_that_the_script_prints(rows, tmp_path):
    printed, _ = logged(run(f"{SMALL} --steps 9 --out {tmp_path}").stdout)
    assert rows["plain"].losses == pytest.approx(printed, abs=1e-6)


def test_evaluation_and_logging_are_no_part_of_a_step(rows):
    metrics = rows["paced"].metrics
    # Sleeping can only take longer, and logging alone would add 30 ms.
    assert 0.03 <= min(rows["paced"].runs[0]["rank_step_times_s"][0]) < 0.055
    assert metrics["input_wait_s"] >= 0.01
    assert metrics["between_steps_s"] >= 0.03
    assert metrics["samples_per_step"] == 6
    # The first layer's input needs no gradient.
    assert metrics["model_flops_per_step"] == 2 * 6 * (2 * 8 * 16 + 3 * 16 * 4)
    assert metrics["parameter_bytes"] == 4 * metrics["parameters"] == 4 * (9 * 16 + 17 * 4)


def test_a_step_that_captures_is_replaced_by_one_of_its_size(rows):
    trial = rows["long_twice"]
    # Steps 5 to 8 have 6, 48, 6 and 6 rows.
    assert trial.metrics["model_flops_per_step"] == 2 * 66 / 4 * (2 * 8 * 16 + 3 * 16 * 4)
    assert not any("its timed batches" in note for note in trial.notes)


def test_a_script_that_ends_with_no_such_step_keeps_its_row_and_says_so(rows):
    trial = rows["long_once"]
    assert (trial.status, trial.verified) == ("ok", True), trial.error
    assert any("its timed batches are 64% smaller" in note for note in trial.notes)  # 24 for 66


@pytest.mark.parametrize("name", ["joined", "pairs", "features"])
def test_samples_are_the_loaders_however_they_are_collated(rows, name):
    assert rows[name].status == "ok", rows[name].error
    assert rows[name].metrics["samples_per_step"] == 3


def test_outputs_that_a_model_adds_to_its_inputs_are_no_inputs(rows):
    trial = rows["features"]
    assert (trial.verified, trial.capture_used) == (True, "graph")
    # 15 tokens pass one 8 x 4 layer, forward and twice backward.
    assert trial.metrics["model_flops_per_step"] == 3 * 2 * 15 * 8 * 4
    assert not any("vary in size" in note for note in trial.notes)


def test_samples_are_counted_along_the_batchs_dimension(rows):
    assert rows["sequence_first"].metrics["samples_per_step"] == 4
    assert rows["named_dimension"].metrics["samples_per_step"] == 6


def test_a_trial_leaves_the_users_files_as_they_were(rows):
    assert rows["saves"].status == "ok", rows["saves"].error
    found = {str(p): p.is_file() and p.read_text() for p in Path("kept").rglob("*")}
    assert found == KEPT | {"kept/older": False}
    assert not {"out", "outputs", "ddp.pt"} & {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("name", ["bf16", "workers", "harmless_patch"])
def test_a_setting_is_applied_and_verified(rows, name):
    assert (rows[name].status, rows[name].verified) == ("ok", True), rows[name].error


def test_a_low_precision_rounds(rows):
    assert 1e-4 < rows["bf16"].verification["errors"]["gradient"] < 0.05


def test_a_trial_that_fits_only_in_bf16_is_verified_and_says_what_was_left_out(rows):
    trial = rows["only_bf16"]
    assert (trial.status, trial.verified) == ("ok", True), trial.error
    (note,) = [note for note in trial.notes if "not checked in fp32 too" in note]
    assert "ended as oom" in note


def test_a_wrong_gradient_is_a_mismatch(rows):
    assert rows["wrong_patch"].status == "mismatch"
    assert "gradient of 0.weight differs from the untouched script" in rows["wrong_patch"].error


def test_a_script_that_does_not_repeat_is_unverified(rows):
    assert (rows["unrepeatable"].status, rows["unrepeatable"].verified) == ("ok", None)
    assert "does not repeat" in rows["unrepeatable"].verification["reason"]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("alone", "invalid", "needs a script that sets up torch.distributed"),
        ("own_autocast", "invalid", "the script already uses autocast"),
        ("no_workers", "invalid", "loader.workers=0 has no effect: the script already sets that"),
        ("reads", "invalid", "x.mean().item()"),
        ("spawns", "invalid", "starts its own processes"),
        ("never", "error", "without stepping a torch.optim optimizer"),
        ("short", "error", "ended after 4 steps, and a trial needs 9"),
        ("waits", "error", "waits for input"),
        ("raises", "error", "ValueError: bad batch"),
        ("exits", "error", "exited with status 3"),
    ],
)
def test_what_cannot_be_measured_gets_one_message(rows, name, status, message):
    assert rows[name].status == status
    assert message in rows[name].error
    # Its last lines show that it had no rank, and that its tracker was off.
    assert ("output: starting with None disabled" in rows[name].error) == (status == "error")


def test_apply_trains_and_resumes_as_the_script_does(rows, tmp_path):
    winner = stored(tmp_path / "results", [rows["plain"]])
    plain = run(f"{SMALL} --steps 16 --out {tmp_path}/plain")
    first = run(f"{SMALL} --steps 12 --out {tmp_path}/ours", winner)
    assert "applying capture=graph, checkpointing=true" in first.stderr
    assert "orchestrator" not in first.stdout
    assert b"orchestrator" not in (tmp_path / "ours/last.pt").read_bytes()
    rest = run(f"{SMALL} --steps 16 --out {tmp_path}/ours")
    together = first.stdout + rest.stdout
    assert logged(together)[0] == pytest.approx(logged(plain.stdout)[0], abs=1e-6)
    scores = [
        [x for x in text.splitlines() if "accuracy" in x] for text in (together, plain.stdout)
    ]
    assert scores[0] == scores[1] != []


def test_apply_passes_signals_and_the_exit_status_on(rows, tmp_path):
    winner = stored(tmp_path / "results", [rows["bf16"]])
    lines = ["import signal, sys, time", "signal.signal(15, lambda *_: sys.exit(7))"]
    (tmp_path / "s.py").write_text("\n".join([*lines, "print('up', flush=True)", "time.sleep(99)"]))
    command = [sys.executable, "-m", "orchestrator", "apply", winner, "--", "python", "s.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 7
        assert "this changes the training: precision=bf16" in process.stderr.read()


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)", "raise ValueError"])
def test_apply_keeps_a_scripts_globals_for_as_long_as_python_does(rows, tmp_path, ending):
    winner = stored(tmp_path / "results", [rows["bf16"]])
    lines = [
        "import atexit, weakref",
        "model = set()",
        "weakref.finalize(model, print, 'freed').atexit = False",
        "atexit.register(print, 'exiting')",
        f"log = open('{tmp_path}/log', 'a')",
        "log.write('never closed\\n')",
    ]
    (tmp_path / "s.py").write_text("\n".join([*lines, ending]))
    plain, ours = run(f"python {tmp_path}/s.py"), run(f"python {tmp_path}/s.py", winner)
    assert ours.stdout == plain.stdout == "exiting\n"
    assert ours.returncode == plain.returncode
    assert (tmp_path / "log").read_text() == "never closed\n" * 2


@pytest.mark.slow
def test_one_line_applies_the_winner_and_a_refusal_does_not_end_the_training(rows, tmp_path):
    winner = stored(tmp_path / "results", [rows["gan"]])
    line = f"import orchestrator; orchestrator.apply({winner!r})\n"
    (tmp_path / "s.py").write_text(line + Path("scripted.py").read_text())
    done = run(f"python {tmp_path}/s.py reads")
    assert done.returncode == 0, done.stderr
    assert "capture=graph cannot replay Net" in done.stderr


@pytest.mark.slow
def test_apply_starts_the_winners_ranks(rows, tmp_path):
    with contextlib.chdir(copy_scripts(tmp_path)):
        done = run("python ddp.py", stored(tmp_path / "results", [rows["ddp"]]))
    assert len(logged(done.stdout)[0]) == 10 * 512 // 16, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_frameworks_loops_are_captured_and_verified(tmp_path, world_size):
    cases = {
        name: {"workload": script(COMMANDS[name]), "capture": "graph", "world_size": world_size}
        for name in list(HEAVY)[world_size - 1 :]
    }
    with contextlib.chdir(copy_scripts(tmp_path)):
        for name, trial in run_cases(cases, "ray.num_cpus=2").items():
            assert trial.verified, (name, trial.error, trial.notes)
            assert trial.metrics["samples_per_step"] == HEAVY[name] * world_size


@pytest.mark.slow
@pytest.mark.parametrize("capture", ["compile", "fused", "compile_harvest"])
def test_a_compiled_script_is_verified_and_profiled(tmp_path, capture):
    with contextlib.chdir(copy_scripts(tmp_path)):
        case = {"workload": script(COMMANDS["scaler"]), "capture": capture}
        trial = run_cases({"case": case}, "profile=true")["case"]
    assert trial.verified, trial.error
    assert list(trial.sources) == ["scaler.py"]
    assert trial.profile["phases_s"].keys() == {"data", "forward", "backward", "optimizer"}


def launch(*words):
    command = [sys.executable, *words, "hydra/launcher=orchestrator", "hydra.sweep.dir=swept", "-m"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return orchestrator.load("swept")


@pytest.mark.parametrize("again", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_launcher_runs_jobs_to_their_end_and_resumes(tmp_path, again):
    with contextlib.chdir(copy_scripts(tmp_path)):
        trials = launch("hydra_app.py", "width=8,16", "steps=40")
        last = logged(run("python hydra_app.py width=16 steps=40").stdout)[0][-1]
        returned = {t.config["workload"]["args"]["width"]: t.metrics["returned"] for t in trials}
        assert returned.keys() == {8, 16}
        assert returned[16] == pytest.approx(last, abs=1e-6)
        saved = {path: path.stat().st_mtime_ns for path in Path("swept").glob("[01]/model.pt")}
        assert len(saved) == 2
        if not again:
            return
        launch("hydra_app.py", "width=8,16", "steps=40")
        assert {path: path.stat().st_mtime_ns for path in saved} == saved


@pytest.mark.slow
def test_a_lightning_app_is_swept_on_two_ranks(tmp_path):
    own = ["hydra.launcher.world_size=2", "hydra.launcher.overrides=['capture=graph']"]
    with contextlib.chdir(copy_scripts(tmp_path) / "app"):
        trials = launch("-m", "src.train", "model=small,large", "trainer=ddp", *own)
        assert len(list(Path("swept").rglob("*.ckpt"))) == 2
    assert [(t.verified, t.metrics["samples_per_step"]) for t in trials] == [(True, 16)] * 2
    assert all(0 < trial.metrics["returned"] < 2 for trial in trials)
