"""Sharing a server: gangs, GPUs, queues, preemption and what `explain` says."""

import json

from rig import pick
from server_rig import HOLD, own, queues, task, volcano

GPU = "nvidia.com/gpu"


def sized(name, replicas, cpu=1, kind=volcano, command=HOLD, **spec):
    return kind(name, task("a", replicas, command, {"cpu": cpu}), **spec)


def guaranteed(name, cpus):
    resources = {"guaranteed": {"vcore": cpus}}
    return {"name": name, "resources": resources, "properties": {"preemption.delay": "1ms"}}


def test_a_gang_of_four_with_room_for_three_starts_no_pod_and_is_not_starved(server):
    server.with_nodes(4, "cpu=1").submit(sized("first", 1))
    server.running("first-a-0")
    assert "gang is waiting" in server.submit(sized("gang", 4)).stderr
    server.submit(sized("small", 1))
    assert pick(server.read("explain", "gang"), "reason", "never") == ("no-room", False)
    assert "reserved for `gang`" in server.call("explain", "small").stdout
    assert server.site.report("gang")["pods"] == []
    server.release("first")
    nodes = {server.running(f"gang-a-{index}")[0] for index in range(4)}
    assert (len(nodes), server.runs("small-a-0")) == (4, [])
    server.release()
    server.call("wait", "first", "gang", "small")


def test_a_job_that_can_never_fit_says_so_at_once_and_blocks_nobody(server):
    wide = volcano("wide", task(resources={GPU: 8}))
    said = server.with_nodes(2, "cpu=1,gpu=4").submit(wide).stderr
    assert ("can never fit" in said, "8 GPUs" in said, "4 GPUs" in said) == (True, True, True)
    assert "can never fit" in server.call("wait", "wide", "--timeout", "0.1", code=124).stderr
    server.submit(sized("other", 2, command="true"))
    server.wait("other")


def test_at_its_timeout_a_hard_gang_fails_and_a_soft_one_gives_way(server):
    server.with_nodes(2, "cpu=1").submit(sized("first", 1))
    server.submit(sized("hard", 2, kind=own, gang={"timeout": "1s", "style": "Hard"}))
    assert pick(server.wait("hard", code=1), "phase", "attempts") == ("Failed", 0)
    server.submit(
        sized("soft", 2, kind=own, gang={"timeout": "1s"}), sized("small", 1, command="true")
    )
    server.wait("small")
    assert server.site.report("soft")["phase"] == "Pending"
    server.release()
    server.wait("soft")


def test_each_gpu_goes_to_one_job_and_bad_hardware_to_none(server):
    server.site.call("nodes", "quarantine", "n0")
    server.site.call("nodes", "quarantine", "n1", "--device", "3")
    jobs = [volcano(name, task(resources={GPU: 1})) for name in "abc"]
    server.with_nodes(2, "gpu=3").submit(*jobs, volcano("none"))
    held = [server.running(f"{name}-a-0")[:2] for name in "ab"]
    assert (sorted(held), len(server.running("none-a-0"))) == ([["n1", "4"], ["n1", "5"]], 2)
    assert pick(server.read("nodes")[1], "name", "used")[1][GPU] == 2
    server.call("nodes", "release", "n1", "--device", "3")
    assert server.running("c-a-0")[:2] == ["n1", "3"]


def test_priorities_order_a_queue_and_labels_steer_a_gang(server):
    server.site.write(
        "q.yaml",
        queues({"name": "default"})
        + "\n---\n"
        + json.dumps(
            {
                "apiVersion": "scheduling.k8s.io/v1",
                "kind": "PriorityClass",
                "metadata": {"name": "high"},
                "value": 9,
            }
        ),
    )
    labels = ("--node-label", "n0,n2:rack=a", "--node-label", "n1:rack=b")
    server.with_nodes(3, "cpu=1", "--queues", "q.yaml", *labels).submit(sized("first", 3))
    server.running("first-a-0")
    together = {"mode": "hard", "highestTierName": "rack"}
    server.submit(
        sized("low", 2), sized("high", 2, priorityClassName="high", networkTopology=together)
    )
    assert (
        "no PriorityClass `hihg`"
        in server.submit(sized("typo", 3, priorityClassName="hihg")).stderr
    )
    server.release("first")
    assert {server.running(f"high-a-{index}")[0] for index in (0, 1)} == {"n0", "n2"}
    assert server.runs("low-a-0") == []


