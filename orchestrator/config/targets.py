"""Finds a mistyped `_target_` or argument by reading the user's file, not importing it."""

import ast
import importlib.util
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.core.errors import ConfigError, closest, suggest
from orchestrator.core.rules import Rule
from orchestrator.core.spec import OF_HYDRA
from orchestrator.host.fingerprints import PACKAGE


def check_target(group: str, node: dict[str, Any], *, runs_here: bool) -> None:
    """`runs_here` is false on a joined cluster, whose nodes may have packages that we lack."""
    target = node.get("_target_")
    if target is None and group in ("schedule", "data", "transform"):
        if group == "data" and len(node) > 1:
            raise ConfigError("data._target_ needs a value: the function that takes the other keys")
        return
    key = f"{group}._target_={target}"
    parts = str(target).split(".")
    if len(parts) < 2 or not all(map(str.isidentifier, parts)) or parts[-1] == "py":
        raise ConfigError(f"{key}: expected MODULE.FUNCTION, such as my_model.build")
    if parts[0] == "__main__":
        raise ConfigError(
            f"{key}: ranks import the function, so move it to a file of its own, or pass it as "
            "sweep(..., workload=FUNCTION)"
        )
    file = Path(*parts[:-1]).with_suffix(".py")
    if parts[:2] == ["orchestrator", "workloads"] and (PACKAGE.parent / file).is_file():
        function = _check_definition(group, node, PACKAGE.parent / file, parts[-1])
        for argument in function.args.args if function and group == "workload" else []:
            _check_built_in_argument(argument, node, runs_here)
    elif file.is_file():
        _check_definition(group, node, file, parts[-1])
    elif runs_here and not _importable(parts[0]):
        match = closest(parts[0], [path.stem for path in Path().glob("*.py")])
        hint = f"; did you mean '{match}'?" if match else ""
        raise ConfigError(f"{key}: no {parts[0]}.py in this folder and no such package{hint}")


def _importable(name: str) -> bool:
    here = Path(name).is_dir() or Path(f"{name}.py").is_file()
    return here or name in sys.modules or importlib.util.find_spec(name) is not None


def _check_definition(
    group: str, node: dict[str, Any], file: Path, name: str
) -> ast.FunctionDef | None:
    try:
        functions, words = _read(file.read_bytes())
    except SyntaxError as error:
        raise ConfigError(f"{file}:{error.lineno}: {error.msg}") from None
    if name not in words and not words & {"*", "__getattr__", "globals"}:
        raise ConfigError(f"{group}._target_: {file} has no '{name}'; {suggest(name, functions)}")
    function = functions.get(name)
    if function is None or function.decorator_list or function.args.kwarg:
        return None
    accepted = [arg.arg for arg in function.args.args + function.args.kwonlyargs]
    for argument in node.keys() - {*OF_HYDRA, *accepted}:
        if group in ("workload", "data", "transform") or node[argument] is not None:
            raise ConfigError(
                f"{group}.{argument}: {name}() in {file.name} takes no such argument; "
                f"{suggest(argument, accepted)}"
            )
    return function


def _check_built_in_argument(argument: ast.arg, node: dict[str, Any], runs_here: bool) -> None:
    name, annotation = argument.arg, ast.unparse(argument.annotation or ast.Constant(None))
    value = _rule_of(annotation).check(f"workload.{name}", node.get(name))
    if value is None:
        return
    node[name] = value
    if annotation.startswith("Path") and runs_here and not Path(str(value)).exists():
        raise ConfigError(f"workload.{name}={value}: there is no such file or folder")


@lru_cache
def _rule_of(annotation: str) -> Rule:
    """A built-in workload's annotations are its schema. Its numbers are sizes or shares."""
    optional = annotation.endswith("| None")
    if annotation.startswith("Literal"):
        return Rule(choices=ast.literal_eval(annotation.removeprefix("Literal")), optional=optional)
    if annotation.startswith("int"):
        return Rule(int, at_least=1, optional=optional)
    if annotation == "float":
        return Rule(float, at_least=0, at_most=1, optional=optional)
    return Rule(optional=optional)


@lru_cache(maxsize=8)
def _read(source: bytes) -> tuple[dict[str, ast.FunctionDef], set[str]]:
    """A module's top-level functions, and every name that it might define."""
    tree = ast.parse(source)
    functions = {item.name: item for item in tree.body if isinstance(item, ast.FunctionDef)}
    words = {
        getattr(item, attribute, None) or ""
        for item in ast.walk(tree)
        for attribute in ("name", "asname", "id")
    }
    return functions, words
