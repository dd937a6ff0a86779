"""What cannot be replayed, and where in the user's code and its libraries it happens."""

import linecache
import sys
import traceback
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from orchestrator.host.fingerprints import PACKAGE, is_users
from orchestrator.runtime.backend.torch_private import (
    OpOverload,
    arguments_by_name,
    name_of,
    tensors_in,
)
from orchestrator.runtime.capture.recording import peers

# Files and lines: a library's innermost, then the user's that called it. Either may be missing.
Location = tuple[tuple[str, int], ...]

_NOT_A_PLACE = (str(Path(torch.__file__).parent) + "/", str(PACKAGE / "runtime"), "<")
_OPTIMIZERS = str(Path(torch.optim.__file__).parent)


class Hazard(Exception):
    def __init__(self, cause: str, location: Location = ()) -> None:
        if location:
            cause += ", at " + ", called from ".join(_quote(*line) for line in location)
        super().__init__(cause)


def _quote(file: str, line: int) -> str:
    source = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f" ({source})" if source else "")


def current_location() -> Location:
    """Where the step that is being recorded has got to."""
    library: Location = ()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_recorded":
        file = frame.f_code.co_filename
        if is_users(file):
            return *library, (file, frame.f_lineno)
        if not library and _is_library(file):
            library = ((file, frame.f_lineno),)
        frame = frame.f_back
    return library


def location_of(error: BaseException) -> Location:
    """The user's last two lines, if the error came through their code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [(frame.filename, frame.lineno or 0) for frame in frames if is_users(frame.filename)]
    return tuple(reversed(own[-2:]))


@cache
def _is_library(file: str) -> bool:
    return not file.startswith(_NOT_A_PLACE) or file.startswith(_OPTIMIZERS)


def reads_on_host(op: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in op.tags


def shape_depends_on_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(op).removeprefix("aten::")
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        masked = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        # Writing one value under a mask is a masked fill.
        return masked and (name == "index" or args[2].numel() != 1)
    if name == "repeat_interleave":
        return arguments_by_name(op, args, kwargs).get("output_size") is None
    return torch.Tag.dynamic_output_shape in op.tags


def copies_from_the_host(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(op).removeprefix("aten::")
    if name == "_to_copy":
        return args[0].is_cpu and torch.device(kwargs.get("device") or "cpu").type != "cpu"
    takes_both = name == "copy_" or name.startswith(("index", "_index_put"))
    return takes_both and not args[0].is_cpu and any(t.is_cpu for t in tensors_in(args[1]))


def unsupported(op: OpOverload, leaves: list[Any]) -> str | None:
    if "c10d" in op.namespace and not peers.is_allowed(op, leaves):
        return f"the model itself communicates between ranks ({name_of(op)})"
    for leaf in leaves:
        if isinstance(leaf, torch.Generator):
            return "it draws from a generator of its own"
        if isinstance(leaf, torch.Tensor) and (cause := lacks_fixed_memory(leaf)):
            return cause
    return None


def lacks_fixed_memory(tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return "it uses a sparse or nested tensor, whose size depends on the data"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it uses a {type(tensor).__name__}, which has no fixed memory"
    return None
