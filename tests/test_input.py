"""Bad input gets exit code 2, a cause and a remedy, before anything starts."""

import contextlib
import json
import socket
import sqlite3

import pytest


def refused(site, *arguments, env=None):
    result = site.call(*arguments, env=env)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert not (site / "started").exists()
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "cause", "remedy"),
    [
        ("missing.py", {}, "cannot read the script missing.py", "check the path"),
        ("ls", {}, "cannot read the script ls", "add --no-python"),
        (".", {}, "is a directory", "name the script"),
        ("-m no_such_module", {}, "no module named no_such_module", "install it"),
        ("--no-python train.py", {}, "cannot run the program train.py", "chmod +x"),
        ("--no-python -m train", {}, "contradict", "leave one of them out"),
        ("--nproc-per-node 0 train.py", {}, "'0' for '--nproc-per-node", "from 1 to 1024"),
        ("--nproc-per-node 99999 train.py", {}, "'99999'", "from 1 to 1024"),
        ("train.py", {"PET_NPROC_PER_NODE": "many"}, "'many'", "auto, cpu, gpu"),
        ("--max-restarts -1 train.py", {}, "'-1' for '--max-restarts", "0 or more"),
        ("--hang-timeout soon train.py", {}, "'soon'", "such as 500ms"),
        ("--hang-timeout 0 train.py", {}, "'0'", "above zero, or off"),
        ("--nnodes 2:1 train.py", {}, "'2:1'", "MIN <= MAX"),
        ("--spares 1 train.py", {}, "--spares needs --local-nodes", "more nodes than --nnodes"),
        ("--local-nodes 2 --nnodes 3 train.py", {}, "make 2 nodes", "from 3 to 256"),
        ("--nnodes 2 --standalone train.py", {}, "--standalone is for one node", "--rdzv-endpoint"),
        ("--nnodes 2 --rdzv-endpoint host:port train.py", {}, "`host:port`", "HOST:PORT"),
        ("--tee 4 train.py", {}, "'4'", "3 (both)"),
        ("--signals-to-handle SIGKILL train.py", {}, "SIGKILL cannot end a job", "choose from"),
        ("--nproc-per-nod3 2 train.py", {}, "unexpected argument", "--nproc-per-node"),
        (
            "--log-dir train.py --tee 3 train.py",
            {},
            "cannot write to the --log-dir",
            "name a directory",
        ),
        ("--signatures missing.yaml train.py", {}, "missing.yaml: No such file", "looks like this"),
        ("train.py", {"PYTHON_EXEC": "/no/python"}, "PYTHON_EXEC is /no/python", "unset it"),
        (
            "train.py",
            {"REMUSTER_HOME": "/proc/home"},
            "cannot use the home /proc/home",
            "set REMUSTER_HOME",
        ),
    ],
)
def test_a_bad_command_line(site, arguments, env, cause, remedy):
    site.script("mark('started')")
    message = refused(site, "run", *arguments.split(), env=env)
    assert cause in message
    assert remedy in message
    assert json.loads(site.call("jobs", "--json").stdout) == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("signatures:\n  - text: a\n    class: fatal\n", "line 3"),
        (
            "signatures:\n  - text: a\n    class: user\n  - regex: '('\n    class: user\n",
            "line 4: this pattern",
        ),
        ("signatures:\n  - class: user\n", "exactly one of"),
        ("signatures:\n  - {text: '', class: user}\n", "match every line"),
        ("version: 2\n", "reads version 1"),
        pytest.param("#" * 2_000_000, "limit of 1 MiB", id="huge"),
        pytest.param("signatures: " + "[" * 100_000, "rows.yaml", id="nested"),
    ],
)
def test_a_bad_signature_file(site, text, problem):
    assert problem in refused(
        site, "run", "--signatures", site.write("rows.yaml", text), site.script("mark('started')")
    )


def test_a_busy_port(site):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port} is already in use" in refused(
            site, "run", "--master-port", port, site.script("mark('started')")
        )


def test_the_name_of_a_running_job(site):
    site.start("--name", "taken", site.script("ready(); time.sleep(600)")).ready()
    assert "`taken` is still running" in refused(
        site, "run", "--name", "taken", "--no-python", "touch", "started"
    )


def test_asking_for_what_is_not_there(site):
    assert "there is no job named `x`" in refused(site, "report", "x")
    assert not site.home.exists()
    site.run("--no-python", "true")
    assert site.report("true")["phase"] == "Completed"
    assert "there is no rank 1" in refused(site, "logs", "--rank", 1)
    assert "there is no attempt 1" in refused(site, "logs", "--attempt", 1)


def test_a_database_that_cannot_be_read_is_left_alone(site):
    site.run("--no-python", "true")
    path = site.home / "remuster.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    for content, cause in (
        (path.read_bytes(), "version 99"),
        (b"not a database" * 99, "not a database"),
    ):
        path.write_bytes(content)
        assert cause in refused(site, "jobs")
        assert cause in refused(site, "run", "--no-python", "touch", "started")
        assert path.read_bytes() == content
