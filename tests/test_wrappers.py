"""Launchers that are within a job's command: torchrun is taken over, and others are left room."""

import json
import shutil

import pytest
from rig import DDP, PLACED, pick
from server_rig import own

WHERE = (
    'print("rank", RANK, "of", os.environ["WORLD_SIZE"], os.environ.get("WORD"),'
    " os.path.basename(os.getcwd()), *sys.argv[1:])\n"
)


def job_file(site, script, replicas=1, **recovery):
    site.write("train.sh", script)
    task = {"name": "w", "replicas": replicas, "command": ["bash", "train.sh"]}
    return site.write("job.yaml", json.dumps(own("j", task, recovery=recovery)))


def test_a_torchrun_in_a_pipe_restarts_warm_and_its_script_runs_once_around_it(site):
    site.script(
        "import yaml\n",
        WHERE,
        # The other node's start is warm only if its ranks have made their imports.
        "ready()\nRANK == 3 and not ATTEMPT and (wait_for('ready-0-0'), die())\n",
        "ATTEMPT or time.sleep(600)",
        name="sub/t.py",
    )
    script = """
        set -eo pipefail
        echo before >> ran
        cd sub
        export WORD=hello PYTHONPATH=/nowhere
        torchrun --nproc-per-node 2 t.py 'a b' 2>&1 | tee -a train.log
        echo after | tee -a ../ran
    """
    site.run("--local-nodes", 2, job_file(site, script, 2))
    assert site.lines("ran") == ["before"] * 2 + ["after"] * 2
    assert pick(site.incident(), "rank", "kind") == (3, "signal")
    assert (site.starts(), site.report()["attempt_history"][1]["world_size"]) == (
        ["cold", "warm"],
        4,
    )
    assert site.lines("sub/train.log").count("rank 3 of 4 hello sub a b") == 2
    assert site.call("logs", "--rank", 3).stdout == "rank 3 of 4 hello sub a b\n" * 2
    logs = site.call("logs").stdout
    assert (logs.count("rank 3 of 4"), logs.count("after")) == (2, 2)


def test_a_script_may_start_torchrun_twice_and_sees_its_failure(site):
    site.script("print(sys.argv[1], RANK); sys.argv[1] == 'second' and 1 / RANK")
    script = (
        "torchrun train.py first; torchrun --nproc-per-node 2 train.py second || echo $? > status"
    )
    job = site.run("--max-restarts", 0, "--no-python", "sh", "-c", script, code=1)
    assert (job.stdout.count("first 0"), site.lines("status")) == (1, ["1"])
    assert pick(site.incident(), "rank", "evidence") == (0, "ZeroDivisionError: division by zero")


def test_an_error_after_torchrun_is_no_success_and_does_not_repeat_the_training(site):
    site.script("print('trained')")
    job = site.run("--no-python", "sh", "-c", "torchrun train.py && exit 7", code=1)
    assert (site.incident()["exit_code"], job.stdout) == (7, "trained\n")


def test_a_spare_and_a_new_pod_run_the_script_up_to_its_torchrun_and_no_further(site, server):
    site.script(PLACED)
    script = "echo $REMUSTER_NODE >> before\ntorchrun train.py && echo $REMUSTER_NODE >> after"
    server.with_nodes(4, "cpu=1")
    job_file(site, script, 2, spares=1)
    manifest = json.loads((site / "job.yaml").read_text())
    manifest["spec"]["tasks"][0]["resources"] = {"cpu": 1}
    server.submit(manifest)

    def nodes(attempt):
        server.until(lambda: all((site / f"ready-{attempt}-{rank}").exists() for rank in (0, 1)))
        return [(site / f"node-{attempt}-{rank}").read_text() for rank in (0, 1)]

    lost = nodes(0)[1]
    server.until(lambda: len(site.lines("before")) == 3)
    site.inject("node-loss", "--node", lost)
    last = nodes(1)
    server.until(lambda: len(site.lines("before")) == 4)
    server.release()
    server.wait("j")
    assert (sorted(site.lines("after")), site.incidents("kind")) == (sorted(last), ["node"])


def test_a_script_that_fails_before_its_torchrun_on_one_node_is_tried_again(site):
    site.script(WHERE)
    script = """
        [ $RANK = 0 ] || [ -e failed ] || {
            until [ "$(remuster status --json | grep -c '"pid"')" = 1 ]; do sleep 0.1; done
            touch failed; exit 3
        }
        torchrun --nproc-per-node 2 train.py
    """
    job = site.run("--local-nodes", 2, job_file(site, script, 2))
    assert job.stdout.count(" of 4 ") == 4
    assert "ended before it started torchrun: exited with code 3" in site.incident()["evidence"]


def test_accelerate_is_taken_over(site):
    site.script(DDP, "step(); RANK and not ATTEMPT and die(); step()")
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "train.py"]
    site.run("--no-python", *launch)
    assert (site.incident()["rank"], site.starts()) == (1, ["cold", "warm"])


def test_a_torchrun_of_one_node_on_each_of_several_is_left_alone_with_a_warning(site):
    site.script(WHERE, "wait_for('go')")
    job = site.start("--local-nodes", 2, job_file(site, "torchrun --standalone train.py", 2))
    job.until(lambda: "torchrun starts this job's processes" in site.call("logs").stdout)
    assert job.finish().stdout.count("rank 0 of 1") == 2


def test_a_torchrun_that_one_node_starts_to_prepare_is_not_joined_to_the_others(site):
    site.script("print(sys.argv[1], os.environ['WORLD_SIZE'])")
    script = """
        [ $RANK = 0 ] && torchrun --master-port 0 train.py prepare
        torchrun --nnodes 2 train.py train
    """
    job = site.run("--local-nodes", 2, job_file(site, script, 2))
    assert sorted(job.stdout.splitlines()) == ["prepare 1", "train 2", "train 2"]


def test_another_launcher_can_listen_on_the_master_port(site):
    """A copy of the shell stands in for mpirun, which remuster knows only by its name."""
    shutil.copy(shutil.which("sh"), site / "mpirun")
    listen = "import socket; socket.create_server(('localhost', int(os.environ['MASTER_PORT']))); wait_for('go')"
    job = site.start(job_file(site, f"./mpirun -c 'python {site.script(listen)}; exit $?'"))
    job.until(lambda: "mpirun starts this job's processes" in site.call("logs").stdout)
    job.finish()
    assert site.report()["incidents"] == []


@pytest.mark.parametrize("port", ["os.environ['MASTER_PORT']", "0"])
def test_jax_gets_the_master_port_only_if_its_coordinator_is_to_listen_there(site, port):
    site.install("jax/__init__", "from jax import distributed")
    bind = "import socket; socket.create_server(('localhost', int(address.split(':')[1])))"
    site.install("jax/distributed", f"def initialize(address): {bind}")
    script = f"""
        import jax, socket
        jax.distributed.initialize("localhost:" + str({port}))
        print(socket.socket().connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0)
    """
    assert site.run("--max-restarts", 0, site.script(script)).stdout == f"{port == '0'}\n"
