"""Jobs on a real head: behind a gateway, with a rotated log, with trackers, and from Python."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
from helpers import custom
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orchestrator
from benchmarks.harness.processes import QUICK, Driver, wait_for
from benchmarks.harness.ray_nodes import BIN, Nodes

SPREAD = [*custom("spread.build"), "device=cpu", "verify=false", "output=out", *QUICK]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with Nodes("--num-cpus=2", dashboard=True) as cluster:
        yield cluster


@pytest.fixture
def gateway(nodes):
    """A reverse proxy. `fault(method, path, forward)` may give a status in the head's place."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # an S3 client waits for `100 Continue`

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers) | {"Host": nodes.url.removeprefix("http://")}
            if "Authorization" in headers:  # a URL's login is for the gateway
                headers["Authorization"] = f"Bearer {nodes.env['RAY_AUTH_TOKEN']}"

            def forward():
                url = nodes.url + self.path
                return requests.request(self.command, url, data=body, headers=headers)

            status, content = server.fault(self.command, self.path, forward), b"<html>\n</html>\n"
            if status == "drop":
                self.close_connection = True
                return
            if not status:
                reply = forward()
                status, content = reply.status_code, reply.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def command(nodes, *arguments, status=0, **env):
    driver = Driver(*arguments, env=nodes.env | env)
    assert driver.finish() == status, driver.stderr
    return driver


def log_of(nodes):
    job = json.loads(Path("out/job.json").read_text())["id"]
    return nodes.home / f"t/session_latest/logs/job-driver-{job}.log"


def losses():
    return sorted(trial.losses[0] for trial in orchestrator.load("out"))


def test_a_gateways_errors_are_outlasted_and_local_trackers_are_written_here(
    nodes, gateway, folder
):
    seen = []

    def fault(method, path, forward):
        seen.append(method)
        if method == "PUT" and seen.count("PUT") == 1:
            return "drop"
        if method == "POST" and seen.count("POST") == 1:
            forward()
            return 504
        return (None, None, 502, None, 503)[len(seen) % 5]

    gateway.fault = fault
    trackers = ["track.mlflow=sqlite:///mlflow.db", "track.tensorboard=board"]
    done = command(
        nodes, "submit", "--", *SPREAD, "+workload.n=1,2", *trackers, RAY_ADDRESS=gateway.url
    )
    assert losses() == [1, 2]
    assert seen.count("POST") > 1
    assert "warning" not in done.stderr

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("out").experiment_id])
    assert sorted(run.data.metrics["loss"] for run in runs) == [1, 2]
    best = orchestrator.load("out").best
    assert EventAccumulator(f"board/{best.id}").Reload().Scalars("loss")[0].value == best.losses[0]


def test_a_tracker_at_a_uri_is_written_by_the_job_or_else_here(nodes, gateway, s3, folder):
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    submit = ["submit", f"--address={nodes.url}", "--runtime-env=env.yaml", "--", *SPREAD]
    gateway.fault = lambda *_: 403
    refused = {"AWS_ENDPOINT_URL": gateway.url}
    for writer, there, here in [("job", {}, refused), ("submitter", refused, {})]:
        Path("env.yaml").write_text(json.dumps({"env_vars": variables | there}))
        done = command(nodes, *submit, f"track.tensorboard=s3://bucket/{writer}", **here)
        assert len(s3.find(f"bucket/{writer}")) == 1
        assert done.stderr.count("was not written") == (writer == "submitter")
    assert not Path("s3:").exists()


def test_results_outlast_the_jobs_log(nodes, gateway, folder, tmp_path_factory):
    signals = tmp_path_factory.mktemp("signals")
    (signals / "hold-2").touch()
    arguments = [*SPREAD, "+workload.n=1,2", f"+workload.signals=at:{signals}"]
    command(nodes, "submit", f"--address={gateway.url}", "--no-wait", "--", *arguments)
    log = log_of(nodes)
    wait_for(lambda: log.exists() and "[1/2]" in log.read_text())
    log.write_text("")  # as logrotate's copytruncate does
    (signals / "hold-2").unlink()
    wait_for(lambda: "SUCCEEDED" in command(nodes, "job", "status", "out").stdout)

    gateway.fault = lambda method, path, forward: None if "/v0/" not in path else 404
    assert "results may be missing" in command(nodes, "job", "fetch", "out").stderr
    assert losses() == [2]
    gateway.fault = lambda *_: None
    log.write_text(log.read_text()[-30:])
    assert "warning" not in command(nodes, "job", "attach", "out").stderr
    assert losses() == [1, 2]
    assert len(list(Path("out/logs").glob("*-rank0.log"))) == 2


