import json
import math
import resource
import signal

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator import ConfigError, Trial, session
from orchestrator.core.errors import StoreError
from orchestrator.driver.store import results_folder
from orchestrator.host.redaction import redact


def fill(folder, *trials):
    with results_folder.writing(folder) as writer:
        for trial in trials:
            writer.append(trial)


@given(st.lists(st.text(), min_size=1, max_size=3), st.integers(0, 2000))
def test_a_crash_at_any_byte_loses_only_the_row_being_written(tmp_path_factory, errors, cut):
    folder = tmp_path_factory.mktemp("store")
    trials = [Trial(str(number), "error", error) for number, error in enumerate(errors)]
    fill(folder, *trials)
    rows = (folder / "results.jsonl").read_bytes()
    kept, ends = rows[:cut], [at for at, byte in enumerate(rows) if byte == ord("\n")]
    (folder / "results.jsonl").write_bytes(kept)
    whole = trials[: sum(len(kept) >= end for end in ends)]
    assert list(results_folder.read(folder).values()) == whole
    fill(folder, Trial("next", "lost"))
    assert list(results_folder.read(folder).values()) == [*whole, Trial("next", "lost")]


def test_a_last_row_without_its_newline_is_kept(tmp_path):
    fill(tmp_path, Trial("a", "oom"))
    (rows := tmp_path / "results.jsonl").write_text(rows.read_text().strip())
    assert list(results_folder.read(tmp_path)) == ["a"]
    fill(tmp_path, Trial("b", "oom"))
    assert list(results_folder.read(tmp_path)) == ["a", "b"]


def test_no_room_for_the_report_costs_a_warning(tmp_path, capsys):
    results = orchestrator.load(ROOT / "tests/stored/format-1")
    (tmp_path / "report.html").write_text("of an earlier sweep")
    (tmp_path / ".report.html").symlink_to("/dev/full")
    with results_folder.writing(tmp_path) as writer:
        session.write_report(writer, results)
    assert "report.html: No space left on device" in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    fill(tmp_path, Trial("a", "oom"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before = (tmp_path / "results.jsonl").read_bytes()
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(StoreError, match=r"results\.jsonl.*intact"):
            fill(tmp_path, Trial("b", "oom"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (tmp_path / "results.jsonl").read_bytes() == before


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    with results_folder.writing(tmp_path) as writer:
        writer.append(Trial("a", "oom"))
        with pytest.raises(ConfigError, match="in use by another sweep"):
            fill(tmp_path)
        assert [trial.id for trial in orchestrator.load(tmp_path)] == ["a"]


def test_unreadable_folders_are_named(tmp_path):
    with pytest.raises(ConfigError, match="not a results folder"):
        orchestrator.load(tmp_path)
    fill(tmp_path, Trial("a", "oom"))
    with (tmp_path / "results.jsonl").open("a") as rows:
        rows.write("{oops\n")
    with pytest.raises(ConfigError, match="line 2"):
        orchestrator.load(tmp_path)
    (tmp_path / "manifest.json").write_text('{"orchestrator_results": 99}')
    with pytest.raises(ConfigError, match="format 99"):
        fill(tmp_path)


def test_secrets_and_nan_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_private")
    trial = Trial(
        "a", "error", "bad hf_very_private", {"key": ["hf_very_private"]}, losses=[math.nan]
    )
    fill(tmp_path, trial)
    row = json.loads((tmp_path / "results.jsonl").read_text(), parse_constant=pytest.fail)
    assert (row["error"], row["config"], row["losses"]) == (
        "bad <HF_TOKEN>",
        {"key": ["<HF_TOKEN>"]},
        [None],
    )


def test_rows_from_before_an_edit_are_marked(tmp_path):
    fill(
        tmp_path,
        Trial("a", "oom", sources={"model.py": "1"}, finished_at="2026-01-01"),
        Trial("b", "oom", sources={"model.py": "2"}, finished_at="2026-01-02"),
    )
    assert [t.notes for t in orchestrator.load(tmp_path)] == [
        ["measured with an earlier version of model.py"],
        [],
    ]


def test_a_urls_password_is_not_stored():
    assert redact(["track.mlflow=https://me:pw@host/a:b@c"]) == [
        "track.mlflow=https://<login>@host/a:b@c"
    ]