def test_queues_are_reloaded_live_and_a_bad_file_leaves_the_old_ones(server):
    def capped(cpus):
        return queues({"name": "team", "resources": {"max": {"vcore": cpus}}})

    server.site.write("q.yaml", capped(1))
    server.with_nodes(1, "cpu=4", "--queues", "q.yaml")
    assert (
        "nowhere"
        in server.submit(sized("a", 1, queue="team"), sized("b", 1, queue="nowhere"), code=2).stderr
    )
    assert server.read("jobs") == []
    server.submit(sized("a", 1, queue="team"), sized("b", 1, queue="root.team"))
    assert server.read("explain", "b")["reason"] == "queue-max"

    server.site.write("q.yaml", capped("many"))
    server.until(lambda: "stay in force" in server.call("queues").stderr)
    assert pick(server.read("queues")[1], "path", "max", "waiting") == (
        "root.team",
        {"cpu": 1000},
        1,
    )
    server.site.write("q.yaml", capped(2))
    server.running("b-a-0")
    assert server.call("queues").stderr == ""

    server.call("suspend", "b")
    server.reach("b", "Aborted")
    server.site.write("q.yaml", queues({"name": "other"}))
    server.until(lambda: "root.team (draining)" in server.call("queues").stdout)
    assert "team" in server.call("resume", "b", code=2).stderr
    server.call("cancel", "b")


def test_acls_and_limits_go_by_the_tokens_user_and_groups(server):
    limits = [{"limit": "one each", "users": ["*"], "maxapplications": 1}]
    lab = {"name": "lab", "submitacl": " lab", "adminacl": "lead", "limits": limits}
    server.site.write("q.yaml", queues(lab, root={"submitacl": ""}))
    server.start("--queues", "q.yaml")

    def bearer(user, *flags):
        token = server.call("token", "create", "--user", user, *flags).stdout.strip()
        return {"env": {"REMUSTER_TOKEN": token}}

    member, guest, lead = bearer("member", "--groups", "lab"), bearer("guest"), bearer("lead")
    assert "guest" in server.submit(volcano("a", queue="lab"), code=2, **guest).stderr
    server.submit(volcano("a", queue="lab"), volcano("b", queue="lab"), **member)
    assert "member" in server.read("explain", "b")["cause"]
    assert "belongs to member" in server.call("suspend", "a", code=2, **guest).stderr
    server.call("logs", "a", "--server", server.url, code=2, **guest)
    server.call("logs", "a", "--server", server.url, **lead)
    server.call("suspend", "a", **lead)
    server.running("b-a-0")
    server.call("resume", "a", code=2, **guest)
    server.call("resume", "a", **lead)
    server.call("cancel", "b", **member)

    server.call("token", "revoke", server.read("token", "list")[0]["id"])
    assert "does not know this token" in server.call("queues", code=2, **member).stderr
    assert member["env"]["REMUSTER_TOKEN"].encode() not in b"".join(
        path.read_bytes() for path in server.site.home.glob("remuster.db*")
    )


def test_a_job_that_is_preempted_five_times_saves_each_time_and_uses_no_retry(server):
    server.site.write("q.yaml", queues(guaranteed("owner", 2), {"name": "guest"}))
    saving = f"trap 'echo $REMUSTER_NODE >> saved; exit 1' TERM; {HOLD}"
    policies = [{"events": ["PodFailed", "PodEvicted"], "action": "RestartJob"}]
    server.with_nodes(2, "cpu=1", "--queues", "q.yaml")
    server.submit(sized("plain", 2, command=saving, queue="guest", maxRetry=1, policies=policies))
    for run in range(1, 6):
        server.running("plain-a-0", run), server.running("plain-a-1", run)
        # It waits only for the pod whose place it takes.
        has_saved = f"test $(grep -c $REMUSTER_NODE saved) = {run}"
        server.submit(sized("urgent", 1, command=has_saved, queue="owner"))
        server.wait("urgent")
    server.release()
    report = server.wait("plain")
    assert len(server.site.lines("saved")) == 10
    assert pick(report, "attempts", "retries_used") == (6, 0)
    assert {pick(i, "kind", "evidence", "charged") for i in report["incidents"]} == {
        ("preempted", "preempted for urgent", False)
    }


def test_an_elastic_job_is_shrunk_rather_than_stopped_and_grows_back(server):
    server.site.write("q.yaml", queues(guaranteed("owner", 1), {"name": "guest"}))
    server.with_nodes(3, "cpu=1", "--queues", "q.yaml")
    server.submit(sized("wide", 3, queue="guest", minAvailable=2))
    server.running("wide-a-2")
    server.submit(sized("urgent", 1, command="true", queue="owner"))
    server.running("wide-a-2", run=2)
    assert [len(server.runs(f"wide-a-{index}")) for index in (0, 1)] == [1, 1]
