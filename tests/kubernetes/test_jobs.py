"""Jobs of plain pods, through kubectl and through the CLI."""

import base64
import json
import subprocess

import pytest
from base import until
from cluster import Refused
from rig import ROOT
from server_rig import queues
from space import HOLD, SLOT, condition, documents

RESTART = [{"events": ["PodFailed", "PodEvicted"], "action": "RestartJob"}]
SAMPLES = ROOT.parent / "shared/samples/volcano"


def test_a_job_gets_its_pods_and_what_its_plugins_need_and_leaves_nothing_behind(space):
    probe = "until getent hosts $MASTER_ADDR; do sleep 0.2; done; env; cat /etc/volcano/worker.host"
    probe += (
        "; echo; df /dev/shm; ssh-keygen -y -f /root/.ssh/id_rsa | cmp - /root/.ssh/authorized_keys"
    )
    command = f"({probe}) > $HOSTNAME.seen 2>&1 && {HOLD}"
    tasks = [space.task("master", 1, command), space.task("worker", 2, command)]
    space.apply(space.job("j", *tasks, plugins={"pytorch": [], "ssh": [], "env": []}))
    space.reach("j", "Running", running=3)
    space.running("j-worker-1")

    seen = (space.site / "j-worker-1.seen").read_text().splitlines()
    expected = {
        "RANK=2",
        "WORLD_SIZE=3",
        "VC_TASK_INDEX=1",
        "MASTER_ADDR=j-master-0.j",
        "j-worker-0.j",
    }
    assert expected <= set(seen)
    assert int(seen[-1].split()[1]) > 1 << 20, "/dev/shm has more than 1 GiB, and the keys match"
    pod, job = space.get("j-worker-1", "pods"), space.get("j")
    assert pod["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    notes = {
        key.removeprefix("volcano.sh/"): text
        for key, text in pod["metadata"]["annotations"].items()
    }
    keys = ["job-name", "task-spec", "task-index", "queue-name", "job-version", "job-retry-count"]
    assert [notes[key] for key in keys] == ["j", "worker", "1", "default", "0", "0"]
    assert space.get("j", "services")["spec"]["clusterIP"] == "None"
    assert space.kubectl("get", "rjob").split()[8:11] == ["Running", "root.default", "3"]

    space.release()
    space.kubectl("wait", "--for=condition=Completed", "--timeout=120s", "rjob/j")
    space.event("Completed")
    assert [pod["status"]["phase"] for pod in space.pods().values()] == ["Succeeded"] * 3
    assert space.call("logs", "j", "--rank", 2).stdout == "hello from j-worker-1\n"
    space.kubectl("delete", "rjob", "j")
    kinds = ["pods", "services", "configmaps", "secrets", "networkpolicies"]
    owned = "labelSelector=remuster.dev/job-uid"
    until(lambda: not any(space.cluster.list(kind, space.name, owned) for kind in kinds))
    assert space.report("j")["phase"] == "Completed"


def test_workers_wait_for_their_master_and_plugins_mark_each_pod(space):
    plugins = {"pytorch": ["--wait-master-enabled=true"], "hcclrank": []}
    listen = "until [ -e open ]; do sleep 0.1; done; exec python -m http.server 23456"
    space.apply(
        space.job("j", space.task("master", command=listen), space.task("worker"), plugins=plugins)
    )

    def waits():
        found = space.get("j-worker-0", "pods").get("status", {}).get("initContainerStatuses")
        return found and "running" in found[0]["state"]

    until(waits)
    assert space.runs("j-worker-0") == []
    assert space.get("j-worker-0", "pods")["metadata"]["annotations"]["hccl/rankIndex"] == "1"
    (space.site / "open").touch()
    space.running("j-worker-0")


def test_one_eviction_costs_exactly_one_restart_and_no_retry(space):
    space.apply(space.job("j", space.task(replicas=4), policies=RESTART, maxRetry=2))
    space.reach("j", "Running", running=4)
    space.running("j-a-2")
    space.evict("j-a-2")
    space.reach("j", "Running", running=4, attempts=2)
    assert space.incidents("j", "pod", "kind", "charged") == [("j-a-2", "preempted", False)]

    space.running("j-a-1", 2)
    space.exit("j-a-1", 3)
    space.reach("j", "Running", running=4, attempts=3, retriesUsed=1)
    space.running("j-a-1", 3)
    space.exit("j-a-1", 3)
    assert "its one restart is used" in space.reach("j", "Failed")["message"]
    assert space.report("j")["incidents"][-1]["detail"].endswith("bye")
    logs = space.call("logs", "j", "--rank", 1).stdout
    assert logs == "hello from j-a-1\n" * 2 + "bye\nhello from j-a-1\nbye\n", (
        "those of pods that are gone too"
    )
    space.call("wait", "j", code=1)


