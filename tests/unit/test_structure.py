"""Rules of the source that the import contracts cannot state."""

import ast
import re

import pytest
from helpers import ROOT

from orchestrator import ConfigError
from orchestrator.core import options
from orchestrator.core.metrics import METRICS
from orchestrator.core.spec import Spec

PRIVATE_FILES = {
    "workloads/hf.py",
    "runtime/backend/torch_private.py",
    "runtime/backend/inductor.py",
    "cluster/ray/ray_private.py",
    "jobs/client.py",
    "config/composer.py",
}
# Public despite their underscores.
OF_NAMED_TUPLES = {"_asdict", "_replace", "_make", "_fields"}
TABLES = [options.CAPTURES, options.PRECISIONS, options.DEVICES, options.SHARDINGS]


def trees(folder):
    for file in sorted((ROOT / folder).rglob("*.py")):
        yield str(file.relative_to(ROOT / folder)), ast.parse(file.read_bytes())


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_uses(tree):
    """Private names that it imports, names in a string, or reads from what is not its own."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    paths = [*imports(tree), *texts]
    yield from (path for path in paths if re.match(r"(torch|ray|hydra)(\.\w+)*\._[^_]", path))
    for node in attributes:
        is_ours = node.attr in own | OF_NAMED_TUPLES or ast.unparse(node.value) in (
            "super()",
            "os",
            "sys",
        )
        if re.match("_[^_]", node.attr) and not is_ours:
            yield ast.unparse(node)


def test_private_calls_stay_in_their_files():
    found = {name: uses for name, tree in trees("orchestrator") if (uses := [*private_uses(tree)])}
    assert found.keys() == PRIVATE_FILES, {k: found[k] for k in found.keys() - PRIVATE_FILES}


@pytest.mark.parametrize(
    "code",
    ["torch._C.x()", "weight._version", "from torch.utils import _pytree", "load('ray._private')"],
)
def test_a_private_call_would_be_noticed(code):
    assert list(private_uses(ast.parse(code)))


def test_the_product_does_not_use_unittest():
    uses = [name for name, tree in trees("orchestrator") if "unittest" in str([*imports(tree)])]
    assert uses == []


def test_benchmarks_import_nothing_from_the_tests():
    theirs = {path.stem for path in (ROOT / "tests").iterdir()} | {"tests"}
    theirs -= {path.stem for path in (ROOT / "benchmarks").iterdir()}
    for name, tree in trees("benchmarks"):
        assert not {path.partition(".")[0] for path in imports(tree)} & theirs, name
        assert "sys.path" not in ast.unparse(tree), name


def test_no_code_compares_the_name_of_an_option():
    # Code may ask whether a tensor is on the host, which holds for any other kind of device.
    names = {name for table in TABLES for name in table} - {options.CPU.name}
    found = [
        f"{file}:{node.lineno}"
        for file, tree in trees("orchestrator")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        for side in (node.left, *node.comparators)
        for part in getattr(side, "elts", [side])
        # Torch has a "fused" of its own in optimizers, and an "fsdp" among its operators.
        if getattr(part, "value", None) in names
        and not re.search("optimizer|op.n", ast.unparse(node))
    ]
    assert found == []


@pytest.mark.parametrize("table", [*TABLES, options.MESH_AXES, METRICS])
def test_an_unknown_name_raises(table):
    name = next(iter(table))
    with pytest.raises(ConfigError, match=f"={name}x is not known; did you mean '{name}'"):
        table[f"{name}x"]


def test_a_spec_with_an_unknown_name_does_not_fall_back():
    for spec in (Spec(precision="fp9"), Spec(capture={"name": "x"}), Spec(parallel={"name": "x"})):
        with pytest.raises(ConfigError, match="is not known"):
            spec.illegal()
