"""Seeded, made-up tokens go in wherever text enters, and no output may hold a piece of one."""

import gzip
import os
import random
import string
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver

PLACES = "variable referred literal key file query login label late flag header tracker uri"
EXPERIMENT = """
workload:
  logger: {{api_key: "{file}"}}
  header: "Authorization: Bearer {header}"
labels:
  source: "https://host/a?sig={label}"
"""


class Planted:
    def __init__(self, seed):
        draw = random.Random(seed)
        alphabets = ["0123456789abcdef", string.ascii_letters + string.digits]
        self.tokens = {
            place: "".join(draw.choices(draw.choice(alphabets), k=draw.randint(24, 48)))
            for place in PLACES.split()
        }
        self.env = {
            "PLANTED_TOKEN": self.tokens["variable"],
            "PLANTED_PLAINLY": self.tokens["referred"],
            "PLANTED_URL": f"redis://me:{self.tokens['uri']}@host/0",
        }
        self.printed = {}
        Path(".token").write_text(self.tokens["late"])
        Path("conf/experiment").mkdir(parents=True)
        Path("conf/experiment/mine.yaml").write_text(EXPERIMENT.format(**self.tokens))

    def run(self, *arguments, **env):
        driver = Driver(*(word.format(**self.tokens) for word in arguments), env=self.env | env)
        driver.finish()
        self.printed[str(len(self.printed))] = driver.stdout + driver.stderr
        return driver

    def leaks(self):
        outputs = dict(self.printed)
        for path in (p for p in Path("made").rglob("*") if p.is_file()):
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            outputs[str(path)] = data.decode("latin-1")
        return [
            (place, name)
            for place, token in self.tokens.items()
            for name, text in outputs.items()
            # Any eleven characters hold one of these. Shorter runs of digits occur by chance.
            if any(token[i : i + 9] in text for i in range(0, len(token) - 8, 3))
        ]


ORDINARY = {"tokens_per_sample": "10240000", "pad_token": "<|endoftext|>", "key": "sequence_length"}
LEAKY = [
    *custom("leaky.build"),
    *["--config-dir=conf", "experiment=mine", "device=cpu", *QUICK],
    "+env.PLANTED_API_KEY={literal}",
    "+workload.hub_token={key}",
    "+workload.password=${{oc.env:PLANTED_PLAINLY}}",
    "+workload.url='https://host/a?token={query}&b=1'",
    "+workload.repository='https://me:{login}@host/a.git'",
    *(f"+workload.{key}='{value}'" for key, value in ORDINARY.items()),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_no_output_of_a_sweep_holds_a_token(folder, seed):
    planted = Planted(seed)
    # A rank that dies cannot tell of a secret that only it has read.
    ends = "+workload.end=return,raise"
    trackers = ["track.tensorboard=made/board", "track.mlflow='nowhere://me:{tracker}@host'"]
    done = planted.run(*LEAKY, ends, "verify=false", "output=made/out", *trackers)
    assert [trial.status for trial in orchestrator.load("made/out")] == ["ok", "error"], done.stderr
    assert ORDINARY.items() <= orchestrator.load("made/out").best.config["workload"].items()
    assert "track.mlflow was not written" in done.stderr
    logs = "".join(path.read_text() for path in Path("made/out/logs").iterdir())
    assert "whole: <PLANTED_TOKEN> cut: <part of PLANTED_TOKEN>" in logs
    assert planted.leaks() == []


@pytest.mark.slow
def test_nor_of_a_plan(folder):
    planted = Planted(4)
    plan = ["plan", *LEAKY, "+workload.end=return"]
    assert "<HUB_TOKEN>" in planted.run(*plan, "--cfg=job", "--resolve").stdout
    assert "<HUB_TOKEN>" in planted.run(*plan, "--format=json").stdout
    assert planted.run(*plan, "--search", "--format=html", "output=made/plan").stdout
    assert "${oc.env:PLANTED_PLAINLY}" in Path("made/plan/planned.yaml").read_text()
    assert "PermissionError" in planted.run("plan", *LEAKY, "+workload.end=raise").stdout
    assert planted.leaks() == []


@pytest.mark.slow
def test_nor_of_a_hydra_app_under_the_launcher(folder):
    planted = Planted(5)
    Path("app.py").write_text(
        "import hydra, leaky\n"
        "@hydra.main(version_base=None)\n"
        "def main(config):\n"
        "    raise PermissionError(leaky.tell(*config.values()))\n"
        "main()\n"
    )
    overrides = ["+api_key={key}", "+url='https://host/a?token={query}'"]
    overrides.append("+password=${{oc.env:PLANTED_PLAINLY}}")
    command = [sys.executable, "app.py", "-m", "hydra/launcher=orchestrator", "hydra.sweep.dir=app"]
    command += [word.format(**planted.tokens) for word in overrides]
    done = subprocess.run(command, env=os.environ | planted.env, capture_output=True, text=True)
    # What Hydra itself writes and prints is the app's own.
    Path("app/orchestrator-results").rename("made")
    planted.printed["table"] = done.stdout
    assert "<API_KEY>" in orchestrator.load("made")[0].error
    assert planted.leaks() == []


@pytest.mark.slow
def test_nor_of_any_other_command_and_the_winner_runs_again(folder):
    planted = Planted(3)
    Path("made").mkdir()
    search = ["tune", *LEAKY, "+workload.end=return", "seed=0,1", "profile=true", "output=made/t"]
    done = planted.run(*search, "track.mlflow=sqlite:///made/mlflow.db")
    assert done.process.returncode == 0, done.stderr
    for name in ("table", "json", "csv", "markdown", "html"):
        assert planted.run("report", "made/t", f"--format={name}").stdout
    assert planted.run("compare", "made/t", "made/t").stdout
    for kind in ("command", "script"):
        command = "workload.command='python leaky.py --api-key {flag}'"
        known = "+env.PLANTED_PLAINLY=plain"
        planted.run(f"workload={kind}", command, known, *QUICK, f"output=made/{kind}")
        assert "<API_KEY>" in orchestrator.load(f"made/{kind}")[0].error
    Path(".token").write_text("short")
    planted.run(*LEAKY, "+workload.end=exit", "output=made/lost")
    assert "<PLANTED_TOKEN>" in orchestrator.load("made/lost")[0].error

    again = ["--config-dir=made/t", "--config-name=best", "output=made/again"]
    assert "${oc.env:PLANTED_PLAINLY}" in Path("made/t/best.yaml").read_text()
    assert planted.run(*again).process.returncode == 2
    names = {"PLANTED_API_KEY": "literal", "HUB_TOKEN": "key", "TOKEN": "query", "SIG": "label"}
    names |= {"API_KEY": "file", "AUTHORIZATION": "header", "URL_PASSWORD": "login"}
    done = planted.run(*again, **{name: planted.tokens[place] for name, place in names.items()})
    assert done.process.returncode == 0, done.stderr
    first, second = (orchestrator.load(f"made/{name}").best for name in ("t", "again"))
    assert (second.id, second.losses) == (first.id, first.losses)
    assert planted.leaks() == []
