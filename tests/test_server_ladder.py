"""Submitted jobs whose processes are the ranks of a gang, which the ladder recovers."""

import json
import os
import signal

from rig import parent, pick, signal_all, until
from server_rig import HOLD, own, queues, task, volcano
from training_rig import SAVING, TRAINEE

OPTED_IN = {"annotations": {"remuster.dev/recovery": "true"}}
RANKED = f'echo "$RANK $WORLD_SIZE" > "$REMUSTER_POD.rank"; {HOLD}'
# It fails unless the job that it has preempted has written a checkpoint.
URGENT = volcano("urgent", task(command="ls ckpt/step-*", resources={"cpu": 1}), queue="owner")


def place(server, pod, run):
    node = server.running(pod, run)[0]
    return node, (server.site / f"{pod}.rank").read_text().strip()


def test_a_rank_is_recovered_in_its_pod_and_a_lost_node_by_a_spare_that_is_then_replaced(server):
    job = own("a", task("a", 2, RANKED, {"cpu": 1}), recovery={"spares": 1, "maxRestarts": 1})
    server.with_nodes(4, "cpu=1").submit(job)
    (lost, first), (kept, second) = (place(server, f"a-a-{index}", 1) for index in (0, 1))
    assert (first, second) == ("0 2", "1 2")
    server.until(lambda: server.site.report()["spares"])
    pods = server.site.report()["pods"]
    server.site.inject("kill", "--rank", 1)
    assert place(server, "a-a-1", 2) == (kept, "1 2")
    assert server.site.report()["pods"] == pods

    server.running("a-a-0", 2)
    server.site.inject("node-loss", "--node", lost)
    assert place(server, "a-a-2", 1)[1] == "0 2"
    server.until(lambda: server.site.report()["spares"] not in ([], [lost], [pods[2]["node"]]))
    server.release()
    rows = [pick(incident, "kind", "charged") for incident in server.wait("a")["incidents"]]
    assert rows == [("signal", True), ("node", False)]


def test_a_pod_that_is_killed_or_whose_gpu_breaks_is_replaced_at_no_cost(server):
    job = own("a", task("a", 2, resources={"nvidia.com/gpu": 1}), maxRetry=1)
    server.with_nodes(2, "gpu=2").submit(job)
    node, gpu, _ = server.running("a-a-1")
    server.running("a-a-0")
    server.site.inject("device", "--node", node, "--device", gpu)
    assert server.running("a-a-1", run=2)[1] != gpu
    server.running("a-a-0", run=2)
    os.kill(parent(server.site.report()["pods"][0]["pid"]), signal.SIGKILL)
    server.running("a-a-0", run=3)
    server.release()
    report = server.wait("a")
    assert ([incident["kind"] for incident in report["incidents"]], report["retries_used"]) == (
        ["device", "node"],
        0,
    )


def test_a_policy_that_ends_the_job_comes_before_the_ladder_which_does_the_restarts(server):
    policies = [
        {"exitCode": 3, "action": "TerminateJob"},
        {"event": "PodFailed", "action": "RestartJob"},
    ]
    done = [{"event": "TaskCompleted", "action": "CompleteJob"}]

    def job(name, command):
        tasks = task("master", 1, f"echo >> {name}; {command}", policies=done), task("worker")
        return volcano(name, *tasks, policies=policies, maxRetry=3, metadata=OPTED_IN)

    server.start().submit(job("ends", "exit 3"), job("fails", "exit 4"), job("completes", "true"))
    for name, code, phase, runs in (
        ("ends", 1, "Terminated", 1),
        ("fails", 1, "Failed", 3),
        ("completes", 0, "Completed", 1),
    ):
        assert pick(server.wait(name, code), "phase", "attempts", "retries_used") == (
            phase,
            runs,
            runs - 1,
        )
        assert len((server.site / name).read_text()) == runs


def test_a_command_that_cannot_run_fails_the_job_at_once(server):
    missing = task(container={"command": ["python", "missing.py"]})
    never_fit = own("b", recovery={"probes": ["false"], "maxRestarts": 0})
    server.start().submit(own("a", missing), never_fit)
    assert "cannot read the script missing.py" in server.wait("a", code=1)["reason"]
    assert ("probe" in server.wait("b", code=1)["reason"], server.runs("b-a-0")) == (True, [])


