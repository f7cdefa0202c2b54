"""Several nodes on one machine, each a real agent."""

import json
import os
import signal

import pytest
from rig import DDP, PLACED, PRELOAD, ROOT, has_learned, parent, pick, signal_all, state, until

THREE_AND_A_SPARE = ("--local-nodes", 3, "--spares", 1)


def test_training_moves_to_a_warm_spare_and_the_job_pays_nothing(site):
    job = site.start(
        "--local-nodes", 2, "--spares", 1, "--max-restarts", 0, ROOT / "examples/train.py"
    )
    job.until(lambda: "step 99" in job.stdout)
    assert site.report()["spares"] == ["n2"]
    site.inject("node-loss", "--node", "n0")
    job.wait()

    assert has_learned(job)
    assert pick(site.incident(), "kind", "class", "node", "charged") == (
        "node",
        "node",
        "n0",
        False,
    )
    assert [place["node"] for place in site.report()["ranks"]] == ["n2", "n1"]
    assert site.starts() == ["cold", "warm"]
    assert site.health() == {"n0": "suspect", "n1": "healthy", "n2": "healthy"}
    assert job.stderr.count("restarting") == site.call("logs").stdout.count("restarting") == 1
    assert not site.processes()


def test_a_hundred_kills_leave_four_nodes_active_and_one_parked(site):
    job = site.start(
        "--local-nodes", 4, "--spares", 1, "--max-restarts", 100, site.script("print()\n", PLACED)
    )
    for attempt in range(100):
        assert job.nodes(4, attempt) == ["n0", "n1", "n2", "n3"]
        assert site.report()["spares"] == ["n4"]
        site.inject("kill", "--rank", attempt % 4)
    job.ready(4, 100)
    job.finish()
    assert set(site.health().values()) == {"healthy"}


def test_an_injected_hang_is_found_on_its_node(site):
    job = site.start(
        *THREE_AND_A_SPARE, "--nproc-per-node", 2, "--hang-timeout", "1s", site.script(PLACED)
    )
    job.ready(6)
    site.inject("hang", "--rank", 3)
    job.ready(6, attempt=1)
    job.finish()
    assert pick(site.incident(), "kind", "rank", "node") == ("hang", 3, "n1")


def test_a_killed_agent_is_replaced_without_waiting_for_its_lease(site):
    job = site.start(*THREE_AND_A_SPARE, "--lease", "1h", site.script(PLACED))
    rank = job.ready(3)[1]
    signal_all([parent(rank), rank], signal.SIGKILL)
    assert job.nodes(3, attempt=1) == ["n0", "n3", "n2"]
    job.until(lambda: site.report()["spares"] == ["n1"])
    job.finish()
    assert pick(site.incident(), "kind", "node", "charged") == ("node", "n1", False)


def test_a_frozen_node_is_replaced_and_fenced_when_it_wakes(site):
    job = site.start(*THREE_AND_A_SPARE, "--lease", "3s", site.script(PLACED))
    rank = job.ready(3)[1]
    frozen = (parent(rank), rank)
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    assert job.nodes(3, attempt=1) == ["n0", "n3", "n2"]
    for pid in reversed(frozen):
        os.kill(pid, signal.SIGCONT)
    until(lambda: not any(map(state, frozen)), "the old node to exit")
    assert "n1: this node was given up for lost, and has been replaced" in job.finish().stderr
    assert site.incident()["evidence"] == "lost n1: silent for 3.0 s"


def test_most_nodes_vanishing_together_is_one_incident_and_no_quarantine(site):
    job = site.start(
        "--local-nodes", 32, "--spares", 30, "--lease", "8s", "--no-python", "sleep", 600
    )
    job.until(lambda: site.call("report").returncode == 0 and len(site.report()["ranks"]) == 32)
    for place in site.report()["ranks"][2:]:
        os.kill(parent(place["pid"]), signal.SIGSTOP)
    job.until(lambda: site.report()["attempts"] == 2 and len(site.report()["ranks"]) == 32)
    assert len(site.incident()["nodes"]) == 30
    assert set(site.health().values()) == {"healthy", "suspect"}
    job.process.terminate()
    job.wait(143)
    assert not site.processes()