def test_a_gang_with_too_little_room_waits_for_an_autoscaler_with_no_churn(space):
    space.apply(space.job("j", space.task(replicas=4, limits=SLOT)))
    for index in range(4):
        assert space.why_waiting(f"j-a-{index}", "only 3")["reason"] == "Unschedulable"
    assert condition(space.get("j"), "Scheduled")["reason"] == "ClusterTooSmall"
    assert space.read("explain", "j")["never"]
    assert space.nodes() == {}
    waiting = space.uids()

    more, fewer = ({"status": {"capacity": {"example.com/slot": n}}} for n in "21")
    space.change_node("node2/status", more, fewer)
    space.undo.insert(
        0,
        lambda: until(
            lambda: (
                space.cluster.get("nodes", "", "node2")["status"]["allocatable"].items()
                >= SLOT.items()
            )
        ),
    )
    space.reach("j", "Running", running=4)
    assert space.uids() == waiting


def test_a_job_that_is_cancelled_while_its_pods_are_being_made_leaves_none(space):
    space.apply(space.job("j", space.task(replicas=150, limits=SLOT)))
    until(space.pods)
    space.call("cancel", "j")
    assert space.status("j")["phase"] in ("Terminating", "Terminated"), "recorded, then answered"
    space.apply(space.job("later", space.task(replicas=4, limits=SLOT)))
    until(lambda: set(space.pods()) == {f"later-a-{index}" for index in range(4)})


def test_a_pod_that_never_starts_is_replaced_alone_and_says_why(space):
    unknown = {
        "env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "late", "key": "a"}}}]
    }
    tasks = [space.task("good"), space.task("bad", container=unknown)]
    space.apply(space.job("j", *tasks, gang={"startTimeout": "6s"}, policies=RESTART, maxRetry=9))
    # On a busy machine, the other pod may be late as well.
    space.reach("j", "Pending", running=1)
    space.says("j", 'configmap "late" not found')
    before = until(lambda: "j-bad-0" in (uids := space.uids()) and uids)
    until(lambda: space.uids().get("j-bad-0") not in (None, before["j-bad-0"]))
    evidence = "had not started after 6.0 s: CreateContainerConfigError"
    until(lambda: any(evidence in text for (text,) in space.incidents("j", "evidence")))
    space.kubectl("create", "configmap", "late", "--from-literal=a=1")
    space.reach("j", "Running", running=2)
    assert space.uids()["j-good-0"] == before["j-good-0"]


def test_bad_jobs_say_what_is_wrong_and_stall_no_other(space):
    with pytest.raises(Refused, match=r'unknown field "spec\.maxRetries"'):
        space.apply(space.job("typo", maxRetries=1))
    with pytest.raises(Refused, match="Unsupported value"):
        space.apply(space.job("action", policies=[{"event": "PodFailed", "action": "Reboot"}]))
    bad = {
        "cycle": (space.task(dependsOn={"name": ["a"]}), "wait for each other"),
        "shapeless": ({"name": "a", "template": {"spec": {"containers": 7}}}, "expected a list"),
        "imageless": ({"name": "a", "command": "true"}, "needs an image"),
        "mount": (
            space.task(container={"volumeMounts": [{"name": "x", "mountPath": "/x"}]}),
            "Not found",
        ),
        "account": (space.task(pod={"serviceAccountName": "later"}), "later"),
    }
    space.apply(*(space.job(name, task) for name, (task, _) in bad.items()), space.job("good"))
    space.apply(space.job("noted", metadata={"annotations": {"remuster.dev/processes": "many"}}))
    space.says("noted", "remuster.dev/processes")
    space.reach("good", "Running")
    for name, (_, text) in bad.items():
        space.says(name, text)
        assert condition(space.get(name), "Accepted")["status"] == "False"
    assert "wait for each other" in space.call("explain", "cycle").stdout
    assert set(space.pods()) == {"good-a-0"}

    space.kubectl("create", "serviceaccount", "later")
    space.apply(space.job("cycle"))
    space.kubectl("annotate", "rjob", "noted", "remuster.dev/processes-")
    for name in ("account", "cycle", "noted"):
        space.reach(name, "Running")