def test_a_gang_is_scaled_suspended_and_resumed(server):
    server.start().submit(own("a", task("a", 2, RANKED), maxRetry=1))
    assert place(server, "a-a-0", 1)[1] == "0 2"
    for run, replicas in enumerate([3, 1], start=2):
        server.call("scale", "a", "--replicas", replicas)
        server.until(
            lambda size=replicas: (server.site / "a-a-0.rank").read_text() == f"0 {size}\n"
        )
        server.running("a-a-0", run)
    server.call("suspend", "a")
    server.reach("a", "Aborted")
    server.until(lambda: server.site.processes() == [server.job.process.pid])
    server.kill()
    server.again().call("resume", "a")
    server.release()
    report = server.wait("a")
    assert pick(report, "attempts", "retries_used") == (4, 0)
    suspended, resumed = report["attempt_history"][2:]
    assert all(incident["attempt"] < suspended["attempt"] for incident in report["incidents"])
    assert report["goodput"]["paused_ms"] >= resumed["started_at_ms"] - suspended["ended_at_ms"] > 0


def submit_as_guest(server, faults):
    """Trains on both nodes, until `URGENT` takes one of them."""
    owner = {"name": "owner", "resources": {"guaranteed": {"vcore": 1}}}
    owner["properties"] = {"preemption.delay": "1ms"}
    server.site.write("q.yaml", queues(owner, {"name": "guest"}))
    command = ["python", str(TRAINEE), json.dumps({"faults": faults, "state": SAVING})]
    # A busy machine gets time for each part of the save.
    patient = {"terminationGracePeriodSeconds": 200}
    pods = task("a", 2, resources={"cpu": 1}, pod=patient, container={"command": command})
    server.with_nodes(2, "cpu=1", "--queues", "q.yaml")
    server.submit(own("a", pods, queue="guest", maxRetry=2))


def test_a_preemption_saves_training_that_began_while_the_server_was_down(server, trainer):
    faults = [[None, 0, None, "start", "wait_for('on')"], [0, 0, 8, "top", "wait_for_pause()"]]
    submit_as_guest(server, faults)
    server.job.marked("awaiting-on")
    server.kill()
    (server.site / "on").touch()
    until((server.site / "awaiting-pause").exists)
    # The preemption then comes before any of them has connected again.
    agents = server.site.processes("remuster agent")
    signal_all(agents, signal.SIGSTOP)
    server.again().submit(URGENT)
    server.reach("a", "Restarting")
    signal_all(agents, signal.SIGCONT)
    server.wait("urgent")
    incidents = server.wait("a")["incidents"]
    assert [pick(i, "kind", "strategy", "steps_lost") for i in incidents] == [
        ("preempted", "dump", 0)
    ]
    assert (len(agents), trainer.is_exact(2), trainer.repeats()) == (2, True, 0)


def test_training_is_exact_through_a_kill_the_servers_death_and_a_preemption(server, trainer):
    submit_as_guest(server, [[1, 0, 4, "forward", "die()"], [0, 1, 8, "top", "wait_for_pause()"]])
    server.job.marked("awaiting-pause")
    server.kill()
    server.again().submit(URGENT)
    server.wait("urgent")
    report = server.wait("a")
    assert [pick(i, "kind", "strategy", "steps_lost", "charged") for i in report["incidents"]] == [
        ("signal", "recover-in-place", 0, True),
        ("preempted", "dump", 0, False),
    ]
    assert (trainer.is_exact(2), trainer.repeats()) == (True, 0)


