import json
import os
import subprocess
import sys

import pytest
import shard_map_checks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shard_map")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, shard_map_checks.__file__, folder]
    ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(4)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("name", shard_map_checks.CHECKS)
@pytest.mark.slow
def test_on_four_ranks(outcomes, name):
    for of_rank in outcomes:
        assert of_rank[name] == "passed", of_rank[name]
