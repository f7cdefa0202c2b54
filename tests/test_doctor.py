"""`remuster doctor` and `remuster completions`. The clusters' tests have a doctor of their own."""

import json
import os
import sqlite3
import sys
import textwrap

import pytest
from rig import REMUSTER, free_port, need

FAKE_TORCH = """\
import sys, types
__version__, version = "9.9", types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(is_available=lambda: {count} > 0, device_count=lambda: {count})
distributed = sys.modules["torch.distributed"] = types.SimpleNamespace(is_available=lambda: False)
__path__ = []
"""


@pytest.fixture(autouse=True)
def no_clusters(site):
    site.env = {k: v for k, v in site.env.items() if not k.startswith(("KUBE", "CUDA", "SLURM"))}
    site.env |= {"HOME": str(site.path), "PATH": os.path.dirname(sys.executable)}


@pytest.fixture
def quick(site):
    """Spares a test the import of torch."""
    site.install("torch", "raise ImportError('libtorch.so: cannot open')")


def doctor(site, *flags, **env):
    result = site.call("doctor", *flags, "--json", env=env)
    answer = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if answer["ok"] else 1, "")
    checks = answer["checks"]
    assert all(bool(own["hint"]) == (own["status"] in ("warning", "error")) for own in checks)
    return {own["name"]: f"{own['status']}: {own['finding']}; {own['hint']}" for own in checks}


def test_a_sound_machine_passes_and_is_left_as_it_was(site):
    result = site.call("doctor")
    assert result.returncode == 0, result.stdout
    lines = {line.split()[1]: line for line in result.stdout.splitlines()}
    assert all(lines[name].startswith("ok") for name in ("python", "torch", "gpus", "home"))
    assert "gloo" in lines["torch"]
    assert all(lines[name].startswith("skipped") for name in ("server", "kubernetes", "slurm"))
    assert not site.home.exists()


def test_a_group_that_cannot_form_is_found(site):
    found = doctor(site, GLOO_SOCKET_IFNAME="nonesuch0")["torch"]
    assert found.startswith("error")
    assert "nonesuch0" in found


def test_python_and_torch_that_do_not_work_are_told_apart(site, quick):
    assert "libtorch.so: cannot open; activate" in doctor(site)["torch"]
    site.install("torch", "import os; os.abort()")
    assert "SIGABRT" in doctor(site)["torch"]
    assert "PYTHON_EXEC is nonesuch" in doctor(site, PYTHON_EXEC="nonesuch")["python"]
    site.write("old", "#!/bin/sh\necho '{\"python\": [3, 6, 8]}'\n")
    (site / "old").chmod(0o755)
    assert "is 3.6, which is too old" in doctor(site, PYTHON_EXEC="./old")["python"]


@pytest.mark.parametrize(
    ("cuda", "count", "expected"),
    [
        (None, 0, "error: 3 GPUs, but this torch was built without CUDA"),
        ("13.0", 0, "error: 3 GPUs, of which torch can use 0"),
        ("13.0", 3, "ok: 3 GPUs"),
    ],
)
def test_gpus_are_compared_with_what_torch_sees(site, gpus, cuda, count, expected):
    site.install("torch", FAKE_TORCH.format(cuda=cuda, count=count))
    assert doctor(site)["gpus"].startswith(expected)


def test_a_torch_that_is_too_old_for_snapshots_gets_a_warning(site):
    working = """
    distributed.is_available = distributed.is_backend_available = lambda *_: True
    for name in ("init_process_group", "HashStore", "all_reduce", "destroy_process_group"):
        setattr(distributed, name, lambda *_, **__: None)
    ones = lambda _: None
    """
    fake = FAKE_TORCH.format(cuda=None, count=0).replace("9.9", "2.6.0+cpu")
    site.install("torch", fake + textwrap.dedent(working))
    finding = doctor(site)["torch"]
    assert (finding.startswith("warning"), "2.7" in finding, "--upgrade" in finding) == (True,) * 3


def test_the_home_and_its_server_are_looked_at(site, server, quick):
    site.write("file", "")
    assert doctor(site, REMUSTER_HOME="file/home")["home"].startswith("error: cannot use the home")
    server.with_nodes(2, "cpu=1")
    server.call("nodes", "quarantine", "n1")
    found = doctor(site)
    assert found["server"].startswith("ok")
    assert "remuster nodes release n1" in found["health"]
    assert doctor(site, REMUSTER_TOKEN="wrong")["server"].startswith("error")
    server.kill()
    sqlite3.connect(site.home / "remuster.db").execute(
        "PRAGMA user_version = 99"
    ).connection.close()
    assert "upgrade remuster" in doctor(site)["home"]


def test_a_cluster_that_is_away_is_an_error_only_if_it_is_asked_for(site, quick):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    }
    site.write(".kube/config", json.dumps(config))
    assert doctor(site)["kubernetes"].startswith(
        "warning: cannot use the cluster: Connection refused"
    )
    assert doctor(site, "--backend", "kubernetes")["kubernetes"].startswith("error")
    assert doctor(site, "--backend", "slurm")["slurm"].startswith("error: sbatch is not on PATH")


COMPLETE = {
    "bash": """source <(remuster completions bash); COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _remuster remuster "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; printf '%s\\n' "${COMPREPLY[@]}" """,
    "fish": "remuster completions fish | source; complete --do-complete $argv[2] | cut -f1",
}


@pytest.mark.parametrize("shell", COMPLETE)
def test_commands_flags_and_values_are_completed(site, shell):
    def complete(line):
        env = {"PATH": f"{os.path.dirname(REMUSTER)}:{os.environ['PATH']}"}
        result = site.call("-c", COMPLETE[shell], "-", line, program=need(shell), env=env)
        return set(result.stdout.split())

    assert complete("remuster do") == {"doctor"}
    assert complete("remuster simulate --job-") == {"--job-nodes"}
    assert complete("remuster server --backend k") == {"kubernetes"}
    assert "agent" not in complete("remuster a")


def test_zsh_takes_its_completions(site):
    site.write("functions/_remuster", site.call("completions", "zsh").stdout)
    script = "fpath+=$PWD/functions; autoload compinit; compinit -uD; autoload +X _remuster; echo $_comps[remuster]"
    result = site.call("-fc", script, program=need("zsh"), env={"PATH": os.environ["PATH"]})
    assert (result.stdout, result.stderr) == ("_remuster\n", "")


def test_a_rehearsal_needs_torch(site, quick):
    assert doctor(site, "--deep")["rehearsal"].startswith("error")
