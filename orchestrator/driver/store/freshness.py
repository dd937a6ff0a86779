"""Whether the files and the libraries behind a stored row are still as they were."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.core.trial import Trial
from orchestrator.host import fingerprints, libraries
from orchestrator.host.fingerprints import NESTED, WRITTEN


def with_libraries(trial: Trial) -> Trial:
    """Of all that its nodes have installed, a row keeps those that its ranks imported.

    Ranks send these among their sources.
    """
    environment = dict(trial.environment)
    if machines := environment.get("machines"):
        environment["machines"] = [
            {key: value for key, value in one.items() if key != "libraries"} for one in machines
        ]
    versions = {
        name.removeprefix(libraries.MARK): version
        for name, version in trial.sources.items()
        if name.startswith(libraries.MARK)
    }
    files = {name: m for name, m in trial.sources.items() if not name.startswith(libraries.MARK)}
    if versions:
        environment["libraries"] = dict(
            sorted((environment.get("libraries", {}) | versions).items())
        )
    return replace(trial, sources=files, environment=environment)


class Freshness:
    def __init__(self, machines: Sequence[dict[str, Any]]) -> None:
        folder = Path.cwd()
        # The nodes' own, since the driver may be on a head that has other libraries.
        self._installed = [one["libraries"] for one in machines if "libraries" in one]
        self._installed = self._installed or [libraries.installed()]
        self._fingerprint = cache(
            lambda n: fingerprints.fingerprint(fingerprints.locate(n, folder))
        )
        self._last_change = cache(lambda n: _last_nested_change(fingerprints.locate(n, folder)))
        self._warned_of: set[str] = set()

    def what_changed(self, trial: Trial) -> str | None:
        for name, mark in trial.sources.items():
            if mark != WRITTEN and (mark != self._fingerprint(name) or self._is_newer(name, trial)):
                return f"{name.removesuffix(NESTED)} has changed"
        for name, version in trial.environment.get("libraries", {}).items():
            if version not in (now := [table.get(name) for table in self._installed]):
                return f"{name} was {version}, and is now {next(filter(None, now), 'missing')}"
        return None

    def unchecked(self, trial: Trial) -> Iterator[str]:
        """Once for each folder that is too large to check whole."""
        for name, mark in trial.sources.items():
            if mark.startswith(fingerprints.PARTIAL) and name not in self._warned_of:
                self._warned_of.add(name)
                yield (
                    f"only the first {fingerprints.MOST_NESTED:,} files in "
                    f"{name.removesuffix(NESTED)} were checked for changes; if others have "
                    "changed, choose another output"
                )

    def _is_newer(self, name: str, trial: Trial) -> bool:
        """For a folder of which the row has only the top: it is older than the nested files."""
        if name.endswith(NESTED) or name + NESTED in trial.sources or not trial.finished_at:
            return False
        return self._last_change(name) > datetime.fromisoformat(trial.finished_at).timestamp()


def _last_nested_change(path: Path) -> float:
    return fingerprints.last_change(path) if fingerprints.has_more(path) else 0.0
