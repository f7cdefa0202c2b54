"""A cluster that teams share: quotas, namespaces, and users with roles of their own."""

import base64
import json
import subprocess
import zlib

from base import until
from server_rig import queues
from space import SLOT

GPU = {"nvidia.com/gpu": "2"}


def quota(space, hard):
    space.kubectl("create", "quota", "few", f"--hard={hard}")
    until(lambda: space.get("few", "resourcequotas").get("status"))


def test_a_job_that_waits_for_a_quota_holds_nothing_and_spends_nothing(space):
    quota(space, "requests.nvidia.com/gpu=4")
    space.guest("other", scheduler="default-scheduler", limits=GPU)
    space.node_of("other")
    space.apply(space.job("large", space.task(replicas=3, limits=GPU)))
    space.says("large", f"ResourceQuota {space.name}/few allows 4 GPUs")
    space.apply(space.job("first", space.task(limits=GPU)))
    space.reach("first", "Running")
    space.apply(space.job("second", space.task(limits=GPU)))
    space.says("second", "of which 4 GPUs are in use")
    assert set(space.pods()) == {"other", "first-a-0"}
    assert sum(node["used"].get("nvidia.com/gpu", 0) for node in space.read("nodes")) <= 4
    space.exit("other", 0)
    space.reach("second", "Running", incidents=0)
    space.kubectl("delete", "quota", "few")
    space.release()
    space.reach("large", "Completed", incidents=0, retriesUsed=0)


def test_a_job_gives_its_nodes_back_when_a_quota_refuses_what_was_not_foreseen(space):
    quota(space, "count/services=0")
    space.apply(space.job("j", space.task(replicas=3, limits=SLOT)))
    until(lambda: space.status("j"))
    until(lambda: space.read("explain", "j")["reason"] == "resource-quota")
    until(lambda: not any(node["used"].get("example.com/slot") for node in space.read("nodes")))
    space.kubectl("delete", "quota", "few")
    space.reach("j", "Running", running=3, incidents=0)


def test_a_namespace_gives_its_jobs_their_groups_their_queue_and_its_caps(space):
    parent = {"name": "tag", "value": "namespace.parentqueue"}
    rule = {"name": "tag", "value": "namespace", "create": True, "parent": parent}
    root = {"name": "root", "queues": [{"name": "teams", "parent": True, "submitacl": " vision"}]}
    space.set_queues(
        json.dumps(
            {"partitions": [{"name": "default", "placementrules": [rule], "queues": [root]}]}
        )
    )
    space.apply(space.job("j", space.task(replicas=2, limits=SLOT)))
    space.says("j", "queue")
    notes = {
        "remuster.dev/groups": "vision, audio",
        "yunikorn.apache.org/parentqueue": "root.teams",
        "yunikorn.apache.org/namespace.quota": '{"example.com/slot": "1"}',
    }
    space.cluster.patch("namespaces", "", space.name, {"metadata": {"annotations": notes}})
    space.says("j", f"the max of queue `root.teams.{space.name}` is 1 of example.com/slot")
    space.kubectl("annotate", "namespace", space.name, "yunikorn.apache.org/namespace.quota-")
    space.reach("j", "Running", running=2)


def test_a_name_with_a_dot_is_one_queue_as_in_yunikorn(space):
    space.set_queues(queues({"name": "a_dot_b"}, {"name": "c", "queues": [{"name": "d"}]}))
    space.apply(space.job("flat", queue="a.b"), space.job("nested", queue="c.d"))
    space.reach("flat", "Running", queue="root.a_dot_b")
    space.reach("nested", "Running", queue="root.c.d")


def user(space, name, role):
    """The variables of somebody who has a certificate, and a role in this namespace alone."""
    state, own = space.cluster.state, space.site / name
    options = ["-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", "-days", "1"]
    files = [
        "-CA",
        state / "ca.crt",
        "-CAkey",
        state / "ca.key",
        "-keyout",
        f"{own}.key",
        "-out",
        f"{own}.crt",
    ]
    subprocess.run(["openssl", "req", "-x509", *options, *files], check=True, capture_output=True)
    config = (state / "kubeconfig").read_text().replace(f"{state}/admin.", f"{own}.")
    assert str(own) in config
    space.site.write(f"{name}.yaml", config)
    space.kubectl("create", "rolebinding", name, f"--clusterrole={role}", f"--user={name}")
    return {"KUBECONFIG": f"{own}.yaml"}