def test_only_counts_and_priority_can_be_edited_and_the_cli_keeps_the_spec_true(space):
    space.apply_everywhere(
        {
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": "high"},
            "value": 9,
        }
    )
    job = space.job("j", plugins={"svc": []})
    space.apply(job)
    space.reach("j", "Running")
    space.apply(space.job("j", space.task(command="false"), plugins={"svc": []}))
    assert "only replicas" in space.event("EditNotApplied")["message"]
    space.apply(
        space.job("j", space.task(replicas=3), plugins={"svc": []}, priorityClassName="high")
    )
    space.reach("j", "Running", running=3)
    assert condition(space.get("j"), "Accepted")["status"] == "True"
    assert space.get("j-a-2", "pods")["spec"]["priority"] == 9

    space.call("scale", "j", "--replicas", 2)
    until(lambda: space.get("j")["spec"]["tasks"][0]["replicas"] == 2 == len(space.pods()))
    maps = ["configmaps", space.name, "labelSelector=remuster.dev/job-uid"]
    until(lambda: space.cluster.list(*maps)[0]["data"]["a.host"] == "j-a-0.j\nj-a-1.j")
    space.call("suspend", "j")
    space.reach("j", "Aborted")
    space.call("resume", "j")
    space.reach("j", "Running", running=2, retriesUsed=0)
    space.call("cancel", "j")
    space.reach("j", "Terminated")


def test_a_job_that_is_made_again_under_its_name_inherits_nothing(space):
    slow = HOLD.replace("'exit 143'", "'until [ -e let-go ]; do sleep 0.1; done; exit'")
    space.apply(
        space.job("j", space.task(command=slow, pod={"terminationGracePeriodSeconds": 120}))
    )
    space.running("j-a-0")
    space.cluster.delete("rjobs", space.name, "j")
    uid = space.cluster.create("rjobs", space.name, space.job("j"))["metadata"]["uid"]
    space.says("j", "an earlier job's pod has its name")
    (space.site / "let-go").touch()
    space.reach("j", "Running", attempts=1, incidents=0)
    assert space.get("j", "services")["metadata"]["ownerReferences"][0]["uid"] == uid
    assert space.report("j")["uid"] == uid


def test_submit_takes_a_volcano_file_as_people_write_it(space):
    text = f"""\ufeff
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {{name: v, namespace: {space.name}}}
spec:
  schedulerName: volcano
  maxRetry: "0"
  ttlSecondsAfterFinished: 0
  plugins:
    env:
  policies: [{{events: PodFailed, action: RestartJob}}]
  tasks:
    - {{name: none, template: {{spec: {{containers: [{{name: c, image: unused}}]}}}}}}
    - name: a
      replicas: 1
      template:
        spec:
          enableServiceLinks: no
          volumes: [{{name: d, downwardAPI: {{defaultMode: 0400}}}}]
          containers:
            - name: c
              image: localhost/busybox:1
              command: [sh, -c, "trap exit TERM; echo $N$VC_TASK_INDEX; sleep 999 & wait"]
              env: [{{name: N, value: 1.10}}]
              resources: {{requests: {{cpu: 0.1}}}}
""".replace("\n", "\r\n")
    assert space.call("submit", "-", input=text).stdout == "v\n"
    assert "already exists" in space.call("submit", "-", input=text, code=2).stderr
    space.reach("v", "Running", running=1, retriesLeft=2)
    assert space.get("v-a-0", "pods")["spec"]["volumes"][0]["downwardAPI"]["defaultMode"] == 0o400
    until(lambda: space.call("logs", "v").stdout == "[0] 1.100\n")
    space.call("cancel", "v")
    until(lambda: not space.get("v"), "its TTL")

    two = documents(space.job("first"), space.job("second", space.task(pod={"dnsPolicy": "Odd"})))
    assert "second" in space.call("submit", "-", input=two, code=2).stderr
    assert space.cluster.list("rjobs", space.name) == [], "all or none"


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="Volcano's sample files are not here")
def test_the_cluster_takes_volcanos_own_examples(space):
    space.set_queues(queues({"name": "default", "resources": {"max": {"pods": 0}}}))
    for path in sorted(SAMPLES.glob("*.yaml")):
        result = space.site.call("submit", "--queue", "default", "--name", path.stem, path)
        assert result.returncode == 0 or "no PriorityClass" in result.stderr, result.stderr
    assert len(space.cluster.list("rjobs", "default")) >= 10
    assert space.cluster.list("pods", "default") == [], "no pod before the queue admits the gang"
    space.cluster.delete("rjobs", "default")


