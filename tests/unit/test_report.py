import csv
import html
import io
import json
from dataclasses import replace

import pytest
from helpers import measured as ok
from helpers import stored
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from orchestrator import Results, Trial
from orchestrator.cli import main
from orchestrator.core import json_rows
from orchestrator.report import formats, labels
from orchestrator.report.scaling import scaling


def test_the_table_ranks_and_shows_only_what_varies():
    failed = Trial("c", "oom", "rank 0: no room", {"seed": 0, "batch_size": 4})
    faster = replace(ok("b", 0.002, batch_size=2), position=1)
    results = Results([failed, ok("a", 0.004, batch_size=1), faster])
    lines = formats.as_table(results).splitlines()
    assert lines[0].split() == ["#", "batch_size", "status", "samples/s", "speed-up", "step"]
    assert [line.split()[:4] for line in lines[2:5]] == [
        ["1", "2", "ok", "4,000"],
        ["2", "1", "ok", "2,000"],
        ["3", "4", "oom"],
    ]
    assert list(filter(None, lines[5:])) == [
        "#3 oom: rank 0: no room",
        "For the workload, set batch_size=2: it is 2.00x as fast as the baseline "
        "(too few runs for an",
        "  interval).",
        "Fastest: batch_size=2 (#1), 4,000 samples/s.",
        "Baseline: batch_size=1 (#2), 2,000 samples/s.",
        "batch_size=2 gives 2.00x against batch_size=1.",
        "Warning: 1 of 3 trials gave no result: 1 oom.",
    ]
    assert [row["id"] for row in json.loads(formats.as_json(results))] == ["b", "a", "c"]


def test_runs_within_each_others_noise_are_a_tie():
    results = Results(
        [ok("a", 1.0, 1.02, 1.04), ok("b", 1.01, 1.03, 1.04), ok("c", 2.0, 2.02, 2.04)]
    )
    assert [trial.id for trial in results.ties] == ["b"]
    assert "tie with #2" in formats.as_table(results)


def test_when_all_fail_there_is_no_best_and_causes_are_grouped():
    results = Results([Trial(str(n), "error", "same cause", {"seed": n}) for n in range(3)])
    text = formats.as_table(results)
    assert results.best is None
    assert text.count("same cause") == 1
    assert "#1, #2, #3 error: same cause\n\nNo trial of the workload succeeded." in text


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [("ok invalid oom", 0), ("invalid oom", 1), ("ok mismatch", 1), ("ok timeout", 1), ("", 1)],
)
def test_exit_status(statuses, expected):
    assert Results(Trial(status, status) for status in statuses.split()).exit_status == expected


@pytest.mark.parametrize("text", ["=SUM(A1)", "@x", "a|b", "[red]x[/red]", "<b>*x*</b>", "_a_ `b`"])
def test_users_text_stays_text(text):
    results = Results([ok("a", 1.0, name=text), ok("b", 2.0, name="\x1b[2Jplain")])
    table = formats.as_table(results)
    assert text in table
    assert "\x1b" not in table
    cell = next(csv.DictReader(io.StringIO(formats.as_csv(results))))["name"]
    assert cell == ("'" if text[0] in "=@" else "") + text
    tokens = MarkdownIt().enable("table").parse(formats.as_markdown(results))
    cells = [[(c.type, c.content) for c in token.children] for token in tokens if token.children]
    assert [("text", text)] in cells
    assert f">{html.escape(text)}</td>" in results._repr_html_()


def test_dlperfs_resnet50_throughputs_give_its_speed_ups(tmp_path, capsys):
    published = {1: 348.62, 4: 1226.38, 8: 2632.93, 16: 5115.40, 32: 10021.29}
    trials = [
        ok(str(n), 128 * n / rate, samples=128 * n, world_size=n, nodes=max(1, n // 8))
        for n, rate in published.items()
    ]
    (series,) = scaling(Results(trials))
    assert series.kind == "weak"
    assert [round(step.speedup, 2) for step in series.steps] == [1, 3.52, 7.55, 14.67, 28.75]
    assert main(["report", stored(tmp_path, trials), "--scaling", "--format=csv"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == ',32,28.75,89.8%,"10,021"'


def test_strong_scaling_holds_the_global_batch_and_one_rank_starts_every_layout():
    def row(world, step_time, samples, tensor=1):
        layout = {"tensor": tensor}
        return ok(
            f"{world}{samples}{tensor}",
            step_time,
            samples=samples,
            world_size=world,
            parallel=layout,
        )

    trials = [row(1, 8.0, 64), row(2, 5.0, 64), row(2, 10.0, 128), row(2, 4.0, 64, tensor=2)]
    found = {(s.kind, s.label): s.steps[-1].efficiency for s in scaling(Results(trials))}
    assert found == {
        ("weak", "parallel.tensor=1, 64 samples a rank"): 0.8,
        ("strong", "parallel.tensor=1, 64 samples a step"): 0.8,
        ("strong", "parallel.tensor=2, 64 samples a step"): 1.0,
    }


def test_a_dataframe_has_a_row_for_each_trial():
    frame = Results(
        [ok("a", 2.0, batch_size=1, status="mine"), ok("b", 1.0, batch_size=2)]
    ).to_dataframe()
    assert frame[["id", "status", "batch_size"]].values.tolist() == [["b", "ok", 2], ["a", "ok", 1]]
    assert frame["samples_per_s"].sum() == 12
    assert frame["config.status"][1] == "mine"


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_colour_unless_told_otherwise(tmp_path, capsys, monkeypatch, no_colour):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", no_colour)
    main(["report", stored(tmp_path, [ok("a", 1.0)])])
    assert ("\x1b[" in capsys.readouterr().out) == (not no_colour)


def test_equal_values_of_different_types_get_a_column():
    assert labels.varying([{"a": value, "b": 1} for value in (1, 1.0, True)]) == ["a"]


TEXTS = st.text(st.characters(exclude_categories=()), max_size=5) | st.just("caf\udce9")
VALUES = st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.none() | TEXTS


@given(st.dictionaries(TEXTS, VALUES | st.lists(VALUES, max_size=3), max_size=4))
def test_rows_are_read_and_written_as_the_standard_library_does(row):
    line = json.dumps(row)
    expected = repr(json.loads(line))
    assert repr(json_rows.loads(line.encode())) == expected
    assert repr(json.loads(json_rows.dumps(row).encode("ascii"))) == expected
