"""A grid's points, made from templates, are those that OmegaConf gives one by one."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator import ConfigError
from orchestrator.config import expansion
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid

AXES = [
    "batch_size=4,8,4",
    "seed=range(2)",
    "precision=fp32,BF16,bf16",
    "capture=eager,compile capture.blocks=false,yes",
    "parallel=ddp,fsdp",
    "parallel.tensor=1,2 world_size=2",
    "global_batch=16",
    "global_batch=null,16",
    "accumulation=1,2",
    "timeout=1,2.5",
    "price=1,2",
    "max_memory=1GB,1000000000,null",
    "checkpointing=false,1,selective,0.5",
    "optimizer.lr=1,0.5",
    "optimizer=adamw,sgd",
    "env.OMP_NUM_THREADS=1,2",
    "env.FLAG=true,1,x",
    "measure.steps=3,20",
    "measure.min_seconds=1,null",
    "placement.labels.rack=1,b",
    "loader.workers=null,2",
    "labels.copy=${batch_size}",
    "labels.all=${optimizer}",
    "labels.picked='${oc.select:seed}'",
    "labels.either=${seed},x",
    "labels.number=${hydra:job.num}",
    "+own=1,2",
]


def grid_of(overrides):
    with composer() as source:
        return build_grid(source, overrides)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(AXES), min_size=2, max_size=3, unique=True))
@example(["batch_size=4,8", "labels.copy=${batch_size}", "seed=1,2"])
@example(["batch_size=4,8", "global_batch=16", "env.OMP_NUM_THREADS=1,2"])
@example(["capture=eager,compile capture.blocks=false,yes", "timeout=1,2.5", "price=1,2"])
@example(["optimizer.lr=1,0.5", "labels.all=${optimizer}", "accumulation=1,2"])
@example(["seed=1,2", "labels.picked='${oc.select:seed,7}'", "batch_size=4,8"])
def test_each_point_is_as_if_it_were_made_alone(axes):
    grid = grid_of(" ".join(axes).split())
    (space,) = grid.spaces
    alone = {}
    for point in map(space.point, space):
        alone.setdefault(point.spec.id, point)
    assert [repr((p.spec, p.choices)) for p in grid.points] == [
        repr((p.spec, p.choices)) for p in alone.values()
    ]
    assert [point.position for point in grid.points] == list(range(len(alone)))


@pytest.mark.parametrize(
    ("axis", "words"),
    [
        ("batch_size=1,0", "batch_size=0: must be at least 1"),
        ("batch_size=1,1.5", "batch_size=1.5"),
        ("parallel.tensor=1,0", "parallel.tensor=0: must be at least 1"),
        ("precision=fp32,fp33", "precision=fp33 is not known"),
        ("optimizer.lr=0.1,-0.1", "optimizer.lr=-0.1: must be at least 0"),
        ("workload.width=1,0", "workload.width=0: must be at least 1"),
        ("profile=false,true", "cannot vary"),
    ],
)
def test_a_wrong_value_is_found_in_the_last_point(axis, words):
    with pytest.raises(ConfigError, match=words):
        grid_of(["seed=0,1", axis])


def test_a_config_is_not_resolved_for_each_point(monkeypatch):
    calls, resolve = [], expansion.Expansion.resolve
    monkeypatch.setattr(
        expansion.Expansion, "resolve", lambda *args: calls.append(1) or resolve(*args)
    )
    fixed = ["labels.root=${hydra:runtime.cwd}/data", "labels.picked='${oc.select:price,1}'"]
    assert len(grid_of(["seed=range(100)", "batch_size=range(1,11)", *fixed]).points) == 1000
    assert len(calls) == 1
