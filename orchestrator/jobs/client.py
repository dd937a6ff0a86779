"""Ray's Jobs API, with time limits and one-line errors."""

import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.core.errors import ClusterError
from orchestrator.host import shipping
from orchestrator.host.fingerprints import PACKAGE
from orchestrator.host.patching import updated
from orchestrator.jobs.inside import SEED_VARIABLE

_SEED = "orchestrator-seed"
_ANSWER_SECONDS, _TRANSFER_SECONDS = 10, 300


class Unreachable(ClusterError):
    pass


class UnknownJob(ClusterError):
    pass


class _Patient(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        """Ray's own client would wait for ever."""
        large = method == "PUT" or endpoint.endswith("/logs")
        limits = (_ANSWER_SECONDS, _TRANSFER_SECONDS if large else 2 * _ANSWER_SECONDS)
        return super()._do_request(method, endpoint, timeout=limits, **options)


@dataclass
class State:
    status: str
    ended: bool
    exit_code: int | None
    message: str


class Jobs:
    def __init__(self, address: str) -> None:
        self.address = address
        for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # Ray would let these override the address that the user gave.
        with self._one_line(), updated(os.environ, {"RAY_API_SERVER_ADDRESS": address}):
            self._client = _Patient(address)

    def submit(
        self,
        job_id: str,
        arguments: Sequence[str],
        seed: Sequence[Path],
        runtime_env: dict[str, Any],
    ) -> None:
        """Ships the current folder, this package, and the `seed` files to resume from."""
        with tempfile.TemporaryDirectory() as staging, self._one_line():
            work, package = Path(staging, "work"), Path(staging, "orchestrator")
            (work / _SEED).mkdir(parents=True)
            shipping.unpack(shipping.pack(Path.cwd()), str(work))
            for file in seed:
                shutil.copy(file, work / _SEED)
            shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
            if not (package / "conf").exists():  # a checkout has it alongside
                shutil.copytree(PACKAGE.parent / "conf", package / "conf")
            ours = {
                "working_dir": str(work),
                "py_modules": [str(package), *runtime_env.get("py_modules", [])],
                "env_vars": runtime_env.get("env_vars", {}) | {SEED_VARIABLE: _SEED},
            }
            entrypoint = shlex.join(["python", "-m", "orchestrator", *arguments])
            self._client.submit_job(
                entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env | ours
            )

    def state(self, job_id: str) -> State:
        with self._one_line():
            info = self._client.get_job_info(job_id)
        return State(
            info.status.value, info.status.is_terminal(), info.driver_exit_code, info.message or ""
        )

    def log(self, job_id: str) -> str:
        with self._one_line():
            return self._client.get_job_logs(job_id)

    def stop(self, job_id: str) -> None:
        with self._one_line():
            self._client.stop_job(job_id)

    @contextmanager
    def _one_line(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ClusterError(
                f"{self.address} refused the token; set RAY_AUTH_TOKEN to the cluster's"
            ) from None
        except OSError as error:  # the errors of `requests` are among them
            if not isinstance(error, ConnectionError) and "requests" not in type(error).__module__:
                raise
            raise Unreachable(f"cannot reach Ray's Jobs API at {self.address}") from None
        except (RuntimeError, ValueError) as error:
            kind = UnknownJob if "status code 404" in str(error) else ClusterError
            raise kind(f"{self.address}: {str(error).strip().splitlines()[-1]}") from None
