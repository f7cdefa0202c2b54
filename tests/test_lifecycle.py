"""Jobs of plain pods under a server: policies, plugins, containers and commands."""

import json
import os
import signal

import pytest
from rig import DDP, free_port, parent, pick, state, until
from server_rig import HOLD, own, task, volcano

ON_FAILURE = [{"event": "PodFailed", "action": "RestartJob"}]


def test_max_retry_counts_runs_and_the_report_has_the_first_cause(server):
    failing = "until [ -s a-b-0.runs ]; do sleep 0.02; done; rm a-b-0.runs; echo oops >&2; exit 7"
    server.start().submit(volcano("a", task(command=failing), task("b"), policies=ON_FAILURE))
    report = server.wait("a", code=1)
    assert pick(report, "phase", "attempts", "retries_used") == ("Failed", 3, 2)
    fields = ("pod", "exit_code", "detail", "action", "victims")
    assert [pick(incident, *fields) for incident in report["incidents"]] == [
        ("a-a-0", 7, "oops", "restart", [1]),
        ("a-a-0", 7, "oops", "restart", [1]),
        ("a-a-0", 7, "oops", "fail", []),
    ]
    assert server.call("logs", "a", "--rank", 0).stdout == "oops\n" * 3
    server.until(lambda: server.site.processes() == [server.job.process.pid])


def test_with_no_policy_a_failed_pod_stays_failed_and_an_evicted_one_returns_alone(server):
    leaves_one = f"setsid sleep 600 & echo $! > $REMUSTER_POD.orphan; {HOLD}"
    server.start().submit(volcano("a", task(command="exit 3"), task("b", 2, leaves_one)))
    pid = int(server.running("a-b-1")[-1])
    orphan = int((server.site / "a-b-1.orphan").read_text())
    os.kill(parent(pid), signal.SIGKILL)
    server.running("a-b-1", run=2)
    server.until(lambda: state(orphan) is None)
    server.release()
    report = server.wait("a", code=1)
    assert [pick(pod, "name", "phase", "exit_code") for pod in report["pods"]] == [
        ("a-a-0", "Failed", 3),
        ("a-b-0", "Succeeded", 0),
        ("a-b-1", "Succeeded", 0),
    ]
    assert (len(server.runs("a-b-0")), report["retries_used"]) == (1, 0)
    assert not server.site.processes("sleep")


def test_an_aborted_job_can_be_resumed_and_a_cancelled_one_cannot(server):
    policies = [{"exitCode": 42, "action": "AbortJob"}]
    second = {"name": "second", "command": ["sh", "-c", "test -e mended || exit 42"]}
    job = volcano("a", task(command="test -e mended && exec sleep 600; exit 1"), policies=policies)
    job["spec"]["tasks"][0]["template"]["spec"]["containers"].append(second)
    server.start().submit(job)
    assert server.wait("a", code=1)["phase"] == "Aborted"
    assert "remuster resume a" in server.call("explain", "a").stdout
    assert "has not ended" in server.submit(job, code=2).stderr
    (server.site / "mended").touch()
    server.call("resume", "a")
    server.reach("a", "Running")
    server.call("cancel", "a")
    assert pick(server.wait("a", code=1), "phase", "retries_used") == ("Terminated", 0)
    server.call("cancel", "a")
    assert "has ended as Terminated" in server.call("resume", "a", code=2).stderr


def test_suspending_asks_first_kills_after_the_grace_period_and_frees_the_room(server):
    polite = task("polite", command=f"trap 'sleep 0.2; touch saved; exit' TERM; {HOLD}")
    deaf = task(
        "deaf", 1, f"trap '' TERM; {HOLD}", {"cpu": 1}, {"terminationGracePeriodSeconds": 1}
    )
    server.with_nodes(1, "cpu=1").submit(volcano("a", polite, deaf), volcano("b", deaf))
    server.running("a-polite-0"), server.running("a-deaf-0")
    server.call("suspend", "a")
    server.running("b-deaf-0")
    assert (server.reach("a", "Aborted")["incidents"], (server.site / "saved").exists()) == (
        [],
        True,
    )
    server.call("resume", "a")
    server.release()
    assert server.wait("a")["attempts"] == 2
    # The polite one had exited with 0, but only because it was asked to.
    assert [len(server.runs(pod)) for pod in ("a-polite-0", "a-deaf-0")] == [2, 2]


