"""A process under the overlay sees what a real folder would show, and changes nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ACTIONS = """
import glob, json, os, random, shutil, sqlite3, sys
from pathlib import Path

if len(sys.argv) > 2:
    from orchestrator.host.overlay import Overlay
    Overlay(sys.argv[2], ["/dev", os.path.dirname(os.getcwd())], os.getcwd()).install()

def database(path):
    with sqlite3.connect(path) as db:
        db.execute("create table if not exists t (x)")
        db.execute("insert into t values (1)")
        return db.execute("select count(*) from t").fetchone()[0]

def through_a_link(link, target):
    os.symlink(os.path.abspath(target), link)
    with open(link, "a") as file:
        file.write("linked")
    os.remove(link)

FILES = ["a.txt", "new.txt", "old/b.txt", "old/new.txt", "old/deep/c.txt", "made/d.txt"]
FOLDERS = ["old", "old/deep", "made", "moved"]
rng = random.Random(int(sys.argv[1]))
file, folder = lambda: rng.choice(FILES), lambda: rng.choice(FOLDERS)
ACTIONS = [
    lambda: Path(file()).write_text(str(rng.random())),
    lambda: open(os.path.abspath(file()), "a", 1).write("more\\n"),
    lambda: open(file(), "x").close(),
    lambda: Path(file()).read_text(),
    lambda: Path(file()).touch(),
    lambda: os.remove(file()),
    lambda: os.replace(file(), file()),
    lambda: shutil.copy2(file(), file()),
    lambda: os.truncate(file(), 1),
    lambda: os.mkdir(folder()),
    lambda: os.makedirs(folder(), exist_ok=True),
    lambda: os.rmdir(folder()),
    lambda: shutil.rmtree(folder()),
    lambda: os.path.exists("moved") or os.rename(rng.choice(["old", "made"]), "moved"),
    lambda: sorted(os.listdir(folder())),
    lambda: sorted(glob.glob("**/*.txt", recursive=True)),
    lambda: database("runs.db"),
    lambda: through_a_link("last", "kept.txt"),
]
seen = []
for _ in range(150):
    try:
        seen.append(rng.choice(ACTIONS)())
    except OSError:
        seen.append("failed")
seen.append({str(p): p.read_text() for p in Path().rglob("*.txt")})
print(json.dumps(seen))
"""


def folder_from_last_week(path):
    (path / "old/deep").mkdir(parents=True)
    for name in ("a.txt", "kept.txt", "old/b.txt", "old/deep/c.txt"):
        (path / name).write_text(f"the old {name}")
    return path


def contents(path):
    return {
        str(each): each.is_file() and (each.read_bytes(), each.stat().st_mtime_ns)
        for each in path.rglob("*")
    }


@pytest.mark.parametrize("seed", range(12))
def test_random_actions_give_a_real_folders_results_and_change_nothing(tmp_path, seed):
    def results(folder, *scratch):
        command = [sys.executable, "-B", "-c", ACTIONS, str(seed), *scratch]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        return json.loads(subprocess.check_output(command, cwd=folder, env=env))

    real, guarded = (folder_from_last_week(tmp_path / name) for name in ("real", "guarded"))
    before = contents(guarded)
    assert results(guarded, str(tmp_path / "scratch")) == results(real)
    assert contents(guarded) == before
