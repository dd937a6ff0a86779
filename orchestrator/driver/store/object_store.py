"""A results folder in an object store, through fsspec.

Objects cannot be appended to, so each row is one of its own, under `rows/`. A sweep works in a
local folder and copies everything up as it is written.
"""

import contextlib
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.errors import ConfigError, StoreError
from orchestrator.driver.store import results_folder
from orchestrator.host.redaction import redact


def is_uri(output: str | Path) -> bool:
    return "://" in str(output)


class ObjectStore:
    def __init__(self, uri: str) -> None:
        import fsspec

        self._uri = uri.rstrip("/")
        with self._naming_the_uri(ConfigError):
            self._files, self._root = fsspec.url_to_fs(self._uri, skip_instance_cache=True)

    def row(self, line: bytes) -> None:
        self.file(f"rows/{time.time_ns()}-{uuid.uuid4().hex[:8]}.json", line)

    def file(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        with self._naming_the_uri(StoreError):
            if "file" in self._files.protocol:
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(path, content)

    @contextlib.contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Its rows, manifest and study; an empty folder if it has none yet."""
        with tempfile.TemporaryDirectory(prefix="orchestrator-") as name:
            folder, manifest = Path(name), f"{self._root}/{results_folder.MANIFEST}"
            with self._naming_the_uri(ConfigError):
                if self._files.exists(manifest):
                    paths = sorted(self._files.find(f"{self._root}/rows"))
                    rows: Any = self._files.cat(paths) if paths else {}
                    (folder / results_folder.MANIFEST).write_bytes(self._files.cat_file(manifest))
                    if self._files.exists(study := f"{self._root}/{results_folder.STUDY}"):
                        (folder / results_folder.STUDY).write_bytes(self._files.cat_file(study))
                    (folder / results_folder.ROWS).write_bytes(
                        b"".join(rows[path] for path in paths)
                    )
            yield folder

    @contextlib.contextmanager
    def _naming_the_uri(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # every back end has errors of its own
            cause = (redact(str(error)) or type(error).__name__).splitlines()[0]
            raise kind(redact(f"output={self._uri}: {cause}")) from error
