"""Resuming after data or a library has changed, and sweeping on a cache that is broken."""

import os
from pathlib import Path

import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver

pytestmark = pytest.mark.slow
SMALL = ["device=cpu", "verify=false", *QUICK]


def sweep(*overrides, output="out", **env):
    driver = Driver(*SMALL, *overrides, f"output={output}", env=env)
    assert driver.finish() == 0, driver.stdout + driver.stderr
    return orchestrator.load(output).best


def test_nested_data_and_imported_libraries_are_watched(folder, tmp_path_factory):
    site = tmp_path_factory.mktemp("env") / "site-packages"
    for name in ("used", "unused"):
        (site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (site / f"{name}.py").touch()
    Path("mine.py").write_text("import known, used\ndef build(root):\n    return known.linear()")
    Path("data/cat").mkdir(parents=True)
    Path("data/cat/0.txt").write_text("a")
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])

    def again():
        return sweep(*custom("mine.build"), "+workload.root=data", PYTHONPATH=path)

    first = again()
    (site / "unused-1.0.dist-info").rename(site / "unused-2.0.dist-info")
    assert again() == first
    Path("data/cat/0.txt").write_text("b")
    assert "the stored row was run again: data has changed" in again().notes
    (site / "used-1.0.dist-info").rename(site / "used-2.0.dist-info")
    assert "the stored row was run again: used was 1.0, and is now 2.0" in again().notes


def test_a_cache_that_cannot_be_written_costs_a_note(folder, tmp_path_factory):
    Path("file").touch()  # permissions would not stop root
    spare = tmp_path_factory.mktemp("tmp")
    best = sweep(ORCHESTRATOR_CACHE="file/cache", TMPDIR=str(spare))
    assert any("cannot be written" in note for note in best.notes)


def test_files_of_the_cache_that_were_cut_short_are_made_again(folder, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    env = {"ORCHESTRATOR_CACHE": str(cache), "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    first = sweep("capture=fused", **env)
    for output, files in [("libraries", "*.so"), ("all", "*")]:
        found = [path for path in cache.rglob(files) if path.is_file()]
        assert found
        for path in found:
            os.truncate(path, path.stat().st_size // 2)
        assert sweep("capture=fused", output=output, **env).losses == first.losses