def test_a_hundred_agents_that_stop_at_their_own_pace_make_one_restart(site):
    stagger = "trap 'sleep 0.$((RANK % 10)); touch stopped-$RANK; exit' TERM; touch up-$RANK; sleep 600 & wait"
    script = f'if [ "$TORCHELASTIC_RESTART_COUNT" = 0 ]; then {stagger}; else [ $(ls stopped-* | wc -l) = 99 ]; fi'
    job = site.start("--local-nodes", 100, "--max-restarts", 1, "--no-python", "sh", "-c", script)
    job.until(lambda: len(list(site.path.glob("up-*"))) == 100)
    site.inject("kill", "--rank", 42)
    job.wait()
    assert pick(site.report(), "attempts", "incident_count") == (2, 1)


def test_with_no_spare_a_range_shrinks_and_a_fixed_size_fails(site):
    job = site.start(
        "--local-nodes", 3, "--nnodes", "2:3", "--join-timeout", "3s", site.script(PLACED)
    )
    job.ready(3)
    site.inject("node-loss", "--node", "n0")
    assert job.nodes(2, attempt=1) == ["n2", "n1"]
    site.inject("node-loss", "--node", "n1")
    assert "it has 1 of the 2 nodes that it needs" in job.wait(1).stderr


def test_the_controller_is_killed_in_the_middle_of_a_recovery(site):
    site.script(
        "ATTEMPT or signal.signal(signal.SIGTERM, lambda *_: (mark('stopping'), wait_for('stop'), sys.exit()))\n",
        PLACED,
    )
    job = site.start(*THREE_AND_A_SPARE, "train.py")
    os.kill(job.ready(3)[0], signal.SIGKILL)
    job.marked("stopping")
    os.kill(*site.processes("remuster controller"), signal.SIGKILL)
    (site / "stop").touch()
    assert job.nodes(3, attempt=1) == ["n0", "n1", "n2"]
    job.finish()
    assert pick(site.report(), "attempts", "retries_used", "incident_count") == (2, 1, 1)


def test_a_steadily_slow_rank_is_named_and_its_node_marked_sick(site):
    loop = "while not os.path.exists('go'):\n    time.sleep(0.1 * (RANK == 1))\n    step()\n"
    job = site.start("--local-nodes", 3, site.script(DDP, loop))
    job.until(lambda: "slow" in job.stderr)
    job.process.terminate()
    job.wait(143)
    assert pick(site.incident(), "kind", "rank", "node", "action") == ("slow", 1, "n1", "none")
    assert "suspect (sick)" in site.call("nodes").stdout


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (["kill", "--rank", 7], "not running a rank 7"),
        (["sick", "--node", "n9"], "no node `n9`; it has n0, n1"),
        (["device", "--node", "n0", "--device", 5], "no device `5`"),
    ],
)
def test_injecting_into_what_is_not_there(site, fault, problem):
    job = site.start("--name", "job", "--local-nodes", 2, site.script(PLACED))
    job.ready(2)
    result = site.call("inject", "job", *fault)
    assert result.returncode == 2
    assert problem in result.stderr
    job.finish()
    assert "it has ended" in site.call("inject", "job", *fault).stderr


def test_the_doctor_rehearses_faults_on_the_cpu(site):
    result = site.call("doctor", "--deep", "--json", env={**PRELOAD, "CUDA_VISIBLE_DEVICES": ""})
    found = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    passed = [
        "kill",
        "error",
        "sleep",
        "collective",
        "notice",
        "warm",
        "snapshots",
        "survivors",
        "in-process",
    ]
    assert [found[name] for name in [*passed, "kernel"]] == ["ok"] * 9 + ["skipped"], result.stdout
    assert not site.home.exists()
