"""Which of a workload's libraries are loaded before its ranks are forked."""

import json
import os
import subprocess
import sys

import pytest

from orchestrator.cluster.node.leading_imports import leading_imports


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ('"""Doc."""\nimport os, torch, rich\nSIZE = 2\nimport yaml', ["rich", "yaml"]),
        ("import rich\nimport os\nos.environ['A'] = '1'\nimport yaml", ["rich"]),
        ("import torch\ntorch.nn.Linear = None\nimport yaml", []),
        ("import torch\ntorch.set_default_dtype(torch.half)\nimport yaml", []),
        ("@print\ndef f(): ...\nimport yaml", []),
        ("class A:\n    def f(self):\n        print()\nimport yaml", ["yaml"]),
        ("if TYPE_CHECKING:\n    import rich\nimport yaml", ["yaml"]),
        ("if False:\n    import rich\nimport yaml", []),
        ("try:\n    import rich\nexcept ImportError:\n    pass", []),
        ("import rich\nimport not_installed\nimport yaml", ["rich"]),
        ("import helper\nimport yaml", ["jinja2", "yaml"]),
        ("import patches\nimport yaml", ["rich"]),
        ("from package import part\nimport yaml", ["psutil", "jinja2", "yaml"]),
        ("import fsspec\nimport filelock", ["filelock"]),
        (
            "import rich\ndef build():\n    import yaml\n    f()\n    import psutil",
            ["rich", "yaml"],
        ),
        ("print()\ndef build():\n    import yaml", []),
        ("import rich\nnot python", ["rich"]),
        ("import rich\n(", []),
        ("from transformers import AutoModel", ["transformers", "transformers.modeling_utils"]),
    ],
)
def test_only_imports_before_any_code_of_the_users_count(tmp_path, source, wanted):
    files = {
        "mine.py": source,
        "helper.py": "import jinja2\nimport mine",
        "patches.py": "import rich\nrich.print = None",
        "package/__init__.py": "import psutil",
        "package/part.py": "from . import other",
        "package/other.py": "import jinja2",
        "fsspec.py": "",  # the user's own goes before the library
        "filelock/data.txt": "",  # a plain folder does not
    }
    found = leading_imports("mine.build", [write(tmp_path, files)])
    assert [module for module, _ in found] == wanted


def test_the_names_of_a_lazy_library_are_kept(tmp_path):
    folder = write(tmp_path, {"mine.py": "from rich import table, text"})
    assert leading_imports("mine.build", [folder]) == [("rich", ["table", "text"])]
    assert leading_imports("orchestrator.workloads.mlp.build", [folder]) == []


SERVER = """
import json, os, sys
from orchestrator.cluster.node.preload import Preload

names = ["first", "second", "third"]
Preload([], [(name, []) for name in names], [sys.argv[1]]).run()
print(json.dumps([[name for name in names if name in sys.modules], os.environ.get("RANK")]))
"""


@pytest.mark.parametrize(
    ("library", "is_safe"),
    [
        ("import os; os.environ.get('HF_HOME'); dict(os.environ); open(__file__).close()", True),
        ("import os; assert os.path.exists('helper.py')", True),
        ("import os\ntry: os.getenv('LOCAL_RANK')\nexcept BaseException: pass", False),
        ("import os; 'CUDA_VISIBLE_DEVICES' in os.environ", False),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", False),
        ("kept = open(__file__)", False),
        ("import importlib.util; importlib.util.find_spec('helper')", False),
        ("raise ValueError", False),
        ("import os; os.kill(os.getpid(), 9)", False),
    ],
)
def test_loading_stops_before_a_library_that_a_fork_would_spoil(tmp_path, library, is_safe):
    installed = write(
        tmp_path / "libraries", {"first.py": "", "second.py": library, "third.py": ""}
    )
    path = os.pathsep.join(filter(None, [installed, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", SERVER, write(tmp_path / "user", {"helper.py": ""})],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout) == [["first", "second", "third"] if is_safe else ["first"], None]
