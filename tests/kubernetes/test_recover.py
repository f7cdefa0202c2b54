"""The Recover protocol, for remuster's jobs and for those that another operator owns."""

import contextlib
import hashlib
import json
import socket
import threading

import pytest
from base import until
from manager import SICK, Manager, call, dial, public_fault
from recover_rig import EXIT, marks
from space import HOLD, SLOT, connect_from
from test_control_plane import no_operator
from test_scheduling import group, on, pod_group
from test_serving import pids

RANK, STATUS, ENABLE = "hccl/rankIndex", "ProcessRecoverStatus", "process-recover-enable"
SWITCHES = {"subHealthyStrategy": "hotSwitch", "framework": "pytorch"}
TELL = f'echo "$MINDX_TASK_ID $MINDX_SERVER_IP" > "$HOSTNAME.env"; {HOLD}'


class Inside:
    """A port on this machine, whose connections reach the server from within a pod."""

    def __init__(self, space, pod):
        self.space, self.pod, self.listener = space, pod, socket.create_server(("127.0.0.1", 0))
        self.host = space.cluster.get("services", "remuster", "remuster")["spec"]["clusterIP"]
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()
        space.undo.append(lambda: self.listener.shutdown(socket.SHUT_RDWR))

    def accept(self):
        with contextlib.suppress(OSError), self.listener:
            while near := self.listener.accept()[0]:
                threading.Thread(target=self.relay, args=[near], daemon=True).start()

    def relay(self, near):
        with contextlib.suppress(OSError, IndexError), near:
            pid = pids(self.space, self.pod, "HOSTNAME")[0]
            with connect_from(pid, lambda: socket.create_connection((self.host, 8899), 2)) as far:
                far.settimeout(None)
                threading.Thread(target=self.copy, args=[near, far], daemon=True).start()
                self.copy(far, near)

    @staticmethod
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def manage(space, pod, job, style="python"):
    manager = Manager(Inside(space, pod).address, job, style)
    space.undo.append(manager.close)
    return manager


def own_job(space, strategies, **labels):
    """Its master is on the first node, which no test harms, and its worker on another."""
    master = space.task("master", 1, TELL, SLOT, pod=on("node1"))
    job = space.job(
        "j", master, space.task("worker", 1, TELL, SLOT), metadata=marks(strategies, **labels)
    )
    space.apply(job)
    space.reach("j", "Running")
    space.running("j-master-0"), space.running("j-worker-0")
    return manage(space, "j-master-0", (space.site / "j-master-0.env").read_text().split()[0], "go")


class Operator:
    """Stands in for the owner of a job, whose pods hold two ranks each and are placed by hand."""

    def __init__(self, space, strategies, **labels):
        self.space = space
        uid = space.cluster.create("configmaps", space.name, {"metadata": {"name": "f"}})[
            "metadata"
        ]["uid"]
        self.owner = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "name": "f",
            "uid": uid,
            "controller": True,
        }
        asked = marks(strategies, **{"fault-scheduling": "grace", **labels})
        metadata = {"name": "g", "ownerReferences": [self.owner], **asked}
        space.apply({**pod_group("g", minMember=2), "metadata": metadata})
        self.add("f-0", 0, "node1"), self.add("f-1", 1, "node2")
        self.manager = manage(space, "f-0", uid)

    def add(self, name, rank, node, **notes):
        notes |= {**group("g"), RANK: str(rank), "huawei.com/AscendReal": "Ascend910-4,Ascend910-5"}
        metadata = {"name": name, "annotations": notes, "ownerReferences": [self.owner]}
        spec = self.space.spec(nodeName=node, restartPolicy="Never")
        self.space.cluster.create("pods", self.space.name, {"metadata": metadata, "spec": spec})
        until(lambda: self.space.get(name, "pods")["status"]["phase"] == "Running", name)

    def misses(self, pod):
        until(lambda: not self.space.get(pod, "pods"), f"{pod} to be deleted")


