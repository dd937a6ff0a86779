"""A script's command line, and configs as Hydra's users write them."""

import os
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from orchestrator import ConfigError
from orchestrator.cli.arguments import read_grid, with_script
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid
from orchestrator.config.python_values import lines_of, naming
from orchestrator.core.script import TrainingScript
from orchestrator.core.settings import settings_of
from orchestrator.runtime.model.targets import call_target


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    Path("app.py").write_text("@hydra.main()\ndef main(config): ...\n")


def specs(*arguments):
    return [point.spec for point in read_grid(with_script(list(arguments))).points]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("command", "override", "words"),
    [
        ("python train.py --lr 1 data", "lr=2", "train.py --lr 2 data"),
        ("python train.py --lr=1 --x 3", "lr=2", "train.py --lr=2 --x 3"),
        ("python train.py --batch-size -1", "batch_size=2", "train.py --batch-size 2"),
        ("python train.py --x 3", "lr=2", "train.py --x 3 --lr 2"),
        ("python train.py --x=3", "compile=false", "train.py --x=3 --compile=False"),
        ("python train.py --amp --x 3", "amp=false", "train.py --x 3"),
        ("python train.py --sizes 1 2 --x 3", "sizes=[4,5,6]", "train.py --sizes 4 5 6 --x 3"),
        ("python app.py", "model.width=8", "app.py model.width=8"),
        ("python -u app.py +tag=a out=${tag}", "tag=b", "app.py +tag=b out=${tag}"),
        ("python -m app", "amp=true", "-m app amp=true"),
        ("torchrun --standalone --nnodes 1 train.py", "n='{world_size}'", "train.py --n 1"),
    ],
)
def test_an_argument_is_set_in_the_scripts_own_form(command, override, words):
    (spec,) = specs(f"workload.args.{override}", "--", *command.split())
    assert TrainingScript.of(spec).invocation(spec, {}).words == words.split()


def test_torchruns_ranks_are_the_world_size_unless_one_is_given():
    command = ["--", "torchrun", "--nproc-per-node", "2", "train.py"]
    assert [spec.world_size for spec in specs(*command)] == [2]
    assert [spec.world_size for spec in specs("world_size=1,4", *command)] == [1, 4]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python trian.py", "no trian.py; did you mean 'train.py'"),
        ("bash run.sh", "begins with 'bash'"),
        ("SEED=1 python train.py", "env.NAME=VALUE"),
        ("python -c pass", "has '-c' where it needs a file"),
        ("/other/bin/python train.py", "orchestrator's own Python"),
    ],
)
def test_a_command_that_is_no_script_is_named(command, message):
    with pytest.raises(ConfigError, match=message):
        specs("--", *command.split())


@pytest.mark.parametrize(
    "setting",
    ["batch_size=4", "optimizer=sgd", "optimizer.lr=1", "parallel=fsdp", "precision=fp16"],
)
def test_a_setting_that_cannot_reach_a_script_is_invalid(setting):
    (spec,) = specs(setting, "--", "python", "train.py")
    assert spec.illegal().startswith(setting.partition("=")[0].partition(".")[0])
    assert spec.id != specs("--", "python", "train.py")[0].id


def test_a_placeholder_lets_a_setting_through():
    (spec,) = specs("batch_size=4", "--", "python", "train.py", "--size={batch_size}")
    assert spec.illegal() is None


def test_a_users_own_group_and_helper_keys_compose():
    write("conf/model/small.yaml", "width: 16\n")
    write("conf/model/large.yaml", "width: 256\n")
    write(
        "conf/experiment/e.yaml",
        "rows: 6\nbatch_size: ${rows}\nworkload: {width: '${model.width}'}",
    )
    grid = read_grid(["--config-dir=conf", "experiment=e", "+model=small,large", "rows=3"])
    assert [(p.spec.workload["width"], p.spec.batch_size) for p in grid.points] == [
        (16, 3),
        (256, 3),
    ]
    shown = [settings_of({"labels": p.spec.labels}, p.choices)["model"] for p in grid.points]
    assert shown == ["small", "large"]


def test_groups_are_found_on_the_search_path():
    write("far/experiment/e.yaml", "# @package _global_\nbatch_size: 3\n")
    path = f"file://{os.getcwd()}/far"
    assert specs(f"hydra.searchpath=[{path}]", "experiment=e")[0].batch_size == 3
    write("conf/main.yaml", f"defaults: [orchestrator, _self_]\nhydra: {{searchpath: ['{path}']}}")
    assert specs("--config-dir=conf", "--config-name=main", "experiment=e")[0].batch_size == 3


def test_null_is_no_experiment():
    write("conf/experiment/e.yaml", "batch_size: 3\n")
    assert [spec.batch_size for spec in specs("--config-dir=conf", "experiment=null,e")] == [8, 3]


def test_hydras_values_are_each_points_own():
    where = "labels.where='${hydra:runtime.output_dir}|${hydra:job.num}'"
    found = [spec.labels["where"] for spec in specs(where, "batch_size=1,2", "output=out")]
    assert found == [f"{os.getcwd()}/out/{number}|{number}" for number in (0, 1)]


def test_hydras_run_folder_and_the_threads_variable_are_honoured():
    assert read_grid(["hydra.run.dir=there"]).output == "there"
    assert specs("env.OMP_NUM_THREADS=4")[0].cpus_per_rank == 4
    with pytest.raises(ConfigError, match=r"env\.OMP_NUM_THREADS=4"):
        specs("env.OMP_NUM_THREADS=4", "cpus_per_rank=2")


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_a_mapping_is_its_strings(kind):
    mapping = {
        "workload": "gpt",
        "workload.dropout": 0.1,
        "batch_size": [2, 4],
        "capture": ["eager", "graph"],
        "optimizer": {"betas": [0.8, 0.9], "eps": 1e-6},
        "labels": {"note": "a, b"},
        "verify": False,
    }
    strings = "workload=gpt workload.dropout=0.1 batch_size=2,4 capture=eager,graph verify=false"
    strings += " optimizer.betas=[0.8,0.9] +optimizer.eps=1e-6"
    with composer() as source:
        grid = build_grid(source, lines_of(kind(mapping), source, has_function=False))
    assert [point.spec for point in grid.points] == specs(*strings.split(), "labels.note='a, b'")


def test_a_function_without_a_file_is_pickled_with_what_it_refers_to():
    def made_with(scale):
        return lambda width: scale * width

    first, same, other = (specs(*naming(made_with(n)), "+workload.width=2")[0] for n in (3, 3, 4))
    assert first.id == same.id != other.id
    assert call_target("workload", other.workload) == 8
