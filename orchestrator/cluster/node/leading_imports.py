"""The installed libraries that a workload imports before any code of its own runs.

Only those can be loaded ahead with no change of meaning. A later one may count on a variable that
was set, or a function that was patched, in between. The source is read, and never run.
"""

import ast
import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from orchestrator.cluster.node.preload import Import
from orchestrator.host.fingerprints import is_users

_LOADED = {"torch", "numpy", "orchestrator", *sys.stdlib_module_names}
# Most of such a library loads only when its first model is built.
_LAZY_CORES = {"transformers": "transformers.modeling_utils"}
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


class _CodeRuns(Exception):
    pass


def leading_imports(target: str, paths: list[str]) -> list[Import]:
    """At the top of its file, of the user's files that this imports, and of its function."""
    reader = _Reader([*paths, *sys.path])
    module, _, function = target.rpartition(".")
    with contextlib.suppress(_CodeRuns, OSError, SyntaxError, ValueError, ImportError):
        if reader.is_users(module):
            reader.follow(module, [])
            body, package = reader.read.get(module, ([], ""))
            for node in body:
                if isinstance(node, ast.FunctionDef) and node.name == function:
                    reader.scan(node.body, package)
    libraries = {name.partition(".")[0] for name, _ in reader.found}
    return reader.found + [(core, []) for name, core in _LAZY_CORES.items() if name in libraries]


class _Reader:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self.found: list[Import] = []
        # The statements and the package of each of the user's modules.
        self.read: dict[str, tuple[list[ast.stmt], str]] = {}

    def is_users(self, module: str) -> bool:
        if (top := module.partition(".")[0]) in _LOADED:
            return False
        if (spec := PathFinder.find_spec(top, self._paths)) is None:
            raise _CodeRuns  # an import hook's, such as an editable install
        return is_users(spec.origin or _folders(spec)[0])

    def scan(self, body: list[ast.stmt], package: str) -> None:
        for node in body:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.follow(alias.name, [])
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                self.follow(module, [alias.name for alias in node.names])
            elif not _only_defines(node):
                raise _CodeRuns

    def follow(self, module: str, names: list[str]) -> None:
        if self.is_users(module):
            for name in (module, *(f"{module}.{name}" for name in names)):
                self._read(name)
        elif module.partition(".")[0] not in _LOADED:
            self.found.append((module, names))

    def _read(self, module: str) -> None:
        """Its packages first. A name that is no module is an attribute of one."""
        parts, paths = module.split("."), self._paths
        for depth, part in enumerate(parts, 1):
            if (spec := PathFinder.find_spec(part, paths)) is None:
                return
            name, paths = ".".join(parts[:depth]), _folders(spec)
            if spec.origin and name not in self.read:
                package = name if paths else name.rpartition(".")[0]
                self.read[name] = ast.parse(Path(spec.origin).read_bytes()).body, package
                self.scan(*self.read[name])


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or [])


def _only_defines(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test) in _NEVER_TRUE and not node.orelse
    return not any(
        isinstance(part, ast.Call | ast.Import | ast.ImportFrom | ast.Return | ast.Raise)
        or getattr(part, "decorator_list", None)
        or (isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load))
        for part in _evaluated(node)
    )


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """All of it but the bodies of functions."""
    yield node
    body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _evaluated(child)
