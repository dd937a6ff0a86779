"""From a built wheel, in another folder, with the checkout out of sight."""

import json
import os
import subprocess
import sys
import zipfile

from helpers import ROOT, custom

from benchmarks.harness.processes import QUICK


def test_a_wheel_sweeps_a_users_file(folder, tmp_path_factory):
    site = tmp_path_factory.mktemp("wheel") / "site-packages"
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", site.parent, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(site.parent.glob("*.whl"))).extractall(site)
    (folder / "where.py").write_text(
        "import orchestrator\nfrom known import linear\n"
        f"assert orchestrator.__file__.startswith({str(site)!r})\n"
    )
    sweep = [*custom("where.linear"), "batch_size=1,2", "--format=json", *QUICK]
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", *sweep],
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [row["status"] for row in json.loads(done.stdout)] == ["ok", "ok"]
    assert (site / "orchestrator/conf/orchestrator.yaml").is_file()
