import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

MODELS = Path(__file__).parent / "models"


def pytest_configure(config):
    cache = tempfile.mkdtemp(prefix="orchestrator-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    chosen = os.environ.setdefault("ORCHESTRATOR_CACHE", cache)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{chosen}/inductor"
    # Nothing of a Ray that has run on this machine: its address, its token or its mode.
    for name in [name for name in os.environ if name.startswith(("RAY_AUTH_", "RAY_ADDRESS"))]:
        del os.environ[name]
    ray = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # short, for its sockets
    config.add_cleanup(lambda: shutil.rmtree(ray, ignore_errors=True))
    Path(ray, "token").write_text(secrets.token_hex(16))
    os.environ.update(RAY_TMPDIR=ray, RAY_AUTH_TOKEN_PATH=f"{ray}/token")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _user_folder(path, monkeypatch):
    shutil.copytree(MODELS, path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's current folder, with the test models in it."""
    return _user_folder(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def module_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield _user_folder(tmp_path_factory.mktemp("user"), monkeypatch)