@pytest.mark.parametrize("probe", ["exec", "tcpSocket", "httpGet"])
def test_a_dependent_task_starts_when_its_server_is_ready_and_completes_the_job(server, probe):
    port = free_port()
    check = {"command": ["test", "-e", "up"]} if probe == "exec" else {"port": port}
    serve = f"{HOLD}; touch up; exec python -m http.server -b 127.0.0.1 {port}"
    readiness = {"readinessProbe": {probe: check, "periodSeconds": 1}}
    done = [{"event": "TaskCompleted", "action": "CompleteJob"}]
    client = task("client", command="test -e up", dependsOn={"name": ["web"]}, policies=done)
    server.start().submit(volcano("a", client, task("web", command=serve, container=readiness)))
    server.running("a-web-0")
    assert "depends on web" in server.call("explain", "a").stdout
    server.release()
    assert server.wait("a")["incidents"] == []


def test_containers_restart_in_their_pod_until_the_task_has_failed(server):
    init = {"name": "init", "command": ["sh", "-c", "echo init >> order"]}
    pod = {"restartPolicy": "OnFailure", "initContainers": [init]}
    looping = task(command="echo main >> order; exit 1", pod=pod, maxRetry=2)
    policies = [{"event": "TaskFailed", "action": "TerminateJob"}]
    server.start().submit(volcano("a", looping, policies=policies))
    assert "restarted 2 times" in server.wait("a", code=1)["reason"]
    assert (server.site / "order").read_text().split()[:3] == ["init", "main", "main"]


@pytest.mark.parametrize(
    ("pod", "container", "evidence"),
    [
        ({}, {"command": ["no-such-program"]}, "could not start `no-such-program`"),
        ({}, {"workingDir": "/no/such"}, "there is no directory /no/such"),
        ({"activeDeadlineSeconds": 1}, {}, "ran past its deadline of 1.0 s"),
        ({"initContainers": [{"name": "i", "command": ["false"]}]}, {}, "exited with code 1"),
    ],
)
def test_a_pod_that_cannot_run_says_why(server, pod, container, evidence):
    server.start().submit(volcano("a", task(pod=pod, container=container)))
    (incident,) = server.wait("a", code=1)["incidents"]
    assert (evidence in incident["evidence"], incident["action"]) == (True, "fail")


def test_a_pod_that_stays_pending_is_replaced_after_its_timeout(server):
    stuck_once = {"name": "i", "command": ["sh", "-c", "mkdir once && exec sleep 600; true"]}
    policies = [{"event": "PodPending", "action": "RestartPod", "timeout": "1s"}]
    job = volcano(
        "a", task(command="true", pod={"initContainers": [stuck_once]}), policies=policies
    )
    server.start().submit(job)
    assert server.wait("a")["incidents"][0]["evidence"] == "did not start"


def test_a_pod_gets_its_variables_as_text_and_none_of_the_servers_secrets(server):
    odd = "a b'\"; $(touch hacked) `x`"
    index = {"fieldRef": {"fieldPath": "metadata.annotations['volcano.sh/task-index']"}}
    env = [
        {"name": "ODD", "value": odd},
        {"name": "INDEX", "valueFrom": index},
        {"name": "BOTH", "value": "$(VC_TASK_INDEX)/$(INDEX)"},
        {"name": "API_TOKEN", "value": "not-for-the-logs"},
    ]
    dump = "import json, os; json.dump(dict(os.environ), open(os.environ['REMUSTER_POD'], 'w')); "
    container = {"env": env, "command": ["python", "-c", dump + "print(os.environ['API_TOKEN'])"]}
    job = volcano("a", task("my-task", 2, container=container), plugins={"env": [], "svc": []})
    server.start(env={"REMUSTER_SECRET": "0123456789abcdef"}).submit(job)
    server.wait("a")
    found = json.loads((server.site / "a-my-task-1").read_text())
    names = ("ODD", "BOTH", "VC_MY_TASK_NUM", "VC_MY_TASK_HOSTS")
    assert pick(found, *names) == (odd, "1/1", "2", "127.0.0.1,127.0.0.1")
    assert ("REMUSTER_SECRET" in found, "not-for" in server.call("logs", "a").stdout) == (
        False,
        False,
    )