def shows(space, name, kind, **wanted):
    """Waits for these labels or annotations, of which None is to be absent."""

    def found():
        metadata = space.get(name, kind)["metadata"]
        present = metadata.get("labels", {}) | metadata.get("annotations", {})
        return all(present.get(key) == value for key, value in wanted.items())

    until(found, f"{name} to show {wanted}")


def tell(space, name, label, key, content, namespace="kube-system"):
    heading = {"apiVersion": "v1", "kind": "ConfigMap"}
    metadata = {"name": name, "namespace": namespace, "labels": {label: "true"}}
    text = json.dumps({**heading, "metadata": metadata, "data": {key: json.dumps(content)}})
    space.cluster.kubectl("apply", "-f", "-", text=text)
    space.undo.append(lambda: space.cluster.delete("configmaps", namespace, name))


def tell_of_devices(space, node, *faults, check=None):
    info = {"DeviceList": {"huawei.com/Ascend910-Fault": json.dumps(faults)}, "UpdateTime": 1}
    check = check or hashlib.sha256(json.dumps(info, separators=(",", ":")).encode()).hexdigest()
    content = {"DeviceInfo": info, "CheckCode": check}
    tell(space, f"mindx-dl-deviceinfo-{node}", "mx-consumer-cim", "DeviceInfoCfg", content)


def tell_of_node(space, node, status, **options):
    content = {"NodeInfo": {"NodeStatus": status, "FaultDevList": [{"FaultCode": ["00000011"]}]}}
    tell(space, f"mindx-dl-nodeinfo-{node}", "mx-consumer-cim", "NodeInfo", content, **options)


@pytest.fixture
def space(space):
    yield space
    # Only once its ConfigMaps have gone.
    space.release_nodes("node2", "node3")


def test_a_job_of_remuster_s_leaves_a_node_that_is_reported_and_hears_only_its_own_pods(space):
    manager = own_job(space, "recover")
    node, before = space.node_of("j-worker-0"), space.uids()
    assert (space.site / "j-worker-0.env").read_text().split() == [
        space.get("j")["metadata"]["uid"],
        "remuster.remuster.svc",
    ]
    space.guest("stranger", scheduler="default-scheduler", nodeName="node1")
    until(lambda: pids(space, "stranger", "HOSTNAME"), "the stranger to run")
    until(lambda: space.get("stranger", "pods")["status"].get("podIP"), "its address")
    with dial(Inside(space, "stranger").address) as channel:
        fault = {"faultRanks": [{"rankId": "0", "faultType": "1"}]}
        assert call(channel, "Init", jobId=manager.job).code == 502
        assert call(channel, "ReportProcessFault", jobId=manager.job, **fault).code == 400
        assert "--fault-namespace" in call(channel, "SendPublicFault", **public_fault("node1")).info
    tell_of_node(space, "node1", "UnHealthy", namespace=space.name)
    tell_of_node(space, node, "UnHealthy")
    assert manager.hear() == "preExitProcess [pre exit process] ranks=1/1 pods=1"
    manager.fault(1)
    assert manager.open_round()[1].startswith("changeStrategy recover [change_strategy] ranks=1/1")
    assert space.running("j-worker-0", 2) not in (node, "node1")
    shows(space, "j-worker-0", "pods", **{RANK: "1"})
    manager.succeed("recover")
    shows(space, "j", "rjobs", **{STATUS: "recover-success", ENABLE: "on"})
    assert space.uids()["j-master-0"] == before["j-master-0"]
    assert space.incidents("j", "class", "node", "strategy") == [("node", node, "recover")]
    assert (space.taints("node1"), len(space.taints(node))) == ([], 1)
    tell_of_node(space, node, "Healthy")
    until(lambda: not space.taints(node), "the node to be used again")