def test_kubernetes_says_who_a_user_is_and_its_roles_decide_what_they_see_and_do(space):
    editor, viewer = user(space, "editor", "edit"), user(space, "viewer", "view")
    other = f"{space.name}-other"
    space.cluster.add_namespace(other)
    space.undo.append(lambda: space.cluster.delete("rjobs", other))
    foreign = space.job("j", metadata={"namespace": other}, queue="default")
    foreign["spec"]["tasks"][0]["template"]["spec"]["nodeSelector"] = {"no": "such"}
    space.call("submit", "-", input=json.dumps(foreign))
    space.call("submit", "-", input=json.dumps(space.job("j")), env=editor)
    space.running("j-a-0")

    for env in (editor, viewer):
        listed = json.loads(space.call("jobs", "--json", env=env).stdout)
        assert [job["namespace"] for job in listed] == [space.name]
        until(lambda env=env: "hello from j-a-0" in space.call("logs", "j", env=env).stdout)
    for env, words, text in [
        (editor, ["report", f"{other}/j"], "there is no job"),
        (editor, ["nodes"], "editor may not list nodes"),
        (editor, ["nodes", "quarantine", "node2"], "editor may not change nodes"),
        (editor, ["queues"], "editor may not see the jobs of all namespaces"),
        (editor, ["queues", "--apply", "-"], "editor may not change the queues"),
        (editor, ["submit", "-"], f"editor may not create jobs in the namespace {other}"),
        (viewer, ["cancel", "j"], f"viewer may not change jobs in the namespace {space.name}"),
    ]:
        given = queues({"name": "default"}) if "queues" in words else json.dumps(foreign)
        result = space.site.call(*words, env=env, input=given)
        assert result.returncode, words
        assert text in result.stderr, words

    def ask(path, token):
        prefix = "/api/v1/namespaces/remuster/services/remuster:api/proxy"
        connection = space.cluster.connect()
        connection.request("GET", prefix + path, headers={"X-Remuster-Token": token})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()

    key = space.call("dashboard", env=viewer).stdout.strip().partition("#key=")[2]
    space.kubectl(
        "create",
        "rolebinding",
        "robot",
        "--clusterrole=view",
        f"--serviceaccount={space.name}:default",
    )
    token = space.kubectl("create", "token", "default").strip()
    before = space.cluster.leader()["metadata"]["name"]
    space.cluster.delete("pods", "remuster", before)
    space.cluster.leader(other_than=before)
    for secret in (key, token):
        status, page = ask("/dashboard/jobs", secret)
        assert (status, space.name in page, other in page) == (200, True, False)
    forged = key[:-1] + ("1" if key.endswith("0") else "0")
    assert [ask("/v1/jobs", secret)[0] for secret in (token, key, forged)] == [200, 401, 401]
    assert (ask("/dashboard/jobs", forged)[0], ask("/metrics", token)[0]) == (401, 403)
    space.call("cancel", "j", env=editor)
    assert "editor" in space.reach("j", "Terminated")["message"]
    assert space.kubectl("get", "csr", "-o", "name") == ""


def test_reports_output_and_costs_outlive_the_job_and_the_leader(space):
    def costs():
        return {
            row["name"]: row["incidents"] for row in space.read("nodes", "--cost", "--by", "cause")
        }

    failing = space.task(command="echo the last words; exit 3", policies=[])
    space.apply(space.job("bad", failing), space.job("good", space.task(command="echo fine")))
    space.reach("bad", "Failed"), space.reach("good", "Completed")
    reports = {name: space.report(name) for name in ("bad", "good")}
    for report in reports.values():
        until(
            lambda uid=report["uid"]: space.cluster.get(
                "configmaps", "remuster", f"remuster-job-{uid}"
            )
        )
    space.apply(space.job("removed", failing))
    space.reach("removed", "Failed")
    uid, counted = space.report("removed")["uid"], costs()
    space.call("rm", f"{space.name}/removed")
    assert "removed" not in space.kubectl("get", "rjobs") + space.call("jobs", "--json").stdout

    def is_stored():
        maps = space.cluster.list("configmaps", "remuster", "labelSelector=remuster.dev/costs")
        packed = (own["data"]["losses"].partition(":")[2] for own in maps)
        return any(uid.encode() in zlib.decompress(base64.b64decode(own)) for own in packed)

    until(is_stored, "the costs to be stored")
    space.kubectl("delete", "rjobs", "--all")
    until(lambda: not space.pods())
    before = space.cluster.leader()["metadata"]["name"]
    space.cluster.delete("pods", "remuster", before)
    space.cluster.leader(other_than=before)
    assert {name: space.report(name) for name in reports} == reports
    until(lambda: costs() == counted, "the costs")
    assert uid not in space.call("jobs", "--json").stdout
    bad, good = (space.call("logs", f"{space.name}/{name}") for name in reports)
    assert "the last words" in bad.stdout
    assert "its output is gone with its pods" in good.stdout + good.stderr
    space.cluster.delete("namespaces", "", space.name)
    until(lambda: space.name not in space.call("jobs", "--json").stdout)
