"""From overrides to a grid. Nothing here starts Ray."""

import math
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from helpers import ROOT, custom
from hydra.core.global_hydra import GlobalHydra
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator.cli import main
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid


def grid(*overrides, folders=(), name=None):
    with composer(folders, name) as source:
        return build_grid(source, overrides)


def specs(*overrides, **where):
    return [point.spec for point in grid(*overrides, **where).points]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@settings(max_examples=10)
@given(*[st.lists(st.integers(1, 4), min_size=1, max_size=4)] * 2)
def test_a_grid_is_the_product_of_its_distinct_values(sizes, worlds):
    found = specs(
        *(
            f"{k}={','.join(map(str, v))}"
            for k, v in [("batch_size", sizes), ("world_size", worlds)]
        )
    )
    assert len(found) == len(set(sizes)) * len(set(worlds))
    assert {(s.batch_size, s.world_size) for s in found} == {(b, w) for b in sizes for w in worlds}


def test_a_key_of_one_option_does_not_multiply_the_others():
    found = specs("capture=eager,compile", "capture.mode=default,max-autotune")
    assert [(s.capture["name"], s.capture.get("mode")) for s in found] == [
        ("eager", None),
        ("compile", "default"),
        ("compile", "max-autotune"),
    ]


def test_lists_can_be_zipped():
    lists = ["batch_size=1,2,4", "optimizer.lr=0.1,0.2,0.4", "seed=range(2)"]
    found = specs(*lists, "zip=[batch_size,optimizer.lr]")
    assert [(s.batch_size, s.optimizer["lr"]) for s in found[::2]] == [(1, 0.1), (2, 0.2), (4, 0.4)]
    assert len(found) == 6
    assert (
        len(specs(*lists, "mode=train,infer", "zip=[[batch_size,optimizer.lr],[seed,mode]]")) == 6
    )


def test_the_command_line_overrides_an_experiments_sweep():
    assert len(specs("experiment=demo")) == len(specs("+experiment=demo")) == 4
    assert {s.world_size for s in specs("experiment=demo", "world_size=4")} == {4}


def test_resolvers_are_resolved_once_on_the_driver(monkeypatch):
    OmegaConf.register_new_resolver("double", lambda n: 2 * n, replace=True)
    monkeypatch.setenv("WIDTH", "12")
    found = specs(
        "batch_size=range(1,40)",
        "workload.width='${double:${batch_size}}'",
        "+stamp=${now:%H%M%S%f}",
        "+there=${hydra:runtime.cwd}",
    )
    assert [s.workload["width"] for s in found] == list(range(2, 80, 2))
    assert len({s.labels["stamp"] for s in found}) == 1
    assert found[0].labels["there"] == str(Path.cwd())
    assert specs("batch_size=${oc.env:WIDTH}")[0].batch_size == 12


def test_values_are_normalised():
    assert (
        specs("precision=BF16,bf16", "capture=Graph")[0].id
        == specs("precision=bf16", "capture=graph")[0].id
    )
    assert specs("clip_grad_norm=1", "timeout=5")[0].id == specs("clip_grad_norm=1.0")[0].id
    assert specs("+optimizer.eps=1e-3", "+optimizer.fused=true")[0].optimizer["eps"] == 0.001
    assert specs("hydra.job.env_set={A:1}".replace("hydra", "+hydra"), "env.B=true")[0].env == {
        "A": "1",
        "B": "true",
    }


def test_a_null_variable_or_label_is_not_set():
    found = specs("env.NCCL_ALGO=null,Ring", "placement.labels.zone=null,a")
    assert [(spec.env, spec.placement.labels) for spec in found] == [
        (env, labels) for env in ({}, {"NCCL_ALGO": "Ring"}) for labels in ({}, {"zone": "a"})
    ]


