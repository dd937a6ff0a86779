"""What goes to a cluster, and how results come back. Nothing here starts Ray."""

import base64
import socket
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest
from helpers import ROOT, custom
from hypothesis import example, given
from hypothesis import strategies as st
from ray._private.runtime_env.packaging import create_package

from orchestrator import ConfigError
from orchestrator.cli import main
from orchestrator.host import shipping
from orchestrator.jobs import wire
from orchestrator.report import sinks

FILES = """
    a.py secrets.yaml vocab.json b.json data/x.txt data/vocab.json src/data/y.py src/ckpt/z.pt
    ckpt/w.pt src/secrets.yaml src/a.py
""".split()  # noqa: SIM905
PATTERNS = """
    /data/ data/ data data/* **/ckpt *.json !vocab.json secrets.yaml /secrets.yaml src/*.py
    !src/data *.p? #a.py !*.pt src/** !src !data/ src/* *
""".split()  # noqa: SIM905
IGNORED = st.lists(st.sampled_from(PATTERNS), max_size=4)


@pytest.fixture
def nowhere():
    """A port of the test's own, which refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@given(IGNORED, IGNORED, IGNORED)
@example(["secrets.yaml"], ["/data/", "**/ckpt", "*.json", "!vocab.json"], [])
@example(["secrets.yaml", "!src"], [], [])
@example(["src/*", "!src/data"], [], [])
def test_the_files_are_those_that_ray_would_ship(tmp_path_factory, git, ray, inner):
    folder = tmp_path_factory.mktemp("project")
    lists = {".gitignore": git, ".rayignore": ray, "src/.gitignore": inner}
    write(folder, dict.fromkeys(FILES, "x") | {k: "\n".join(v) for k, v in lists.items()})
    create_package(str(folder), package := folder.with_suffix(".zip"), include_gitignore=True)
    rays = {name for name in zipfile.ZipFile(package).namelist() if name in FILES}
    assert {path.as_posix() for path in shipping.files_to_ship(folder)} == rays


def test_a_python_without_tar_filters_unpacks_too(tmp_path, monkeypatch):
    write(tmp_path / "here", {"src/a.py": "x"})
    archive, extract = shipping.pack(tmp_path / "here"), tarfile.TarFile.extractall
    monkeypatch.delattr(tarfile, "data_filter", raising=False)  # as before 3.11.4
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda tar, path: extract(tar, path))
    shipping.unpack(archive, str(tmp_path / "there"))
    assert (tmp_path / "there/src/a.py").read_text() == "x"


def test_an_ignore_file_from_windows_is_read_or_refused(tmp_path):
    write(tmp_path, {"a.py": "", "secrets.yaml": ""})
    (tmp_path / ".gitignore").write_bytes("secrets.yaml\r\n".encode("utf-8-sig"))
    assert shipping.files_to_ship(tmp_path) == [Path("a.py")]
    (tmp_path / ".gitignore").write_bytes("secrets.yaml\r\n".encode("utf-16"))
    with pytest.raises(ConfigError, match="gitignore is not UTF-8"):
        shipping.files_to_ship(tmp_path)


def test_what_the_config_names_and_is_ignored_gets_a_warning(nowhere, folder, capsys):
    write(folder, {".gitignore": "data/\nspread.py", "data/a.txt": "", "kept/b.txt": ""})
    paths = ["+workload.a=data", "+workload.b=kept/b.txt"]
    assert main(["submit", f"--address={nowhere}", "--", *custom("spread.build"), *paths]) == 1
    *warnings, _ = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in warnings] == ["data", "spread.py"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("env_vars:\n  A: 1", "env_vars.A in quotes"),
        ("env_vars: [A]", "env_vars must be a dict"),
        ("env_vars:\n\tHF_TOKEN: q1w2e3r4t5", "env.yaml, line 2"),
        ("pip: [a]\npip: [b]", "duplicate key pip"),
        ("working_dir: .", "no working_dir"),
    ],
)
def test_a_wrong_runtime_environment_is_named(nowhere, folder, capsys, text, words):
    write(folder, {"env.yaml": text})
    assert main(["submit", f"--address={nowhere}", "--runtime-env=env.yaml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert "q1w2e3r4t5" not in line


def test_a_url_in_ray_address_is_for_submit_alone(nowhere, folder, capsys, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nowhere)
    assert main(["submit"]) == 1
    assert f"cannot reach Ray's Jobs API at {nowhere}" in capsys.readouterr().err
    assert main(["ray.num_cpus=1", "tune.budget=1"]) == 2  # it got past the address
    assert "tune.budget is for" in capsys.readouterr().err
    monkeypatch.setenv("RAY_ADDRESS", address := nowhere.removeprefix("http://"))
    assert main(["submit"]) == 2
    assert f"RAY_ADDRESS={address}: expected a URL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "anchored", "is_local"),
    [
        ("sqlite:///a.db", "sqlite:////here/a.db", True),
        ("sqlite:////else/a.db", "sqlite:////else/a.db", True),
        ("file:runs", "file:/here/runs", True),
        ("file:///else", "file:///else", True),
        ("board", "/here/board", True),
        ("http://localhost:5000", "http://localhost:5000", True),
        ("http://mlflow:5000", "http://mlflow:5000", False),
        ("s3://bucket/board", "s3://bucket/board", False),
        ("databricks", "databricks", False),
    ],
)
def test_where_a_tracker_is(target, anchored, is_local):
    assert sinks.anchored({"a": target, "b": None}, Path("/here")) == {"a": anchored}
    assert sinks.is_local(target) == is_local


def record(number, name="-"):
    packed = base64.b64encode(zlib.compress(f"row {number}".encode() * 9)).decode()
    return f"@orchestrator-data {number} {name} {packed}\n"


@given(st.lists(st.integers(0, 900), min_size=4, max_size=4).map(sorted))
def test_a_log_cut_anywhere_gives_each_whole_record_and_no_rubbish(cuts):
    log = "".join(f"[{n}/9] trial done.\n{record(n)}" for n in range(1, 10))
    reader, found = wire.LogReader(), set()
    for part in (log[cuts[0] : cuts[2]], log[cuts[1] : cuts[3]]):
        records, lines = reader.news(part)
        found |= {one.number for one in records}
        assert {n for n in range(1, 10) if record(n) in part} <= found
        assert all(one.content.startswith(b"row %d" % one.number) for one in records)
        assert all(line.endswith(".") for line in lines)


def test_a_record_of_the_first_release_is_read():
    assert wire.read(record(1).replace(" 1 ", " ")) == (None, "-", b"row 1" * 9)


def test_submit_report_and_compare_need_nothing_of_linux(nowhere, folder):
    """Our own modules see a system without its calls. The libraries are loaded before."""
    program = f"""
import os, select, signal, sys
import filelock, hydra, psutil, ray.job_submission, rich.console, jinja2

for module, names in [
    (os, "fork getuid killpg memfd_create pread register_at_fork sched_getaffinity setsid"),
    (signal, "SIGHUP SIGKILL SIGPIPE SIGUSR1 SIGCHLD"),
    (select, "poll epoll"),
]:
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
sys.platform = "darwin"
sys.addaudithook(lambda what, of: what == "open" and "/proc/" in str(of[0]) and sys.exit(of))
from orchestrator.cli import main

stored = "{ROOT}/tests/stored/format-1"
commands = [["report", stored, "--format=html"], ["compare", stored, stored]]
commands += [["submit", "--address={nowhere}"], [], ["plan"]]
print([main(command) for command in commands])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 0, 1, 1, 1]\n"), done.stderr
    *_, submitted, swept, planned = done.stderr.splitlines()
    assert "cannot reach" in submitted
    assert "only on Linux" in swept
    assert "only on Linux" in planned
