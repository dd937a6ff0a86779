"""The parts of `plan` that need no trace, against formulas."""

import random
from dataclasses import replace
from functools import cache

import pytest

from orchestrator.config.hardware import read_hardware, write_hardware
from orchestrator.core.errors import ConfigError
from orchestrator.core.gpus import GPUS
from orchestrator.core.hardware import Constants, Hardware, of_gpu
from orchestrator.core.trace import MEMORY, PLAIN, PRODUCT, Kernel, Requests
from orchestrator.driver.plan.costs import Kernels, collective_seconds
from orchestrator.driver.plan.fitting import fit
from orchestrator.driver.plan.strategy import Group
from orchestrator.driver.plan.timing import pipeline_ends
from orchestrator.driver.plan.traces import scaled

FULL_RATES = dict.fromkeys(
    ("product_efficiency", "memory_efficiency", "link_efficiency", "network_efficiency"), 1.0
)
NO_DELAYS = dict.fromkeys(
    ("kernel_s", "throttling_s", "collective_s", "link_hop_s", "network_hop_s"), 0.0
)
IDEAL = Hardware(
    memory_gb_per_s=1000,
    tflops={"fp32": 10, "bf16": 100},
    best_product=1.0,
    link_gb_per_s=100,
    network_gb_per_s=40,
    constants=Constants(**FULL_RATES, **NO_DELAYS),
)


def product(side, dtype="bfloat16", **more):
    return Kernel(PRODUCT, dtype, 2 * side**3, 6 * side**2, 1, side, side, **more)


def test_large_kernels_run_at_the_peaks():
    seconds = Kernels(IDEAL, "bf16", 1).seconds
    assert seconds(product(2**15)) == pytest.approx(2 * 2**45 / 100e12, rel=0.01)
    assert seconds(product(2**15, "float32")) == pytest.approx(2 * 2**45 / 10e12, rel=0.01)
    assert seconds(Kernel(MEMORY, "", 0, 5e9)) == pytest.approx(5e-3)


def test_small_or_unaligned_products_run_at_a_lower_rate():
    seconds = Kernels(IDEAL, "bf16", 1).seconds
    rates = [2 * side**3 / seconds(product(side)) for side in (128, 512, 2048, 8192)]
    assert rates == sorted(rates) and rates[0] < 0.1 * rates[-1]
    assert seconds(product(4096, is_aligned=False)) > 2 * seconds(product(4096))


@pytest.mark.parametrize(
    ("group", "kind", "expected"),
    [
        # Within a node of eight, a ring sends 7/8 of the whole, and an all-reduce twice that.
        (Group(8, 1), "all_gather", 7 / 8 / 100),
        (Group(8, 1), "all_reduce", 2 * 7 / 8 / 100),
        # One ring through two nodes has their whole network.
        (Group(16, 1), "reduce_scatter", 15 / 16 / 40),
        # Eight groups, each with one rank in a node, share it.
        (Group(4, 8), "all_reduce", 2 * 3 / 4 / 5),
        (Group(2, 8), "send", 1 / 5),
        (Group(2, 4), "send", 1 / 100),
        (Group(1, 1), "all_reduce", 0),
    ],
)
def test_a_gigabyte_takes_the_slowest_link_on_its_way(group, kind, expected):
    assert collective_seconds(IDEAL, group, 8, kind, 1e9) == pytest.approx(expected)


@pytest.mark.parametrize("keeps_all", [False, True])
@pytest.mark.parametrize(("stages", "count"), [(1, 5), (4, 1), (4, 8), (3, 100)])
def test_equal_stages_have_the_textbook_bubble(stages, count, keeps_all):
    ends = pipeline_ends([1.0] * stages, [2.0] * stages, count, keeps_all=keeps_all)
    assert max(ends) == 3 * (count + stages - 1)


def longest_path(forward, backward, count):
    """Through 1F1B's dependencies, from the last backward pass of the first stage."""
    last = len(forward) - 1

    @cache
    def forwarded(stage, n):
        if stage < 0 or n < 0:
            return 0
        before = (
            forwarded(stage - 1, n),
            forwarded(stage, n - 1),
            ended(stage, n - last + stage - 1),
        )
        return max(before) + forward[stage]

    @cache
    def ended(stage, n):
        if stage > last or n < 0:
            return 0
        ahead = forwarded(stage, min(count - 1, n + last - stage))
        return max(ended(stage + 1, n), ended(stage, n - 1), ahead) + backward[stage]

    return ended(0, count - 1)


