"""Whether a stored row still holds, and the care of the compile cache."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import ConfigError, Trial
from orchestrator.core.spec import Spec
from orchestrator.driver.store.freshness import Freshness
from orchestrator.host import cache, fingerprints, libraries

FILES = ["data/top.txt", "data/cat/0.txt", "data/cat/1.txt", "data/dog/old/0.txt"]
EDITS = [
    lambda path: path.write_text("b"),
    lambda path: path.unlink(),
    lambda path: path.rename(path.with_name("renamed.txt")),
    lambda path: path.with_name("new.txt").touch(),
]


def row_over(folder, files=FILES):
    for path in (folder / name for name in files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a")
    spec = Spec(workload={"root": str(folder / "data")})
    return Trial("a", "ok", sources=fingerprints.named_by(spec, Path.cwd()))


@given(st.sampled_from(FILES), st.sampled_from(EDITS))
def test_any_edit_at_any_depth_outdates_the_row(tmp_path_factory, name, edit):
    row = row_over(folder := tmp_path_factory.mktemp("user"))
    os.utime(folder / name, (0, 0))  # as a copy or a checkout would
    assert Freshness([]).what_changed(row) is None
    edit(folder / name)
    assert Freshness([]).what_changed(row) == f"{folder}/data has changed"


def test_a_folder_beyond_the_bound_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_NESTED", 5)
    row = row_over(tmp_path, [f"data/a/{n}.txt" for n in range(6)])
    (warning,) = Freshness([]).unchecked(row)
    assert f"only the first 5 files in {tmp_path}/data" in warning


def test_a_row_of_the_first_release_is_held_against_nested_files_times(tmp_path):
    row = row_over(tmp_path)
    row.sources = {name: mark for name, mark in row.sources.items() if not name.endswith("**")}
    row.finished_at = "2999-01-01T00:00:00+00:00"
    assert Freshness([]).what_changed(row) is None
    row.finished_at = "2001-01-01T00:00:00+00:00"
    assert Freshness([]).what_changed(row)


def test_libraries_are_held_against_the_nodes_own():
    installed = libraries.installed()
    assert installed["pytest"] == pytest.__version__
    row = Trial("a", "ok", environment={"libraries": {"timm": "1.0"}})
    assert Freshness([{"libraries": {"timm": "1.0", "other": "2"}}]).what_changed(row) is None
    changed = Freshness([{"libraries": {"timm": "1.1"}}]).what_changed(row)
    assert changed == "timm was 1.0, and is now 1.1"


def test_the_cache_loses_what_was_used_longest_ago(tmp_path):
    for name, hours in {"old": 9, "middle": 5, "recent": 1, "in_use": 0}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (time.time() - 3600 * hours,) * 2)
    cache.trim(tmp_path, 250)
    assert sorted(os.listdir(tmp_path)) == ["in_use", "recent"]
    cache.trim(tmp_path, 1)
    assert os.listdir(tmp_path) == ["in_use"]


def test_the_caches_size_is_read_or_refused(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE_SIZE", "2GiB")
    assert cache.most_bytes() == 2 * 2**30
    monkeypatch.setenv("ORCHESTRATOR_CACHE_SIZE", "plenty")
    with pytest.raises(ConfigError, match="ORCHESTRATOR_CACHE_SIZE=plenty"):
        cache.most_bytes()


@given(st.floats(0, 0.999))
def test_a_library_cut_anywhere_is_damaged(tmp_path_factory, share):
    whole = Path(sys.modules["psutil._psutil_linux"].__file__)
    data = whole.read_bytes()
    (cut := tmp_path_factory.mktemp("cache") / "a.so").write_bytes(data[: int(len(data) * share)])
    assert cache.is_damaged_binary(str(cut))
    assert not cache.is_damaged_binary(str(whole))


def test_a_precompiled_header_is_not_taken_for_a_damaged_library(tmp_path):
    (header := tmp_path / "a.h").write_text("int f();")
    subprocess.run(["g++", "-x", "c++-header", header], check=True)
    assert not cache.is_damaged_binary(f"{header}.gch")
    Path(f"{header}.gch").write_bytes(b"")
    assert cache.is_damaged_binary(f"{header}.gch")


def test_modules_count_whether_they_were_loaded_before_the_fork_or_after(tmp_path):
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").touch()
    program = """
import early, psutil
from orchestrator.host import modules
from orchestrator.host.fingerprints import is_users
modules.remember(is_users)
import late, yaml
assert {"early", "late", "psutil", "yaml"} <= modules.packages()
assert {early.__file__, late.__file__} <= set(own := modules.files(is_users, None))
for package in (psutil, yaml):
    assert package.__file__ in set(modules.files(is_users, package.__name__)) - set(own)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
