"""A workload whose function has no file to import it from, such as a notebook's."""

import pickle
from pathlib import Path
from typing import Any

from orchestrator.core.workload import Workload


def build(function: Path, **arguments: Any) -> Workload:
    return pickle.loads(Path(function).read_bytes())(**arguments)