def test_volcano_jobs_are_run_in_volcanos_stead(space):
    space.apply(space.job("taken", space.task(replicas=0)), space.volcano("taken"))
    space.apply(space.volcano("v"), space.volcano("bad", space.task(replicas=-1)))
    state = lambda name: space.get(name, "vcjobs").get("status", {})  # noqa: E731
    until(lambda: state("v").get("running") == 1)
    until(lambda: "replicas" in state("bad").get("state", {}).get("message", ""))
    until(lambda: "has its name" in state("taken").get("state", {}).get("message", ""))
    space.cluster.delete("vcjobs", space.name, "taken")
    space.apply(space.volcano("v", space.task(replicas=2)))
    until(lambda: state("v")["running"] == 2)
    space.release()
    until(lambda: state("v")["state"]["phase"] == "Completed" and state("v")["succeeded"] == 2)
    space.cluster.delete("vcjobs", space.name, "v")
    until(lambda: not space.get("v") and not space.pods())


def test_queues_come_from_the_config_map_which_the_api_updates(space):
    space.set_queues(queues({"name": "other"}))
    space.apply(space.job("j", space.task(replicas=2), queue="team"))
    space.says("j", "there is no queue `root.team`")
    stored = space.cluster.get("configmaps", "remuster", "remuster-queues")["data"]["queues.yaml"]
    assert "other" in stored

    def store(text):
        space.cluster.patch(
            "configmaps", "remuster", "remuster-queues", {"data": {"queues.yaml": text}}
        )

    store(queues({"name": "team", "resources": {"max": {"pods": 1}}}))
    space.says("j", "the max of queue `root.team`")
    assert space.pods() == {}
    store("partitions: 7")
    until(lambda: "earlier queues stay in force" in space.call("queues").stderr)
    assert (
        "expected a list"
        in space.call("queues", "--apply", "-", input="partitions: 7", code=2).stderr
    )
    store(queues({"name": "team"}))
    space.reach("j", "Running", queue="root.team")


def test_a_token_is_needed_and_another_users_is_kept_to_its_namespace(space):
    assert "does not know" in space.call("jobs", env={"REMUSTER_TOKEN": "x" * 20}, code=2).stderr
    leader = space.cluster.leader()["metadata"]["name"]
    words = [
        "exec",
        "-n",
        "remuster",
        leader,
        "--",
        "remuster",
        "token",
        "create",
        "--user",
        space.name,
    ]
    env = {"REMUSTER_TOKEN": space.cluster.kubectl(*words).strip()}
    space.call("submit", "-", input=documents(space.job("own")), env=env)
    foreign = documents(space.job("j", metadata={"namespace": "remuster"}))
    assert "may not create" in space.call("submit", "-", input=foreign, env=env, code=2).stderr
    assert "for admins" in space.call("nodes", "quarantine", "node2", env=env, code=2).stderr
    as_operator = [
        "auth",
        "can-i",
        "--as=system:serviceaccount:remuster:remuster",
        "-n",
        space.name,
    ]
    assert space.cluster.tool("kubectl", *as_operator, "get", "secrets").stdout == "no\n"
    assert base64.b64decode(space.cluster.get("secrets", "remuster", "remuster")["data"]["token"])


@pytest.mark.parametrize("kind", ["Job", "ModelService"])
def test_the_charts_crd_is_the_one_that_the_types_give(kind):
    generated = subprocess.check_output(["remuster", "check", "--crd", "--kind", kind])
    published = ROOT / f"charts/remuster/crds/{kind.lower()}s.json"
    assert json.loads(generated) == json.loads(published.read_text())