def test_the_users_folder_wins_over_built_ins(folder):
    write("my conf/optimizer/sgd.yaml", "_target_: torch.optim.SGD\nlr: 0.5\n")
    write("my conf/mine.yaml", "defaults: [orchestrator, _self_]\nbatch_size: 3\n")
    (spec,) = specs("optimizer=sgd", folders=["my conf"], name="mine")
    assert (spec.optimizer["lr"], spec.batch_size) == (0.5, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["batchsize=2"], "did you mean 'batch_size'"),
        (["+batch_szie=2"], "did you mean 'batch_size'"),
        (["measure.step=2"], "did you mean 'measure.steps'"),
        (["workload.widht=2"], "did you mean 'workload.width'"),
        (["lr=0.1"], "did you mean 'optimizer.lr'"),
        (["precision=fp32,bf61"], "did you mean 'bf16'"),
        (["capture=fuse"], "did you mean 'fused'"),
        (["capture=compile", "capture.mode=max-autotun"], "did you mean 'max-autotune'"),
        (["capture.mode=default"], "capture=compile"),
        (["workload=gpt", "workload.size=124"], "did you mean '124m'"),
        (["workload=gpt", "workload.layers=two"], "workload.layers=two: expected a whole number"),
        (["workload=gpt", "workload.text=nowhere.txt"], "workload.text=nowhere.txt"),
        (["workload=mlp", "+workload.widht=2"], "did you mean 'width'"),
        (["experiment=dmeo"], "did you mean 'demo'"),
        (["reprot"], "did you mean 'report'"),
        (["--confg-dir", "x"], "did you mean '--config-dir'"),
        (["--config-dir", "nowhere"], "'nowhere' does not exist"),
        (["batch_size=8,x"], "batch_size=x"),
        (["batch_size=1.5"], "batch_size=1.5"),
        (["batch_size=null"], "batch_size"),
        (["world_size=1,0"], "world_size=0: must be at least 1"),
        (["clip_grad_norm=nan"], "clip_grad_norm=nan"),
        (["optimizer.lr=-1"], "optimizer.lr=-1"),
        (["optimizer.lr='0.1'"], "leave out the quotes"),
        (["batch_size=(1"], "cannot read the override"),
        (["batch_size=${nothing}"], "nothing"),
        (["batch_size=interval(1,4)"], "interval"),
        (["batch_size=range(1,1000)", "seed=range(1000)"], "999,000 points"),
        (["seed=range(1000000000)"], "100,000 values"),
        (["seed=1,2", "batch_size=1,2,3", "zip=[seed,batch_size]"], "seed has 2, batch_size has 3"),
        (["seed=1,2", "zip=[sed]"], "did you mean 'seed'"),
        (["output=a,b"], "cannot vary"),
        (["ray.address=127.0.0.1:1", "ray.num_cpus=2"], "ray.num_cpus"),
        (["workload=custom"], "workload._target_ needs a value"),
        (custom("knwon.linear"), "did you mean 'known'"),
        (custom("known.liner"), "did you mean 'linear'"),
        (custom("known.py"), "MODULE.FUNCTION"),
        ([*custom("known.linear"), "+workload.nmae=x"], "did you mean 'name'"),
        (["--config-dir", "conf", "experiment=typo"], "did you mean 'batch_size'"),
        (["--config-dir", "conf", "experiment=broken"], "broken.yaml"),
        (["--config-path", "conf", "--config-name", "bare"], "defaults: [orchestrator, _self_]"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(folder, capsys, arguments, words):
    write("conf/experiment/typo.yaml", "# @package _global_\nbatch_sise: 3\n")
    write("conf/experiment/broken.yaml", "# @package _global_\nseed: [1\n")
    write("conf/bare.yaml", "batch_size: 3\n")
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert words in output.err
    assert output.out == ""
    assert not Path("runs").exists()


def test_cfg_refuses_a_wrong_value_and_shows_a_missing_one(capsys):
    assert main(["batch_size=-1", "--cfg=job"]) == 2
    assert main(["workload=custom", "--cfg=job"]) == 0
    assert "_target_: ???" in capsys.readouterr().out


def test_cfg_and_help(capsys):
    assert main(["-m", "workload=gpt", "batch_size=2,4", "--cfg", "job"]) == 0
    documents = list(yaml.safe_load_all(capsys.readouterr().out))
    assert [(d["batch_size"], d["workload"]["size"]) for d in documents] == [
        (2, "tiny"),
        (4, "tiny"),
    ]
    assert main(["--help"]) == 0
    assert (
        "capture: compile, compile_harvest, eager, fused, graph, harvest" in capsys.readouterr().out
    )
    assert main(["--cfg", "hydra"]) == main(["--info", "defaults"]) == main(["--hydra-help"]) == 0


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda p: p.stem)
def test_every_shipped_option_composes(folder, file):
    required = {
        "script": ["workload.command=python -m pip"],
        "custom": ["workload._target_=known.linear"],
        "hf": ["workload.name=x"],
    }
    required["command"] = ["workload.command=true"]
    found = specs(f"{file.parent.name}={file.stem}", *required.get(file.stem, []))
    assert all(math.isfinite(spec.samples_per_step) for spec in found)


def test_a_callers_hydra_is_left_as_it_was(folder):
    write("theirs/app.yaml", "answer: 42\n")
    with hydra.initialize_config_dir(str(folder / "theirs"), version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert len(specs("seed=1,2")) == 2
        assert GlobalHydra.instance().hydra is theirs
        assert hydra.compose("app").answer == 42
        assert str(hydra.version.getbase()) == "1.2"


def test_importing_the_package_loads_neither_torch_nor_ray():
    code = (
        "import sys, orchestrator; orchestrator.sweep, orchestrator.Workload; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "orchestrator.api" in loaded
    assert not {"torch", "ray"} & set(loaded)