@pytest.mark.parametrize("seed", range(20))
def test_uneven_stages_end_with_the_longest_path(seed):
    rng = random.Random(seed)
    forward = [rng.uniform(1, 2) for _ in range(rng.randint(2, 6))]
    backward = [2 * seconds for seconds in forward]
    # Beyond three times the stages, it extrapolates.
    for count, slack in ((rng.randint(1, 3 * len(forward)), 1e-9), (40, 0.02)):
        expected = pytest.approx(longest_path(forward, backward, count), rel=slack)
        assert pipeline_ends(forward, backward, count, keeps_all=False)[0] == expected


def test_a_fit_finds_planted_constants_in_spite_of_an_outlier():
    rng = random.Random(0)
    cases = [(10 ** rng.uniform(3, 6), 10 ** rng.uniform(-2, 1)) for _ in range(40)]
    measured = [launches * 30e-6 + work / 0.4 for launches, work in cases]
    measured[0] *= 10

    def ratios(c):
        predicted = (n * c.launch_s + work / c.product_efficiency for n, work in cases)
        return [a / b for a, b in zip(predicted, measured, strict=True)]

    start = Constants(launch_s=10e-6, product_efficiency=0.9)
    found = fit(start, ["launch_s", "product_efficiency", "kernel_s"], ratios, doubt=3).constants
    assert (found.launch_s, found.product_efficiency) == pytest.approx((30e-6, 0.4), rel=0.03)
    assert found.kernel_s == start.kernel_s


def described(tmp_path, text, encoding="utf-8"):
    (tmp_path / "ours.yaml").write_text(text, encoding)
    return read_hardware(str(tmp_path / "ours.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_only_what_it_names_of_a_known_gpu(tmp_path, encoding):
    text = "like: h100\r\nmemory: 94GiB\r\ntflops: {bf16: 800}\r\nconstants: {launch_s: 1e-5}\r\n"
    usual = of_gpu(GPUS["h100"])
    assert described(tmp_path, text, encoding) == replace(
        usual,
        name="ours",
        memory=94 * 2**30,
        tflops=usual.tflops | {"bf16": 800},
        constants=replace(usual.constants, launch_s=1e-5),
    )


def test_written_hardware_is_read_back(tmp_path):
    written = replace(of_gpu(GPUS["b200"]), name="${ours}: 1")
    write_hardware(written, tmp_path / "out.yaml")
    assert read_hardware(str(tmp_path / "out.yaml")) == written


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "must be given"),
        ("- h100", "`key: value`"),
        ("h100", "`key: value`"),
        ("like: h101", "h100"),
        ("like: h100\nlink_gb_per_sec: 3", "link_gb_per_sec"),
        ("like: h100\nlink_gb_per_s: 0", "link_gb_per_s"),
        ("like: h100\nlink_gb_per_s:", "link_gb_per_s"),
        ("like: h100\nmemory: 1GB\nmemory: 2GB", "duplicate key memory"),
        ("like: h100\ntflops: {bf17: 3}", "bf17"),
        ("like: h100\ntflops: 3", "tflops"),
        ("like: h100\nconstants: {lunch_s: 1}", "constants.lunch_s"),
        ("like: [h100", "line 1"),
        ("memory: 80GB", "memory_gb_per_s, tflops"),
    ],
)
def test_a_wrong_file_gets_one_line_with_its_name_and_the_cause(tmp_path, text, named):
    with pytest.raises(ConfigError, match=r"^.*ours\.yaml[^\n]*$") as error:
        described(tmp_path, text)
    assert named in str(error.value)


def test_traces_with_more_chunks_in_a_larger_batch_are_scaled():
    def trace(batch):
        kernels = [Kernel(MEMORY, "", 0, 100)] * batch + [Kernel(PRODUCT, "", 7 * batch, 9)]
        update = {"work": {"kernels": kernels, "messages": [], "views": 0}}
        return {"units": [], "calls": [], "weights": [], "update": update}

    found = scaled((2, 16), [trace(2), trace(16)], 8)["update"]["work"]["kernels"]
    assert len(found) == 9
    assert (sum(k.flops for k in found), sum(k.bytes for k in found)) == pytest.approx((56, 809))


def test_the_requests_of_chunked_code_go_with_the_batch_but_for_gradients():
    def trace(batch):
        requests = Requests([8.0, -8.0] * batch, [4.0 * batch, 100.0, -4.0 * batch], [1])
        idle = {"kernels": [], "messages": [], "views": 0}
        passes = {"forward": idle, "backward": idle, "recomputed": {}, "memory": {}}
        unit = dict.fromkeys(("eager", "fused"), passes | {"requests": {PLAIN: requests}})
        return {"units": [unit], "calls": [], "weights": [], "update": None}

    (unit,) = scaled((2, 16), [trace(2), trace(16)], 8)["units"]
    forward, backward, gradients = unit["eager"]["requests"][PLAIN]
    assert sum(size for size in forward if size > 0) == pytest.approx(8 * 8) and not sum(forward)
    assert (backward, gradients) == (pytest.approx([32, 100, -32]), [1])
