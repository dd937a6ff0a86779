"""The benchmark suite: its models, their data, and the shipped experiments."""

import gzip
import math
import struct
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, run_cases

import orchestrator
from benchmarks.harness.replay import grid_of
from orchestrator.runtime.model.assembly import build_workload
from orchestrator.workloads import arcface, mnist_cnn

EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf/experiment").iterdir())
STUDIES = [name for name in EXPERIMENTS if name.startswith("dlperf")]


def workload(name, *settings):
    (point,) = grid_of(f"workload={name}", *(f"workload.{one}" for one in settings)).points
    return build_workload(point.spec)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts_are_the_published_ones():
    with torch.device("meta"):
        assert count(workload("resnet50").model) == 25_557_032
        assert count(workload("bert").model) == 110_106_428
        assert count(workload("mnist_cnn").model) == 1_199_882
        face = workload("arcface").model
        assert (count(face.backbone), face.centres.shape) == (65_156_160, (85_744, 512))
        dense = (26 * 16 + 13 + 1) * 1024 + 6 * 1025 * 1024 + 1025
        assert count(workload("wide_deep").model) == 3_200_000 * 17 + dense
        for h, layers in ((768, 12), (1536, 16), (2304, 24), (3072, 32)):
            # Megatron-LM's formula, and the last norm, which it leaves out.
            megatron = 12 * layers * h**2 + 13 * layers * h + (51_200 + 2048) * h
            assert (
                count(workload("gpt", f"size={h}x{layers}", "meta=true").model) == megatron + 2 * h
            )