def test_the_pytorch_plugin_forms_a_real_group_and_jobs_get_ports_of_their_own(server):
    server.site.write("ddp.py", DDP + "step(); print(dist.get_rank(), dist.get_world_size())")
    port = free_port()
    plugins = {"pytorch": [f"--port={port}", "--wait-master-enabled=true"]}
    first = volcano("a", task("master", command=f"echo $MASTER_PORT; {HOLD}"), plugins=plugins)
    tasks = [task(name, command="python ddp.py") for name in ("master", "worker")]
    server.start().submit(first, volcano("b", *tasks, plugins=plugins))
    server.wait("b")
    assert [server.call("logs", "b", "--rank", rank).stdout[-4:] for rank in (0, 1)] == [
        "0 2\n",
        "1 2\n",
    ]
    assert server.call("logs", "a", "--rank", 0).stdout == f"{port}\n"


def test_scaling_changes_only_the_last_pods(server):
    server.start().submit(volcano("a", task(replicas=2), task("b"), minAvailable=2))
    assert "name one of a, b" in server.call("scale", "a", "--replicas", 3, code=2).stderr
    server.call("scale", "a", "--task", "a", "--replicas", 3)
    third, second = (int(server.running(f"a-a-{index}")[-1]) for index in (2, 1))
    server.call("scale", "a", "--task", "a", "--replicas", 1)
    server.until(lambda: (state(second), state(third)) == (None, None))
    assert (
        "at most 100000"
        in server.call("scale", "a", "--task", "a", "--replicas", 10**6, code=2).stderr
    )
    server.release()
    assert [pod["name"] for pod in server.wait("a")["pods"]] == ["a-a-0", "a-b-0"]
    assert len(server.runs("a-a-0")) == 1


def test_a_job_is_deleted_with_its_logs_when_its_time_is_up_even_by_another_server(server):
    short = task(command="echo done")
    server.start().submit(volcano("a", short, ttlSecondsAfterFinished=0), volcano("b", short))
    uid = server.wait("a")["uid"]
    server.kill()
    server.again().until(lambda: [job["name"] for job in server.read("jobs")] == ["b"])
    assert not (server.site.home / "jobs" / uid).exists()


def test_a_job_file_runs_in_the_foreground_with_no_server(site):
    site.write(
        "job.json", json.dumps(own("a", task("a", 2, "echo $RANK/$WORLD_SIZE", processes=2)))
    )
    assert sorted(site.run("job.json").stdout.split()) == ["0/4", "1/4", "2/4", "3/4"]
    site.write("job.yaml", json.dumps(volcano("b", task(command="echo no >&2; exit 5"))))
    assert "b-a-0: exited with code 5" in site.run("job.yaml", code=1).stderr
    assert "does not apply to a job file" in site.run("--nnodes", 2, "job.yaml", code=2).stderr
    site.write("job.yaml", json.dumps(volcano("c", task(resources={"nvidia.com/gpu": 4096}))))
    assert "can never fit" in site.run("job.yaml", code=2).stderr


@pytest.mark.parametrize("kind", [own, volcano])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_the_end_of_a_foreground_command_ends_its_pods(site, server, kind, number, code):
    site.write("job.yaml", json.dumps(kind("a", task(command=f"setsid sleep 600 & {HOLD}"))))
    server.job = site.start("job.yaml")
    server.running("a-a-0")
    server.job.process.send_signal(number)
    server.job.wait(code)
    until(lambda: not site.processes())
    assert site.report()["phase"] == ("Terminated" if code == 143 else "Aborted")
