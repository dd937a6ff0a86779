"""Ray's Jobs API, with time limits, retries and one-line errors."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.core.errors import ClusterError, ConfigError
from orchestrator.core.units import size
from orchestrator.host.patching import updated
from orchestrator.host.redaction import learn, redact
from orchestrator.host.shipping import IGNORE_FILE

_ANSWER_SECONDS, _TRANSFER_SECONDS = 10, 300
_PAUSES_SECONDS = (0.5, 1, 2, 4)
# What a proxy or an ingress answers while it, or the head behind it, is busy or restarts.
_PASSING = (408, 429, 502, 503, 504)


class Unreachable(ClusterError):
    pass


class GatewayError(Unreachable):
    pass


class UnknownJob(ClusterError):
    pass


class _Patient(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        """Ray's own client would wait for ever, and never try again."""
        large = method == "PUT" or "/logs" in endpoint
        limits = (_ANSWER_SECONDS, _TRANSFER_SECONDS if large else 2 * _ANSWER_SECONDS)
        for pause in (0, *_PAUSES_SECONDS):
            time.sleep(pause)
            try:
                reply = super()._do_request(method, endpoint, timeout=limits, **options)
            except OSError as error:
                # urllib3's word for a connection that was made and then dropped
                if "Connection aborted" in str(error) and pause != _PAUSES_SECONDS[-1]:
                    continue
                raise
            if reply.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise ConfigError(
                    f"an upload of {size(len(options.get('data') or b''))} is too large for the "
                    f"cluster or its gateway; list what the job does not need in {IGNORE_FILE}, "
                    "or have the gateway's limit raised"
                )
            if reply.status_code not in _PASSING:
                return reply
        status = HTTPStatus(reply.status_code)
        raise GatewayError(f"{redact(self.get_address())} answers {status} {status.phrase}")

    def log_file(self, node: str, name: str) -> str | None:
        """As `ray logs cluster` reads it."""
        query = {"node_id": node, "filename": name, "lines": -1, "timeout": _TRANSFER_SECONDS}
        reply = self._do_request("GET", "/api/v0/logs/file", params=query)
        return reply.text if reply.ok else None


@dataclass
class State:
    status: str
    ended: bool
    exit_code: int | None
    message: str
    # The driver's.
    node: str | None


class Jobs:
    def __init__(self, address: str) -> None:
        self._shown = redact(address)
        for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # Ray would let these override the address that the user gave.
        with self._one_line(), updated(os.environ, {"RAY_API_SERVER_ADDRESS": address}):
            self._client = _Patient(address, headers=_headers())

    def submit(self, job_id: str, entrypoint: str, runtime_env: dict[str, Any]) -> None:
        with self._one_line():
            try:
                self._client.submit_job(
                    entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env
                )
            except TypeError as error:
                raise ConfigError(f"the runtime environment: {error}") from None
            except RuntimeError as error:
                # The id is new, so an earlier try arrived, and the gateway lost the answer.
                if f"{job_id} already exists" not in str(error):
                    raise

    def state(self, job_id: str) -> State:
        with self._one_line():
            info = self._client.get_job_info(job_id)
        status, message = info.status, info.message or ""
        return State(
            status.value, status.is_terminal(), info.driver_exit_code, message, info.driver_node_id
        )

    def log(self, job_id: str) -> str | None:
        """None if the driver's node does not answer."""
        with self._one_line():
            try:
                return self._client.get_job_logs(job_id)
            except RuntimeError as error:
                if "status code 500" not in str(error):
                    raise
        return None

    def log_file(self, node: str, name: str) -> str | None:
        """None if there is no such file, or a gateway lets only the Jobs API through."""
        with self._one_line():
            try:
                return self._client.log_file(node, name)
            except (AuthenticationError, GatewayError):
                return None

    def stop(self, job_id: str) -> None:
        with self._one_line():
            self._client.stop_job(job_id)

    @contextmanager
    def _one_line(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ClusterError(
                f"{self._shown} refused the token, or the lack of one. Set RAY_AUTH_MODE=token and "
                "RAY_AUTH_TOKEN to the cluster's token, or RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except OSError as error:  # the errors of `requests` are among them
            if not isinstance(error, ConnectionError) and "requests" not in type(error).__module__:
                raise
            raise Unreachable(f"cannot reach Ray's Jobs API at {self._shown}") from None
        except (RuntimeError, ValueError) as error:
            kind = UnknownJob if "status code 404" in str(error) else ClusterError
            *_, cause = (line for line in str(error).splitlines() if line.strip(". "))
            raise kind(f"{self._shown}: {redact(cause)}") from None


def log_folder() -> Path | None:
    """This node's, while Ray is connected."""
    node = getattr(ray._private.worker, "_global_node", None)
    return Path(node.get_logs_dir_path()) if node else None


def _headers() -> dict[str, str]:
    """For a gateway, as `ray job submit` takes them."""
    try:
        headers = dict(json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}"))
    except (ValueError, TypeError):
        raise ConfigError('RAY_JOB_HEADERS: expected JSON such as {"NAME": "VALUE"}') from None
    learn(headers)
    return headers
