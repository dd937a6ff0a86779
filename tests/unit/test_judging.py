"""Sketches, and the judgement of them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.spec import Spec
from orchestrator.driver.verify.judge import judge, judge_curve
from orchestrator.driver.verify.reference import pairs_for
from orchestrator.runtime.tasks.verify.sketch import Part, prescribe, sketch

SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=4) | st.just([40_000])


def shards(tensor, dim, at):
    for start, part in zip((0, at), tensor.tensor_split([at], dim), strict=True):
        starts = tuple(start if each == dim else 0 for each in range(tensor.dim()))
        yield Part(part, tuple(tensor.shape), starts)


@given(SHAPES, st.data())
def test_shards_add_up_to_the_whole_and_get_its_prescribed_values(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    at = data.draw(st.integers(0, shape[dim]))
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(at))
    parts = [sketch(part) for part in shards(whole, dim, at)]
    assert [a + b for a, b in zip(*parts, strict=True)] == pytest.approx(sketch(Part.whole(whole)))
    prescribe(Part.whole(whole), 7, 2.0**-9)
    low = torch.empty(shape, dtype=torch.bfloat16)
    for part in shards(low, dim, at):
        prescribe(part, 7, 2.0**-9)
    assert torch.equal(low.float(), whole) and whole.all()


@given(st.integers(0, 1000), st.sampled_from(["dense", "rank one", "one element"]))
def test_a_sketch_is_as_long_as_its_tensor(seed, kind):
    left, right = torch.randn(2, 300, 200, generator=torch.Generator().manual_seed(seed))
    tensor = {"dense": left, "rank one": left[:, :1] * right[:1], "one element": left == left.max()}
    *values, square = sketch(Part.whole(tensor[kind]))
    assert square == pytest.approx(float(tensor[kind].double().square().sum()))
    assert 0.4 < math.hypot(*values) / math.sqrt(square) < 2


def test_a_sparse_gradient_has_the_sketch_of_the_dense_one():
    dense = torch.randn(50, 6) * (torch.arange(50) % 7 == 0)[:, None]
    assert sketch(Part.whole(dense.to_sparse(1))) == pytest.approx(sketch(Part.whole(dense)))


@pytest.mark.parametrize(("error", "agrees"), [(0.02, True), (0.2, False)])
def test_a_gradient_that_cancels_once_is_judged_by_its_usual_size(error, agrees):
    def report(*biases):
        rest = {"loss": 1.0, "update": {}, "decay": 0.0, "stale": [], "state": {}}
        steps = [{"gradient": {"bias": [bias], "weight": [3.0]}, **rest} for bias in biases]
        facts = {"replica": 0, "stage": 0, "roundings": {}, "prescribed": True, "moving": []}
        return {"steps": steps, **facts}

    found = judge(Spec(precision="bf16"), [report(1, -1, error)], report(1, -1, 0.0))
    assert (not found.problems) is agrees


def test_a_curve_may_part_only_as_far_as_rounding_parts_it():
    reference = [2.0] * 20
    parting = [2.0 + 1e-7 * 2**step for step in range(20)]
    jumping = [2.0] * 10 + [2.1] * 10
    assert judge_curve(Spec(), parting, reference).problems[0].step == 11
    assert not judge_curve(Spec(), parting, reference, [parting]).problems
    assert judge_curve(Spec(), jumping, reference, [parting]).problems[0].step == 10


def test_a_reference_that_does_not_fit_shrinks_and_then_leaves_the_gpu():
    pairs = list(pairs_for(Spec(batch_size=64, device="cuda", precision="bf16", world_size=2)))
    found = [(p.trial.batch_size, p.reference.checkpointing, p.reference.device) for p in pairs]
    sizes = [(size, False, "cuda") for size in (32, 8, 2, 1)]
    assert found == [(64, False, "cuda"), (64, True, "cuda"), *sizes, (2, False, "cpu")]
    assert all(pair.trial.samples_per_step == pair.reference.samples_per_step for pair in pairs)