def test_a_job_of_remuster_s_is_given_a_backup_for_its_sick_pod(space):
    manager = own_job(space, "", **SWITCHES)
    node = space.node_of("j-worker-0")
    tell(space, "sick", "mc-consumer-publicfault", "PublicFault", public_fault(node, SICK))
    assert manager.hear() == "hot-switch [hot switch] ranks=1/1"
    assert manager.hear() == "hot-switch [new pod running] ranks=1/1"
    assert space.running("j-worker-0", 2) == space.node_of("j-worker-1") != node
    shows(space, "j-worker-0", "pods", inHotSwitchFlow="true", backupNewPodName="j-worker-1")
    shows(space, "j-worker-1", "pods", podType="backup", **{RANK: "1"})
    manager.offer("migration")
    assert manager.hear() == "changeStrategy migration [change_strategy]"
    manager.succeed("migration")
    shows(space, "j-worker-1", "pods", inHotSwitchFlow=None)
    until(lambda: sorted(space.pods()) == ["j-master-0", "j-worker-1"], "the old pod to go")
    recovered = public_fault(node, SICK, assertion="recover")
    tell(space, "sick", "mc-consumer-publicfault", "PublicFault", recovered)
    space.release()
    space.reach("j", "Completed")


def test_another_s_job_recovers_from_a_device_s_fault_across_a_change_of_server(space):
    operator = Operator(space, "retry,recover")
    manager = operator.manager
    broken = {"npu_name": "Ascend910-5", "fault_code": "80E01801", "fault_level": "RestartBusiness"}
    tell_of_devices(space, "node2", {**broken, "fault_level": "SeparateNPU"}, check="0")
    until(lambda: space.cluster.list("events", "kube-system", "fieldSelector=reason%3DInvalid"))
    tell_of_devices(space, "node2", broken)
    assert manager.open_round()[1] == "changeStrategy retry [change_strategy] ranks=3/0 pods=1"
    manager.status("retry", 405)
    shows(space, "g", "podgroups", **{STATUS: "retry-failed"})
    signal = manager.hear()
    assert signal == "globalFault [on_global_rank,fault_nodes_exit] ranks=2/1,3/1 pods=1"
    operator.misses("f-1")
    with no_operator(space):
        operator.add("f-1", 1, "node3")
    assert manager.hear() == signal
    manager.offer("recover")
    assert manager.hear() == "changeStrategy recover [change_strategy] ranks=2/1,3/1"
    manager.succeed("recover")
    shows(space, "g", "podgroups", **{STATUS: "recover-success"})
    assert space.incidents("f", "class", "rank", "strategy") == [("device", 3, "recover")]

    manager.fault(2)
    shows(space, "f-1", "pods", **{"fault-type": "software"})
    assert manager.open_round("exit")[1].startswith(EXIT)
    shows(space, "g", "podgroups", **{ENABLE: "pause"})
    operator.misses("f-1")
    operator.add("f-1", 1, "node3")
    shows(space, "g", "podgroups", **{ENABLE: "on", STATUS: "exit-completed"})
    space.cluster.delete("podgroups", space.name, "g")
    until(lambda: manager.stopped() == 400, "the job to be forgotten")


def test_another_s_job_is_switched_to_the_backup_that_its_operator_is_asked_for(space):
    operator = Operator(space, "", **SWITCHES)
    manager = operator.manager
    tell_of_node(space, "node2", "SubHealthy")
    assert manager.hear() == "hot-switch [hot switch] ranks=2/1,3/1"
    shows(space, "f-1", "pods", inHotSwitchFlow="true", needOperatorOpe="create")
    operator.add(
        "f-2", 1, "node3", podType="backup", backupSourcePodName="f-1", inHotSwitchFlow="true"
    )
    assert manager.hear() == "hot-switch [new pod running] ranks=2/1,3/1"
    manager.offer("migration")
    assert manager.hear() == "changeStrategy migration [change_strategy]"
    operator.misses("f-1")
    manager.succeed("migration")
    shows(space, "f-2", "pods", inHotSwitchFlow=None)
    shows(space, "g", "podgroups", **{ENABLE: None})
    assert space.incidents("f", "node", "strategy") == [("node2", "hot-switch")]
