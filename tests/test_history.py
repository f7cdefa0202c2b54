"""What faults have cost, how that outlives the jobs, and `remuster rm`."""

import json
import os
import re
import signal

import pytest
from rig import PLACED, pick, signal_all, until
from server_rig import own, queues, task
from service_rig import GPU, Service, stage

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
RESTART_JOB = [{"event": "PodFailed", "action": "RestartJob"}]


def costs(site, *flags):
    result = site.call("nodes", "--cost", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return {
        row["name"]: pick(row, "incidents", "lost_gpu_seconds") for row in json.loads(result.stdout)
    }


def names(site):
    return [job["name"] for job in json.loads(site.call("jobs", "--json").stdout)]


def kill_once(server, pod):
    os.kill(int(server.running(pod)[-1]), signal.SIGKILL)
    server.running(pod, 2)


def test_a_fault_costs_its_node_the_time_of_all_the_gpus_that_it_has_idled(site):
    script = site.script(PLACED, "assert (RANK, ATTEMPT) != (0, 1)")
    flags = ("--name", "j", "--local-nodes", 2, "--nproc-per-node", 2)
    job = site.start(*flags, script, env=FOUR_GPUS)
    os.kill(job.ready(4)[3], signal.SIGKILL)
    job.ready(4, attempt=1)
    job.finish()
    killed, raised = site.report()["incidents"]
    assert (killed["gpus"], killed["lost_gpu_ms"]) == (4, 4 * killed["downtime_ms"])
    assert killed["lost_gpu_ms"] > 0
    # The script's own error would have come on any node.
    by_node = {"n1": (1, killed["lost_gpu_ms"] / 1000), "n0": (0, 0)}
    assert list(costs(site, "--since", "7d").items()) == list(by_node.items())
    assert costs(site, "--by", "cause") == {
        "signal": by_node["n1"],
        "exit": (1, raised["lost_gpu_ms"] / 1000),
    }
    text = site.call("nodes", "--cost").stdout
    assert re.search(r"^2 faults cost [\d.]+ GPU-seconds", text)
    assert re.search(r"^\(no node's fault\) +- +1 ", text, re.M)
    assert "GPU-seconds on 4 GPUs" in site.call("report").stdout
    assert costs(site, "--since", "1ms") == {"n0": (0, 0), "n1": (0, 0)}

    uid = site.report()["uid"]
    assert site.call("rm", "j").stderr == f"Removed j ({uid}).\n"
    assert (names(site), list((site.home / "jobs").iterdir())) == ([], [])
    assert costs(site) == by_node


def test_a_job_with_no_gpu_loses_no_gpu_time(site):
    job = site.start(site.script(PLACED), env={"CUDA_VISIBLE_DEVICES": ""})
    os.kill(job.ready(1)[0], signal.SIGKILL)
    job.ready(1, attempt=1)
    job.finish()
    (incident,) = site.report()["incidents"]
    assert pick(incident, "gpus", "lost_gpu_ms") == (0, 0)


def test_simulate_replays_the_homes_own_faults(site):
    assert "has no fault" in site.call("simulate", "--history").stderr
    job = site.start("--local-nodes", 2, "--spares", 1, site.script(PLACED), env=FOUR_GPUS)
    job.ready(2)
    site.inject("node-loss", "--node", "n1")
    os.kill(job.ready(2, attempt=1)[0], signal.SIGKILL)
    job.ready(2, attempt=2)
    job.finish()
    assert {name: count for name, (count, _) in costs(site).items()} == {"n0": 1, "n1": 1, "n2": 0}
    flags = ("--job-nodes", 2, "--json")
    forecast = json.loads(site.call("simulate", "--history", "7d", *flags).stdout)
    assert pick(forecast, "nodes", "faults") == (3, 2)
    assert "this home's" in forecast["assumptions"][0]
    assert site.call("simulate", "--history", "1ms").returncode == 2


def test_a_server_counts_by_queue_in_its_api_and_its_metrics(server):
    server.site.write("q.yaml", queues({"name": "a"}, {"name": "b"}))
    server.with_nodes(2, "cpu=4,gpu=2", "--queues", "q.yaml")
    pods = task(replicas=2, resources={"nvidia.com/gpu": 2})
    server.submit(own("j", pods, queue="a", recovery=False, policies=RESTART_JOB))
    node = server.running("j-a-1")[0]
    server.running("j-a-0")
    kill_once(server, "j-a-1")
    server.release()
    (incident,) = server.wait("j")["incidents"]
    seconds = incident["lost_gpu_ms"] / 1000
    assert (incident["gpus"], seconds > 0) == (4, True)
    remote = ("--server", server.url)
    server.call("rm", "j", *remote)
    assert costs(server.site, "--by", "queue", *remote) == {"root.a": (1, seconds)}
    assert costs(server.site, *remote)[node] == (1, seconds)
    replayed = server.call("simulate", "--history", "--json", *remote)
    assert json.loads(replayed.stdout)["faults"] == 1
    assert "the history covers only" in replayed.stderr
    samples = dict(re.findall(r"^remuster_(\S*lost_gpu\S*) (\S+)", server.ask("/metrics")[1], re.M))
    assert {name: float(value) for name, value in samples.items() if float(value)} == {
        f'node_lost_gpu_seconds_total{{node="{node}"}}': seconds,
        'queue_lost_gpu_seconds_total{queue="root.a"}': seconds,
        'lost_gpu_seconds_total{kind="signal"}': seconds,
    }
    assert 'queue_lost_gpu_seconds_total{queue="root.b"}' in samples


def test_an_instance_costs_its_gpus_until_it_is_back_although_the_service_answers(server):
    server.with_nodes(1, "cpu=4,gpu=2")
    service = Service(server.site, stage(resources=GPU)).submit(server)
    service.kill("a-1")
    (incident,) = service.reach("healthy", faults=1)["incidents"]
    assert pick(incident, "gpus", "downtime_ms") == (1, 0)
    assert incident["lost_gpu_ms"] == sum(incident["phases_ms"].values()) > 0


def test_a_replacement_that_crashes_is_the_programs_fault_and_costs_until_the_end(server):
    server.with_nodes(1, "cpu=4,gpu=1")
    service = Service(server.site, stage(replicas=1, resources=GPU)).submit(server)
    server.site.write("broken", "no such weights")
    service.kill("a-0")
    report = service.reach("redeploying", faults=2)
    killed, crashed = report["incidents"]
    assert (killed["class"], crashed["class"], crashed["follows"]) == ("transient", "user", 1)
    assert "no such weights" in crashed["evidence"]
    assert "it is running" not in server.call("explain", "s").stdout
    server.call("cancel", "s")
    ended = server.reach("s", "Terminated")
    assert ended["downtime_ms"] >= report["downtime_ms"] > 0
    assert ended["incidents"][0]["lost_gpu_ms"] == killed["lost_gpu_ms"]
    assert ended["incidents"][1]["lost_gpu_ms"] > 0


@pytest.mark.parametrize("recovery", [True, False], ids=["gang", "plain pods"])
def test_a_job_that_is_cancelled_while_down_keeps_its_downtime(server, recovery):
    server.with_nodes(1, "cpu=4,gpu=1")
    policies = {} if recovery else {"policies": RESTART_JOB}
    server.submit(own("j", task(resources=GPU), recovery=recovery, **policies))
    node, gpu, pid = server.running("j-a-0")
    if recovery:
        server.call("inject", "j", "device", "--node", node, "--device", gpu)
    else:
        server.call("nodes", "quarantine", node)
        os.kill(int(pid), signal.SIGKILL)
    down_ms = server.until(
        lambda: (ms := server.site.report("j")["downtime_ms"]) > 500 and ms, "downtime"
    )
    server.call("cancel", "j")
    report = server.reach("j", "Terminated")
    assert report["downtime_ms"] >= down_ms
    assert report["incidents"][0]["lost_gpu_ms"] >= down_ms


def test_a_job_that_waits_for_a_quarantined_gpu_is_not_told_that_it_can_never_fit(server):
    server.with_nodes(1, "cpu=4,gpu=2").call("nodes", "quarantine", "n0", "--device", "1")
    server.submit(own("j", task(resources={"nvidia.com/gpu": 2})))
    assert "is waiting: it does not fit while a GPU of n0" in server.call("explain", "j").stdout


def test_the_incidents_of_an_earlier_version_are_counted(site):
    site.restore("home-1")
    jobs = json.loads(site.call("jobs", "--json").stdout)
    counted = sum(count for count, _ in costs(site, "--by", "cause").values())
    assert counted == sum(job["incident_count"] for job in jobs) > 0


def test_rm_leaves_live_and_suspended_jobs_and_the_users_files(server):
    site = server.start().site
    site.write("ckpt/step-1", "weights")
    server.submit(
        *(
            own(name, task(command=f"exit {code}"), maxRetry=1)
            for name, code in [("done", 0), ("bad", 1)]
        )
    )
    server.submit(own("live"), own("paused"))
    server.running("live-a-0"), server.running("paused-a-0")
    server.call("suspend", "paused")
    server.reach("paused", "Aborted"), server.wait("bad", code=1)
    files = site.home / "jobs" / server.wait("done")["uid"]
    files.mkdir(exist_ok=True)
    (files / "link").symlink_to(site / "ckpt")
    for flags in [(), ("--server", server.url)]:
        for name, why in [
            ("live", "has not ended"),
            ("paused", "can still be resumed"),
            ("none", "no job"),
        ]:
            assert why in server.call("rm", "done", name, *flags, code=2).stderr
        assert "No job ended" in server.call("rm", "--older-than", "30d", *flags).stderr
        listed = server.call("rm", "--older-than", "0s", "--dry-run", *flags).stdout
        assert sorted(listed.split()[1::2]) == ["bad", "done"]
    assert "add a unit" in server.call("rm", "--older-than", "30", code=2).stderr
    assert server.ask("/v1/jobs/live", method="delete")[0] == 409
    token = server.call("token", "create", "--user", "ada").stdout.strip()
    assert server.ask("/v1/jobs/done", token=token, method="delete")[0] == 403
    assert len(names(site)) == 4

    assert server.call("rm", "--older-than", "0s").stderr == "Removed 2 jobs.\n"
    assert sorted(names(site)) == ["live", "paused"]
    assert not files.exists()
    assert (site / "ckpt/step-1").read_text() == "weights"
    server.call("resume", "paused")
    server.release()
    server.wait("paused"), server.wait("live")


def test_rm_takes_a_job_whose_processes_were_all_killed_and_not_before(site):
    job = site.start("--name", "j", site.script(PLACED))
    job.ready()
    assert site.call("rm", "j").returncode == 2
    assert "No job ended" in site.call("rm", "--older-than", "0s").stderr
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(site.processes(), number)
    job.wait(-signal.SIGKILL)
    until(lambda: site.report("j")["phase"] == "Aborted")
    assert site.call("rm", "--older-than", "0s").stderr == "Removed 1 job.\n"


def test_a_pod_in_a_crash_loop_is_restarted_and_down_in_its_report(server):
    looping = task(command="exit 3", pod={"restartPolicy": "OnFailure"}, maxRetry=2)
    server.start().submit(own("j", looping, recovery=False))
    server.until(lambda: len(server.site.report("j")["incidents"]) >= 3, "three restarts")
    report = server.site.report("j")
    assert {incident["action"] for incident in report["incidents"]} == {"restart"}
    assert (report["goodput"]["at_most"], report["goodput"]["down_ms"] > 0) == (True, True)
    assert "not run again" not in server.call("report", "j").stdout
    assert "crash-loop" in [advice["topic"] for advice in report["advice"]]
    server.until(lambda: "is not running" in server.call("explain", "j").stdout, "a back-off")
    server.until(lambda: "downtime_until_ms" in server.site.report("j"), "the job to be down")


@pytest.mark.parametrize("reason", ["a\nb", "a\r\nb", "a\t\x1b[31mb"])
def test_a_reason_stays_in_its_row(site, reason):
    site.call("nodes", "quarantine", "n1", "--reason", reason)
    _, row = site.call("nodes").stdout.splitlines()
    assert row.endswith("  a b")