def test_survivors_that_cannot_save_get_a_new_pod_for_one_whose_gpu_breaks(server, trainer):
    faults = [[0, 0, 8, "top", "wait_for('on')"]]
    container = {"command": ["python", str(TRAINEE), json.dumps({"faults": faults})]}
    pods = task("a", 2, resources={"nvidia.com/gpu": 1}, container=container)
    server.with_nodes(3, "gpu=1").submit(own("a", pods))
    server.job.marked("awaiting-on")
    node, (gpu,) = pick(server.site.report()["pods"][1], "node", "devices")
    server.site.inject("device", "--node", node, "--device", gpu)
    server.until(lambda: server.site.report()["incidents"])
    (server.site / "on").touch()
    incidents = server.wait("a")["incidents"]
    assert [pick(i, "kind", "strategy", "steps_lost") for i in incidents] == [
        ("device", "recover", 0)
    ]
    assert trainer.is_exact(2)


def test_a_gang_never_runs_without_a_task_and_its_master_is_rank_0(server):
    tasks = [
        task(name, count, RANKED, {"cpu": 1}) for name, count in (("worker", 3), ("master", 1))
    ]
    job = volcano("a", *tasks, minAvailable=2, plugins={"pytorch": []}, metadata=OPTED_IN)
    said = server.with_nodes(3, "cpu=1").submit(job).stderr
    home, rank = place(server, "a-master-0", 1)
    assert (rank, place(server, "a-worker-1", 1)[1], "never" in said) == ("0 3", "2 3", False)
    assert "capacity for 3 of its 4 pods" in server.call("explain", "a").stdout
    server.call("nodes", "quarantine", home)
    server.until(lambda: server.ask("/v1/nodes")[1][int(home[1:])]["state"] == "quarantined")
    server.site.inject("kill", "--rank", 0)
    server.until(lambda: server.read("explain", "a")["reason"] == "nodes-draining")
    assert (len(server.runs("a-worker-0")), server.site.incident()["kind"]) == (1, "signal")
    server.call("nodes", "release", home)
    assert place(server, "a-master-0", 2)[1] == "0 3"


def test_a_task_completes_with_the_replicas_that_had_room_even_if_a_finished_one_is_lost(server):
    done = [{"event": "TaskCompleted", "action": "CompleteJob"}]
    workers = task(
        "w", 4, f"test $REMUSTER_REPLICA = 0 || {{ {HOLD}; }}", {"cpu": 1}, policies=done
    )
    server.with_nodes(2, "cpu=1").submit(
        own("a", task("ps", command="sleep 600"), workers, minAvailable=3)
    )
    server.until(lambda: [pod for pod in server.site.report()["pods"] if pod["exit_code"] == 0])
    os.kill(parent(server.site.report()["pods"][1]["pid"]), signal.SIGKILL)
    server.until(lambda: server.site.report()["pods"][1]["pid"] is None)
    server.release()
    assert server.wait("a")["attempts"] == 1


def test_policies_that_end_a_gang_can_be_delayed_and_resumed_from(server):
    once = task(command=f'mkdir "$REMUSTER_JOB" && exit 3; {HOLD}')
    delayed = [{"event": "PodFailed", "action": "TerminateJob", "timeout": "2s"}]
    clock = volcano("clock", task(pod={"activeDeadlineSeconds": 3}))
    aborts = own("aborts", once, maxRetry=1, policies=[{"exitCode": 3, "action": "AbortJob"}])
    server.start().submit(own("delayed", once, policies=delayed), aborts, clock)
    assert server.wait("aborts", code=1)["phase"] == "Aborted"
    server.call("resume", "aborts")
    server.wait("clock", code=1)
    server.release()
    server.call("wait", "delayed", "aborts")


def test_a_deadline_or_an_init_container_is_the_jobs_own_fault(server):
    init = {
        "initContainers": [{"name": "i", "command": ["sh", "-c", "mkdir once && exit 1; true"]}]
    }
    again = [{"event": "PodFailed", "action": "RestartJob"}]
    late = own("late", task(pod={"activeDeadlineSeconds": 10}))
    server.start().submit(
        late, own("init", task(command="true", pod=init), policies=again, recovery=True)
    )
    assert ("deadline" in server.wait("late", code=1)["reason"], len(server.runs("late-a-0"))) == (
        True,
        1,
    )
    report = server.wait("init")
    assert pick(report, "retries_used", "retries_left") == (1, 2)
    assert [incident["charged"] for incident in report["incidents"]] == [True]
