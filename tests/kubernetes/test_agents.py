"""Recovery inside pods, and the loss of nodes."""

import json
import subprocess
import textwrap
import zlib
from base64 import b64decode

from base import until
from browser import link_in
from framework_rig import Script, kills
from manual import follow
from rig import DDP, GATE, PRELOAD, ROOT, free_port
from space import SLOT
from training_rig import COUNTING, SAVING, TRAINEE, Trainer

WARM = {"env": [{"name": name, "value": text} for name, text in PRELOAD.items()]}
# Beats until it is told to go, or to die.
BEAT = """\
mark(f"node-{ATTEMPT}-{RANK}", os.environ["REMUSTER_NODE"])
print("rank", RANK, "of", os.environ["WORLD_SIZE"], sys.argv[1:])
ready()
while not os.path.exists("go"):
    mark(f"beat-{ATTEMPT}-{RANK}", time.monotonic())
    if os.path.exists(f"die-{ATTEMPT}-{RANK}"):
        die()
    time.sleep(0.05)
"""


def gang(space, replicas=2, command=("python", "train.py"), pod=None, container=None, **recovery):
    """Starts a job with one pod on a node."""
    space.site.script(BEAT)
    task = space.task("a", replicas, list(command), SLOT, container, pod)
    space.apply(space.job("j", task, recovery=recovery or True))


def ranks(space, count, attempt=0):
    """The node of each rank, once all run."""
    paths = [space.site / f"node-{attempt}-{rank}" for rank in range(count)]
    until(lambda: all(path.exists() for path in paths), f"attempt {attempt}")
    return [path.read_text() for path in paths]


def rank_processes(space):
    """Pods share this machine's kernel, so even those of a dead kubelet can be seen."""
    found = subprocess.run(
        ["pgrep", "-f", "--", f"--pod={space.get('j')['metadata']['uid']}"], capture_output=True
    )
    return found.stdout.split()


def test_torchrun_is_taken_over_and_a_killed_rank_comes_back_in_its_pod(space):
    loop = 'ready()\nwhile not os.path.exists("go"):\n    step()\n'
    loop += '    if os.path.exists(f"die-{ATTEMPT}-{RANK}"): die()\n'
    space.site.script(DDP, 'step()\nprint("world", dist.get_world_size())\n', loop, "os._exit(0)\n")
    command = [
        "torchrun",
        "--nnodes=2",
        "--nproc_per_node=2",
        "--rdzv-endpoint=elsewhere:1",
        "train.py",
    ]
    job = space.volcano(
        "j",
        space.task("a", 2, command, SLOT, WARM),
        metadata={"annotations": {"remuster.dev/recovery": "true"}},
    )
    space.call("submit", "-", input=json.dumps(job))
    until((space.site / "ready-0-3").exists)
    pods = space.uids()
    until(lambda: space.call("status", "j").stdout.count("training") == 4)
    assert "Main thread" in space.call("stacks", "j").stdout
    (space.site / "die-0-3").touch()
    until(lambda: space.report("j")["downtime_ms"])
    until((space.site / "ready-1-3").exists)
    until(lambda: len(space.report("j")["attempt_history"]) == 2)
    until(lambda: space.report("j")["attempt_history"][1]["warm"] is not None)
    assert space.incidents("j", "rank", "kind", "victims") == [(3, "signal", [0, 1, 2])]
    assert space.uids() == pods
    assert space.report("j")["attempt_history"][1]["warm"]
    until(lambda: space.call("logs", "j", "--rank", 3, "--attempt", 1).stdout.endswith("world 4\n"))
    assert "[rank 0, attempt 0] world 4" in space.kubectl("logs", "j-a-0")
    space.event("Incident", "rank 3: killed by SIGKILL")


def test_a_shell_that_ends_in_torchrun_runs_unprivileged_and_its_pods_are_kept(space):
    space.site.path.chmod(0o777)
    space.site.write("rank.sh", "echo $RANK/$WORLD_SIZE $1")
    line = "export N=3 && cd . && torchrun --nproc-per-node $N --no-python sh rank.sh 'a b'"
    user = {"securityContext": {"runAsUser": 1000}}
    here = {"workingDir": "/work", "volumeMounts": [{"name": "work", "mountPath": "/work"}]}
    user["volumes"] = [{"name": "work", "hostPath": {"path": str(space.site.path)}}]
    here["securityContext"] = {"readOnlyRootFilesystem": True}
    space.apply(space.job("j", space.task("a", 2, line, None, here, user), recovery=True))
    space.reach("j", "Completed")
    assert space.call("logs", "j", "--rank", 5).stdout == "5/6 a b\n"
    assert [pod["status"]["phase"] for pod in space.pods().values()] == ["Succeeded"] * 2