@pytest.mark.parametrize(
    "settings",
    [
        *([name] for name in ("resnet50", "bert", "gpt", "wide_deep", "arcface", "mnist_cnn")),
        ["arcface", "sample_rate=0.3"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_the_loss_falls_on_a_small_set(settings):
    made = workload(*settings, "size=tiny")
    batch = made.batch(8, torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(made.model.parameters(), lr=3e-3)
    step = orchestrator.capture_step(made.model, made.loss, optimizer, capture="eager")
    losses = [float(step(batch)) for _ in range(50)]
    assert losses[-1] < losses[0] / 2


def test_arcface_is_the_papers_loss():
    made = workload("arcface", "size=tiny")
    images, labels = made.batch(6, torch.Generator().manual_seed(0))
    cosines = F.normalize(made.model.backbone(images)) @ F.normalize(made.model.centres).T
    angles = cosines.acos() + 0.5 * F.one_hot(labels, 256)
    torch.testing.assert_close(
        made.model(images, labels), F.cross_entropy(64 * angles.cos(), labels)
    )
    falling = arcface.with_margin(torch.linspace(0, math.pi, 200).cos())
    assert (falling.diff() < 0).all()


def test_decoding_with_a_cache_gives_the_logits_of_the_whole_sequence():
    made = workload("gpt")
    batch = made.batch(2, torch.Generator().manual_seed(0))
    with torch.no_grad():
        phases, whole = made.phases(made.model, batch), made.model(batch[0])
        for name, position in (("prefill", -2), ("decode", -1)):
            torch.testing.assert_close(phases[name][0](made.model, batch), whole[:, position])


def write_digits(folder):
    """Each digit is a bright row of its own."""
    folder.mkdir(parents=True)
    labels = torch.arange(200, dtype=torch.uint8) % 10
    images = torch.zeros(200, 28, 28, dtype=torch.uint8)
    images[torch.arange(200), 4 + 2 * labels.long()] = 255
    content = struct.pack(">4I", 2051, 200, 28, 28) + images.numpy().tobytes()
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    header = struct.pack(">2I", 2049, 200)
    (folder / "train-labels-idx1-ubyte").write_bytes(header + labels.numpy().tobytes())


def test_damaged_idx_files_are_named(tmp_path):
    with pytest.raises(orchestrator.OrchestratorError, match="has no train-images"):
        mnist_cnn.build("tiny", tmp_path)
    write_digits(raw := tmp_path / "MNIST/raw")
    image, label = mnist_cnn.build("tiny", tmp_path).data[3]
    assert (label, float(image[0, 10, 0])) == (3, pytest.approx((1 - 0.1307) / 0.3081))
    (raw / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 200) + b"\0")
    with pytest.raises(orchestrator.OrchestratorError, match="idx1-ubyte is not a whole IDX"):
        mnist_cnn.build("tiny", tmp_path)


SPLIT = {
    "tables": ("wide_deep", {"size": "tiny"}),
    "classes": ("arcface", {"size": "tiny"}),
    "sampled": ("arcface", {"size": "tiny", "sample_rate": 0.3, "chunks": 2}),
}


@pytest.fixture(scope="module")
def trials(module_folder):
    write_digits(Path("digits"))
    data = {"workload": ("mlp", {"width": 16}), "data": {"_target_": "known.vectors", "count": 16}}
    data |= {"measure": {"steps": 60}, "optimizer": {"lr": 0.03}}
    cases = {
        "digits": {
            "workload": ("mnist_cnn", {"folder": "digits"}),
            "world_size": 2,
            "measure": {"steps": 40},
        },
        "data_on_two": {**data, "world_size": 2},
        "data_on_one": {**data, "accumulation": 2},
        "generation": {"workload": "gpt", "mode": "infer", "capture": "graph", "precision": "bf16"},
    }
    for name, model in SPLIT.items():
        cases[name] = {"workload": model, "optimizer": "sgd"}
        cases[f"{name}_split"] = {**cases[name], "world_size": 2, "parallel": {"tensor": 2}}
    return run_cases(cases)


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.slow
def test_split_tables_and_classes_match_one_process(trials, name):
    whole, split = trials[name], trials[f"{name}_split"]
    assert split.verified, split.error
    assert split.verification["errors"]["gradient"] < 1e-4
    assert split.losses == pytest.approx(whole.losses, rel=1e-4)
    assert split.metrics["model_flops_per_step"] == whole.metrics["model_flops_per_step"]
    halved = 1024 * 17 if name == "tables" else 256 * 32
    assert whole.metrics["parameter_bytes"] - split.metrics["parameter_bytes"] == 4 * halved // 2


@pytest.mark.slow
def test_real_data_is_shared_out_learnt_and_waited_for(trials):
    for trial in (trials["digits"], trials["data_on_two"]):
        assert trial.verified, trial.error
        assert trial.losses[-1] < trial.losses[0] / 4
        assert 0 < trial.metrics["input_wait_s"] < trial.metrics["step_time_s"]
    assert trials["data_on_two"].losses[:9] == pytest.approx(
        trials["data_on_one"].losses[:9], rel=1e-4
    )


@pytest.mark.slow
def test_prefill_and_decode_are_reported_apart(trials):
    metrics = trials["generation"].metrics
    assert trials["generation"].verified, trials["generation"].error
    assert metrics["prefill_tokens_per_s"] == pytest.approx(8 * 31 / metrics["prefill_time_s"])
    assert metrics["decode_tokens_per_s"] == pytest.approx(8 / metrics["decode_time_s"])


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_follows_dlperfs_method(name):
    specs = [point.spec for point in grid_of(f"experiment={name}").points]
    assert {(s.measure.warmup, s.measure.steps, s.measure.repeats) for s in specs} == {(20, 100, 7)}
    assert {(s.nodes, s.world_size // s.nodes) for s in specs} == {(1, 1), (1, 8), (2, 8), (4, 8)}
    assert len({(s.precision, s.capture["name"]) for s in specs}) == 4
    assert [s.illegal() for s in specs] == [None] * len(specs)


@pytest.mark.slow
def test_every_experiment_runs_shrunk(folder):
    overrides = [f"experiment={','.join(EXPERIMENTS)}", "shrink=true", "measure.repeats=1"]
    results = orchestrator.sweep([*overrides, "device=cpu", "ray.num_cpus=2"], quiet=True)
    assert [trial.error for trial in results if trial.status != "ok"] == []
    assert {trial.choices["experiment"] for trial in results} == set(EXPERIMENTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_a_study_is_planned_at_full_size(folder, name):
    results = orchestrator.plan([f"experiment={name}"], quiet=True)
    assert [trial.error for trial in results if trial.status != "ok"] == []
    assert all(trial.metrics["model_flops_per_step"] > 1e9 for trial in results)
