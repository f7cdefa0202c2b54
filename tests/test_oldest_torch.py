"""The oldest PyTorch that remuster supports, from conda-forge."""

import json
import shutil
import subprocess

import pytest
from base import CACHE
from framework_rig import Script, kills
from training_rig import DIE, SAVING, Trainer

PACKAGES = ["python=3.10", "pytorch-cpu=2.7.0", "numpy"]
ENVIRONMENT = CACHE / "oldest-torch"


@pytest.fixture(autouse=True)
def oldest_torch(site):
    if not (ENVIRONMENT / "bin/torchrun").exists():
        if not shutil.which("micromamba"):
            pytest.skip("the oldest torch is installed with micromamba")
        command = ["micromamba", "create", "-qy", "-p", ENVIRONMENT, "-c", "conda-forge"]
        subprocess.run([*command, *PACKAGES], check=True)
    site.env["PYTHON_EXEC"] = str(ENVIRONMENT / "bin/python")
    checks = json.loads(site.call("doctor", "--json").stdout)["checks"]
    (torch,) = [check for check in checks if check["name"] == "torch"]
    assert (torch["status"], "2.7.0" in torch["finding"]) == ("ok", True)


def test_the_api_recovers_in_place_and_snapshots_restore_sharded_state(site):
    trainer = Trainer(site, None)
    trainer.start("--nproc-per-node", 3, steps=30).wait()
    expected = trainer.results()
    trainer.start(
        "--nproc-per-node", 3, steps=30, state=SAVING, faults=[[1, 0, 12, "forward", DIE]]
    ).wait()
    assert (trainer.results(), site.incidents("restored_from")) == (expected, ["peer"])

    loop, options = Script(site, "loop"), {"layouts": ["ddp", "fsdp"], "steps": 20}
    loop.run("--nproc-per-node", 2, snapshots="off", **options)
    expected = loop.results()
    job = loop.run("--nproc-per-node", 2, faults=kills(("update", 12)), **options)
    assert (loop.results(), loop.origins()) == (expected, ["memory"])
    assert "`torch` cannot be preloaded" not in job.stderr