def test_what_no_agent_can_run_says_so(space):
    def job(name, **fields):
        return space.job(
            name, {"name": "a", "image": "localhost/busybox:1", **fields}, recovery=True
        )

    space.apply(
        job("bare", replicas=2, args=["sh", "-c", "trap exit TERM; sleep 999 & wait"]),
        job("static", command=["true"]),
    )
    space.apply(space.job("typo", space.task(command=["python", "missing.py"]), recovery=True))
    space.event("PodLevelRecovery", "has no `command`")
    space.reach("bare", "Running", running=2)
    space.evict("bare-a-0")
    space.reach("bare", "Running", running=2, attempts=2)
    assert "lacks a glibc" in space.reach("static", "Failed")["message"]
    assert "cannot read the script missing.py" in space.reach("typo", "Failed")["message"]


def test_a_container_that_is_killed_for_memory_is_replaced_at_the_jobs_cost(space):
    space.site.script('ready()\nif ATTEMPT == 0:\n    hoard = b"x" * (1 << 30)\n')
    task = space.task(command=["python", "train.py"], limits={"memory": "200Mi"})
    space.apply(space.job("j", task, recovery={"maxRestarts": 5, "warm": False}))
    space.reach("j", "Completed", retriesUsed=1, retriesLeft=4)
    assert ("oom", True) in space.incidents("j", "kind", "charged")


def test_a_credential_opens_only_its_own_job(space):
    gang(space, 1)
    space.apply(space.job("other", space.task(command=["sleep", "999"]), recovery=True))
    ranks(space, 1)
    space.reach("other", "Running")
    victim = space.get("other")["metadata"]["uid"]
    words = [f"--pod={victim}/pod-1", "--controller=remuster.remuster.svc:7412", "--", "true"]
    result = space.cluster.tool(
        "kubectl", "exec", "-n", space.name, "j-a-0", "--", "/.remuster/remuster", "run", *words
    )
    assert "another secret" in result.stderr
    record = zlib.decompress(b64decode(space.status("j")["record"].removeprefix("2:")))
    job = json.loads(record)["live"]["lifecycle"]["job"]
    assert job["pods"]["submission"]["key"] == "<the job's key>"