def test_secrets_reach_the_ranks_and_no_log_or_folder(nodes, gateway, folder):
    Path("keyed.py").write_text(
        "import os, spread\n"
        "def build(login, **_):\n"
        "    print(login, dict(os.environ))\n"
        "    return spread.build(n=len(login + os.environ['WANDB_API_KEY']))\n"
    )
    Path("env.yaml").write_text("env_vars: {HUB_SECRET: Zq81mmXw20ppLk}")
    planted = ["a1B2c3D4$HOME9x8Y7z6W", "hf_Q7w6E5r4T3y2U1", "g8Hj2Kl4Mn6Bv", "Zq81mmXw20ppLk"]
    address = gateway.url.replace("://", f"://me:{planted[2]}@")
    arguments = [
        *SPREAD,
        "workload._target_=keyed.build",
        f"+env.WANDB_API_KEY='{planted[0]}'",
        f"+workload.login={planted[1]}",
        "+workload.hub='${oc.env:HUB_SECRET}'",
        "+workload.other='${oc.env:RAY_AUTH_TOKEN}'",
    ]
    flags = [f"--address={address}", "--runtime-env=env.yaml"]
    done = command(nodes, "submit", *flags, "--", *arguments, HF_TOKEN=planted[1])
    assert losses() == [len(planted[0] + planted[1])]
    assert "set RAY_ADDRESS" in command(nodes, "job", "status", "out", status=2).stderr
    status = command(nodes, "job", "status", "out", RAY_ADDRESS=address)
    journal = log_of(nodes).read_text()
    files = [path.read_text() for path in Path("out").rglob("*") if path.is_file()]
    everything = "".join([*files, journal, done.stdout, done.stderr, status.stdout])
    assert [secret for secret in planted if secret[:8] in everything] == []
    assert "9x8Y7z6W" not in everything


def test_too_much_to_ship_gets_one_line(nodes, gateway, folder):
    with open("weights.bin", "wb") as large:
        large.truncate(120 * 2**20)
    submit = ["submit", f"--address={gateway.url}", "--no-wait"]
    (line,) = command(nodes, *submit, "--", *SPREAD, status=2).stderr.splitlines()
    assert "weights.bin" in line
    assert not Path("out/job.json").exists()

    os.truncate("weights.bin", 99 * 2**20)
    gateway.fault = lambda method, *_: method == "PUT" and 413
    (line,) = command(nodes, *submit, "--", *SPREAD, status=2).stderr.splitlines()
    assert "too large for the cluster or its gateway" in line
    gateway.fault = lambda *_: None
    command(nodes, *submit, "--", *SPREAD)
    assert "STOPPED" in command(nodes, "job", "stop", "out").stdout


def test_submit_in_python(nodes, folder):
    Path("main.py").write_text(f"""
import orchestrator

def build(n):
    import spread
    return spread.build(n)

settings = {{"workload.n": "choice(3,4)", "verify": False, "output": "out", "measure.repeats": 1}}
job = orchestrator.submit(settings, workload=build, wait=False)
print(sorted(trial.losses[0] for trial in orchestrator.Job("out").wait(quiet=True)), job.status())
try:
    orchestrator.submit(["tune.budget=3"], address="{nodes.url}", quiet=True)
except orchestrator.ConfigError as error:
    print(error)
""")
    env = os.environ | nodes.env | {"RAY_ADDRESS": nodes.url}
    done = subprocess.run([sys.executable, "main.py"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("[3.0, 4.0] SUCCEEDED\nthe job failed: a sweep runs its whole")


def test_a_search_runs_under_uv_and_its_winner_can_be_submitted(nodes, folder):
    uv = f"{BIN}/uv run --offline --no-project --python {sys.executable} python"
    Path("env.yaml").write_text(f"py_executable: {uv}")
    submit = ["submit", f"--address={nodes.url}"]
    command(nodes, *submit, "--runtime-env=env.yaml", "--", "tune", *SPREAD, "+workload.n=1,2")
    assert uv in log_of(nodes).read_text()
    best = orchestrator.load("out").best
    command(nodes, *submit, "--", "--config-dir=out", "--config-name=best", "output=again")
    assert orchestrator.load("again").best.losses[0] == best.losses[0]


def test_a_cluster_without_authentication(folder):
    env = {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""}
    with Nodes("--num-cpus=1", dashboard=True, env=env) as nodes:
        submit = ["submit", f"--address={nodes.url}", "--", *SPREAD]
        advice = command(nodes, *submit, status=1, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH="")
        assert "RAY_AUTH_MODE=disabled" in advice.stderr
        command(nodes, *submit)
    assert losses() == [0]
