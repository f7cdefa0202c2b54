"""Beside other operators, and in their place."""

import hashlib
import json
import shutil

from base import until
from rig import DDP
from space import SLOT


def test_a_pod_groups_status_lets_its_operator_create_pods_and_then_follows_them(space):
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    space.apply({**group, "metadata": {"name": "g"}, "spec": {"minMember": 2}})

    def reach(phase, **fields):
        wanted = {"phase": phase, **fields}.items()
        return until(
            lambda: wanted <= (own := space.get("g", "podgroups").get("status", {})).items() and own
        )

    reach("Inqueue")
    member = {"scheduling.k8s.io/group-name": "g"}
    space.guest("a", member, scheduler="volcano")
    (waiting,) = until(lambda: reach("Inqueue")["conditions"])
    assert (waiting["type"], "needs 2 pods" in waiting["message"]) == ("Unschedulable", True)
    space.guest("b", member, scheduler="volcano")
    reach("Running", running=2)
    space.release()
    reach("Completed", running=0, succeeded=2)


def indexed_job(space, command, **metadata):
    spec = space.spec(command, SLOT, subdomain="j", restartPolicy="Never")
    job = {
        "completionMode": "Indexed",
        "completions": 3,
        "parallelism": 3,
        "template": {"spec": spec},
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": "j"}}
    space.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "j"}, "spec": service},
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "j", **metadata},
            "spec": job,
        },
    )


def test_remuster_run_trains_in_an_indexed_job_through_the_deletion_of_any_pod(space):
    shutil.copy(shutil.which("remuster"), space.site / "remuster")
    loop = "step(); ready()\nwhile not flagged():\n    step(); time.sleep(0.05)\nos._exit(0)\n"
    flag = """
        def flagged():
            flag = torch.tensor(float(os.path.exists("go")))
            dist.all_reduce(flag)
            return flag.item()
    """
    space.site.script(DDP, flag, loop)
    run = "exec ./remuster run --nnodes 3 --node-rank $JOB_COMPLETION_INDEX --master-addr j-0.j train.py"
    indexed_job(
        space,
        f"export REMUSTER_HOME=$PWD/shared; {run}",
        annotations={"remuster.dev/recovery": "true"},
    )
    space.event("NoRecovery", "write `remuster run` in place of torchrun")
    for attempt, index in enumerate((2, 0, None)):
        until(
            lambda attempt=attempt: all(
                (space.site / f"ready-{attempt}-{rank}").exists() for rank in range(3)
            )
        )
        if index is not None:
            space.kubectl(
                "delete",
                "pods",
                "-l",
                f"batch.kubernetes.io/job-completion-index={index}",
                "--wait=false",
            )
    space.release()
    status = until(lambda: "completionTime" in (own := space.get("j", "jobs")["status"]) and own)
    assert (status["succeeded"], status["failed"]) == (3, 2)
    home = {"REMUSTER_HOME": str(space.site / "shared"), "REMUSTER_SERVER": ""}
    (job,) = json.loads(space.call("jobs", "--json", env=home).stdout)
    assert (job["phase"], job["attempts"], job["retries_used"]) == ("Completed", 3, 0)


def test_a_pytorch_job_runs_with_the_ranks_that_kubeflow_would_give_it(space):
    space.site.script('mark(f"of-{RANK}", os.environ["REMUSTER_POD"] + os.environ["WORLD_SIZE"])')
    template = {"spec": space.spec(["torchrun", "train.py"], container={"name": "pytorch"})}
    roles = {"Worker": {"replicas": 2, "template": template}, "Master": {"template": template}}
    job = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": "j", "namespace": space.name},
    }
    space.call(
        "submit",
        "-",
        input=json.dumps({**job, "spec": {"nprocPerNode": "2", "pytorchReplicaSpecs": roles}}),
    )
    space.reach("j", "Completed")
    pods = [(space.site / f"of-{rank}").read_text() for rank in (0, 1, 2, 5)]
    assert pods == ["j-master-06", "j-master-06", "j-worker-06", "j-worker-16"]


def test_pods_on_the_hosts_network_find_their_master_and_share_no_port(space):
    command = "getent hosts $MASTER_ADDR && echo $VC_WORKER_HOSTS > $REMUSTER_POD"
    tasks = [
        space.task(
            name,
            count,
            f"until {command}; do sleep 0.1; done; sleep 999",
            pod={"hostNetwork": True},
        )
        for name, count in (("master", 1), ("worker", 2))
    ]
    space.apply(space.volcano("j", *tasks, plugins={"pytorch": []}))
    hosts = space.site / "j-worker-1"
    until(lambda: hosts.exists() and hosts.read_text() == "j-worker-0.j,j-worker-1.j\n")
    assert len(set(space.nodes().values())) == 3
    assert "j-worker-0.j" not in json.dumps(space.get("j-worker-1", "pods"))


def test_pods_that_kube_scheduler_places_keep_to_a_hard_topology(space):
    for node, rack in (("node1", "a"), ("node2", "b"), ("node3", "b")):
        space.change_node(
            node, {"metadata": {"labels": {"rack": rack}}}, {"metadata": {"labels": {"rack": None}}}
        )
    spread = {
        "maxSkew": 9,
        "topologyKey": "rack",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {},
    }
    task = space.task(replicas=2, limits=SLOT, pod={"topologySpreadConstraints": [spread]})
    space.apply(space.job("j", task, topology={"label": "rack"}))
    space.reach("j", "Running", running=2)
    assert {pod["spec"]["schedulerName"] for pod in space.pods().values()} == {"default-scheduler"}
    assert set(space.nodes().values()) == {"node2", "node3"}


def test_pods_that_take_part_of_an_ascend_node_are_told_their_devices(space):
    npu = "huawei.com/Ascend910"
    space.change_node(
        "node2/status", {"status": {"capacity": {npu: "8"}}}, {"status": {"capacity": {npu: "0"}}}
    )
    info = json.dumps(
        {"DeviceList": {npu: ",".join(f"Ascend910-{n}" for n in range(1, 8))}},
        separators=(",", ":"),
    )
    text = f'{{"DeviceInfo":{info},"CheckCode":"{hashlib.sha256(info.encode()).hexdigest()}"}}'
    metadata = {"name": "mindx-dl-deviceinfo-node2", "labels": {"mx-consumer-cim": "true"}}
    space.cluster.create(
        "configmaps", "kube-system", {"metadata": metadata, "data": {"DeviceInfoCfg": text}}
    )
    space.undo.append(lambda: space.cluster.delete("configmaps", "kube-system", metadata["name"]))
    space.apply(space.job("j", space.task(replicas=2, limits={npu: "2"})))
    space.reach("j", "Running", running=2)
    chosen = sorted(pod["metadata"]["annotations"][npu] for pod in space.pods().values())
    assert chosen == ["Ascend910-1,Ascend910-2", "Ascend910-4,Ascend910-5"]