def test_a_drain_saves_moves_and_charges_nothing(space):
    options = json.dumps({"dawdle": 3, "steps": 100_000, "state": SAVING})
    task = space.task(
        "a", 2, ["python", str(TRAINEE), options], SLOT, WARM, {"terminationGracePeriodSeconds": 60}
    )
    space.apply(space.job("j", task, recovery={"maxRestarts": 0}))
    trainer = Trainer(space.site, None)
    node = until(
        lambda: [line for line in trainer.lines() if line["step"] > 4 and line["rank"] == 1]
    )[0]["node"]
    space.change_node(node, {"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}})
    space.evict("j-a-1")
    until(lambda: [line for line in trainer.lines() if line["rank"] == 1 and line["node"] != node])
    until(lambda: space.report("j")["downtime_ms"])
    assert space.incidents("j", "kind", "charged", "steps_lost") == [("preempted", False, 0)]
    assert trainer.repeats() == 0
    assert space.report("j")["retries_used"] == 0


def test_sharded_state_comes_from_memory_after_a_kill_and_from_a_replica_in_a_new_pod(
    space, unprotected
):
    loop, options = Script(space.site, "loop"), {"layouts": ["fsdp"]}
    faults = [*kills(("update", 5)), ["end", 15, 1, "wait"]]
    command = ["python", str(loop.path), json.dumps({**options, "faults": faults})]
    space.apply(space.job("j", space.task("a", 2, command, SLOT, WARM), recovery={"snapshots": 1}))
    until((space.site / "fault-1").exists)
    space.kubectl("delete", "pod", "j-a-1", "--grace-period=1")
    space.reach("j", "Completed")
    assert space.incidents("j", "restored_from") == [("memory",), ("replica",)]
    assert (loop.results(), loop.redone_max() <= 2) == (unprotected("loop", 2, **options), True)


def test_a_spare_takes_over_from_a_dead_node_before_kubernetes_notices(space):
    gang(space, spares=1, lease="4s")
    nodes = ranks(space, 2)
    until(lambda: space.report("j")["spares"])
    plain = space.job(
        "plain",
        space.task(
            pod={
                "terminationGracePeriodSeconds": 1,
                "tolerations": [
                    {
                        "key": "node.kubernetes.io/unreachable",
                        "operator": "Exists",
                        "effect": "NoExecute",
                        "tolerationSeconds": 0,
                    }
                ],
            }
        ),
    )
    dead = max(nodes)
    others = [node for node in ("node1", "node2", "node3") if node != dead]
    for node in others:
        space.change_node(
            node, {"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}}
        )
    space.apply(plain)
    assert space.running("plain-a-0") == dead
    space.reach("plain", "Running")
    for _ in others:
        space.undo.pop()()
    before = space.uids()

    space.release_nodes(dead)
    space.cluster.script("kill-node", dead[-1])
    space.undo.append(lambda: space.cluster.script("start-node", dead[-1]))
    assert dead not in ranks(space, 2, attempt=1)
    assert space.incidents("j", "node", "evidence", "charged") == [
        (dead, f"lost {dead}: silent for 4.0 s", False)
    ]
    lost = f"j-a-{nodes.index(dead)}"
    space.why_waiting(lost)
    assert {name for name, uid in space.uids().items() if before[name] != uid} - {"plain-a-0"} == {
        lost
    }

    assert space.running("plain-a-0", 2) != dead, "a pod that stays Terminating is replaced"
    space.event("Unfenced", dead)
    assert space.incidents("plain", "kind", "charged") == [("node", False)]
    space.undo.pop()()
    until(lambda: space.report("j")["spares"] == [dead], "the node to hold the next spare")


def test_the_ranks_of_a_dead_kubelet_are_fenced(space):
    gang(space, pod={"terminationGracePeriodSeconds": 1})
    nodes = ranks(space, 2)
    dead = max(nodes)
    rank = nodes.index(dead)
    space.release_nodes(dead)
    space.cluster.script("kill-node", dead[-1], "kubelet")
    space.undo.append(lambda: space.cluster.script("start-node", dead[-1]))
    space.change_node(dead, {"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}})
    space.evict(f"j-a-{rank}")
    assert dead not in ranks(space, 2, attempt=1)
    assert len(rank_processes(space)) == 2
    assert space.incidents("j", "kind", "charged") == [("preempted", False)]


def test_a_node_that_was_cut_off_is_dismissed_when_it_is_back(space):
    gang(space, lease="3s")
    dead = max(ranks(space, 2))
    space.release_nodes(dead)
    link = ["exec", 0, "ip", "link", "set", dead]
    space.cluster.script(*link, "down")
    space.undo.append(lambda: space.cluster.script(*link, "up"))
    assert dead not in ranks(space, 2, attempt=1)
    assert len(rank_processes(space)) == 3, "the old rank still runs"
    space.undo.pop()()
    until(lambda: len(rank_processes(space)) == 2)
    assert (space.report("j")["attempts"], space.report("j")["spares"]) == (2, [])


def test_an_xid_from_nvml_quarantines_the_node_with_a_taint_until_that_is_lifted(space):
    library = space.site / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/nvml.c"], check=True)
    gang(space, 1, container={"env": [{"name": "LD_LIBRARY_PATH", "value": str(space.site.path)}]})
    (node,) = ranks(space, 1)
    space.release_nodes(node)
    space.site.write("xid", "0 79\n")
    assert ranks(space, 1, attempt=1) != [node]
    assert space.incidents("j", "evidence") == [(f"{node} failed: NVML: Xid (PCI:0000:0a:00): 79",)]
    until(lambda: space.taints(node) == [("remuster.dev/quarantined", "NoSchedule")])
    space.kubectl("taint", "node", node, "remuster.dev/quarantined-")
    until(lambda: {one["name"]: one["state"] for one in space.read("nodes")}[node] == "probation")
    assert space.taints(node) == []


def test_a_nodes_condition_quarantines_it_for_as_long_as_it_lasts(space):
    def deadlock(status):
        patch = json.dumps(
            {"status": {"conditions": [{"type": "KernelDeadlock", "status": status}]}}
        )
        space.kubectl("patch", "node", "node3", "--subresource=status", "-p", patch)

    deadlock("True")
    space.undo.append(lambda: deadlock("False"))
    until(lambda: space.taints("node3") == [("remuster.dev/quarantined", "NoSchedule")])
    assert "KernelDeadlock" in space.call("nodes").stdout
    space.undo.pop()()
    until(lambda: space.taints("node3") == [])


def test_tasks_run_in_the_slots_of_pods_and_leave_one_that_is_deleted(space):
    site, index = space.site, "$REMUSTER_TASK_INDEX"
    held = {"command": f"echo $REMUSTER_POD >> ran; {GATE}; echo held {index}", "count": 2}
    rest = {"command": f"echo {index} >> rest; echo {index}", "count": 20, "level": 1}
    pods = space.task("a", 2, [], SLOT)
    space.apply(space.job("j", pods, recovery=True, batch={"tasks": [held, rest], "slots": 1}))
    until(lambda: len(site.lines("ran")) == 2)
    space.kubectl("delete", "pod", "j-a-1", "--wait=false")
    until(lambda: len(site.lines("ran")) == 3)
    space.release()
    space.reach("j", "Completed")
    assert sorted(map(int, site.lines("rest"))) == list(range(20))
    printed = space.call("logs", f"{space.name}/j", "--results").stdout.splitlines()
    assert printed == ["held 0", "held 1", *map(str, range(20))]


def test_the_manuals_commands_work_and_the_dashboard_shows_the_cluster(space, tab):
    site, tools = space.site, space.cluster.directory / "tools/bin"
    site.env["PATH"] += f":{tools}"
    script = site.script("ATTEMPT or die()", name="once.py")
    job = space.job("pretrain", space.task("a", 2, ["python", script], SLOT), recovery=True)
    typed = follow(site, "guides/kubernetes", {"cluster-job.yaml": json.dumps(job)})
    assert "you may create Jobs" in typed.stdout
    assert "kubernetes://remuster answers" in typed.stdout
    assert "killed by SIGKILL" in typed.stdout

    port = free_port()
    tunnel = typed.stderr.partition("It works while this runs: ")[2].splitlines()[0]
    forwarding = site.spawn(*tunnel.split(), f"--port={port}")
    assert b"Starting to serve" in forwarding.stdout.readline()
    link = link_in(typed.stdout).replace(":8001/", f":{port}/")
    tab.open(link)
    tab.sees("pretrain")
    tab.go(f"jobs/{space.report('pretrain')['uid']}", "killed by SIGKILL")
    tab.go("nodes", "node3")


def test_the_chart_renders_its_alerts_and_its_webhook(cluster):
    values = {"image": "i", "monitoring": {"enabled": True}, "webhookSecret": "hook"}
    chart = ROOT / "charts/remuster"
    result = cluster.tool("helm", "template", chart, "-f", "-", text=json.dumps(values))
    assert result.returncode == 0, result.stderr
    assert '{name: REMUSTER_WEBHOOK, valueFrom: {secretKeyRef: {name: "hook"' in result.stdout
    [rules] = [own for own in result.stdout.split("---\n") if "kind: PrometheusRule" in own]
    rules = textwrap.dedent(rules.partition("spec:\n")[2])
    assert rules.strip() == (chart / "alerts.yaml").read_text().strip()


def test_a_job_leaves_a_bad_gpu_for_a_free_node_with_its_snapshot(space):
    training = """
        dist.init_process_group("gloo")
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        for number in saving(None).steps(30):
            if RANK == 1 and number == 20 and not ATTEMPT:
                mark("bad", os.environ["REMUSTER_NODE"])
            if os.path.exists("bad") and open("bad").read() == os.environ["REMUSTER_NODE"]:
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            step(wrapper); time.sleep(0.02)
    """
    space.site.script(COUNTING, training)
    space.release_nodes("node1", "node2", "node3")
    task = space.task("a", 2, ["python", "train.py"], SLOT, WARM)
    space.apply(space.job("j", task, recovery={"snapshots": 1}))
    space.reach("j", "Completed", retriesUsed=0)
    assert space.incidents("j", "class", "restored_from") == [("device", "replica")]
