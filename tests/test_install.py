"""An installed remuster needs nothing from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rig import REMUSTER, ROOT


def check_recovers_warm(site, remuster):
    site.install("library")
    site.script("import library, remuster; print(sys.prefix); ATTEMPT or die()")
    result = site.call("run", "train.py", program=remuster)
    assert result.returncode == 0, result.stderr
    report = json.loads(site.call("report", "--json", program=remuster).stdout)
    assert [attempt["warm"] for attempt in report["attempt_history"]] == [False, True]
    return result.stdout.split()


def build_wheel(out):
    """maturin moves the binary away while it packs it, and other tests are using it.

    So it gets a target directory of its own, of links to what has been built already.
    """
    built = Path(REMUSTER).parent
    profile = "release" if built.name == "release" else "dev"
    with tempfile.TemporaryDirectory(dir=built.parent) as target:
        shutil.copytree(built, Path(target, built.name), copy_function=os.link)
        options = ["--profile", profile, "--target-dir", target, "--out", out]
        subprocess.run([sys.executable, "-m", "maturin", "build", *options], cwd=ROOT, check=True)


def test_the_binary_alone_is_enough(site):
    site.env["REMUSTER_HOME"] += ": an odd name"
    check_recovers_warm(site, shutil.copy(REMUSTER, site / "copied"))


def test_a_wheel_runs_ranks_in_the_environment_that_it_is_installed_in(site):
    venv = site / "venv"
    build_wheel(site / "dist")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [venv / "bin/pip", "install", "--no-index", *(site / "dist").iterdir()], check=True
    )
    site.env["PATH"] = "/usr/bin:/bin"
    site.env.pop("VIRTUAL_ENV", None)
    assert check_recovers_warm(site, venv / "bin/remuster") == [str(venv)] * 2
    subprocess.run([venv / "bin/python", "-c", "import remuster"], check=True)
