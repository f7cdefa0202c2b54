"""A submitted job leaves a node whose hardware has failed it for any other."""

import json

import pytest
from rig import PLACED, pick
from server_rig import own, queues, task
from training_rig import COUNTING

ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
# The last rank's first node fails once the test has created `fail`, and whenever it is used again.
FAILING = f"""
    NODE = os.environ["REMUSTER_NODE"]
    def check_gpu():
        if RANK + 1 == int(os.environ["WORLD_SIZE"]) and not ATTEMPT and os.path.exists("fail"):
            mark("bad", NODE)
        if os.path.exists("bad") and open("bad").read() == NODE:
            {ECC}
"""
IDLING = """
    mark(f"node-{ATTEMPT}-{RANK}", NODE); ready()
    while not os.path.exists("go"):
        check_gpu(); time.sleep(0.01)
"""


def job(site, name, replicas, *script, **spec):
    command = {"command": ["python", site.script(*script, name=f"{name}.py")]}
    return own(name, task("w", replicas, resources={"cpu": 1}, container=command), **spec)


def nodes(server, ranks, attempt):
    names = [server.site / f"node-{attempt}-{rank}" for rank in range(ranks)]
    server.until(lambda: all(name.exists() for name in names))
    return [name.read_text() for name in names]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_job_moves_with_its_snapshot_and_pays_nothing(site, server, preloading, replicas):
    training = """
        dist.init_process_group("gloo")
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        for number in saving(None).steps(30):
            number == 20 and not ATTEMPT and mark("fail")
            check_gpu(); step(wrapper); time.sleep(0.02)
        mark(f"weight-{RANK}", f"{NODE} {model.weight.item()}")
    """
    recovery = {"snapshots": 1}
    server.with_nodes(3, "cpu=1").submit(
        job(site, "j", replicas, FAILING, COUNTING, training, recovery=recovery)
    )
    report = server.wait("j")
    (incident,) = report["incidents"]
    assert pick(incident, "class", "charged", "restored_from") == ("device", False, "replica")
    assert (report["retries_used"], incident["steps_lost"] <= 2) == (0, True)
    node, weight = (site / f"weight-{replicas - 1}").read_text().split()
    assert (node != incident["node"], weight) == (True, "30.0")


def test_with_no_other_node_a_job_says_why_it_waits_and_goes_ahead_of_new_work(site, server):
    server.with_nodes(3, "cpu=1").submit(
        job(site, "j", 2, FAILING, IDLING), own("busy", task(resources={"cpu": 1}))
    )
    bad, free = nodes(server, 2, 0)[1], server.running("busy-a-0")[0]
    (site / "fail").touch()
    server.until(lambda: site.health()[bad] == "held")
    server.submit(own("new", task(replicas=2, resources={"cpu": 1})))
    server.until(lambda: "it needs" in server.call("explain", "j").stdout)
    server.release("busy")
    assert nodes(server, 2, 1)[1] == free
    server.release()
    assert len(server.wait("j")["incidents"]) == 1


def test_a_job_that_needs_every_node_goes_back_to_one_that_is_released(site, server):
    server.with_nodes(2, "cpu=1").submit(job(site, "j", 2, FAILING, IDLING))
    before = nodes(server, 2, 0)
    (site / "fail").touch()
    server.until(
        lambda: f"the hardware of {before[1]} has failed it" in server.call("explain", "j").stdout
    )
    (site / "bad").unlink()
    server.call("nodes", "release", before[1])
    assert nodes(server, 2, 1) == before


def test_a_queues_spare_node_is_kept_for_its_recoveries(site, server):
    site.home.mkdir()
    (site.home / "queues.yaml").write_text(
        queues({"name": "default", "properties": {"spare.nodes": "1"}})
    )
    server.with_nodes(3, "cpu=1").submit(job(site, "j", 2, FAILING, IDLING))
    before = nodes(server, 2, 0)
    server.submit(job(site, "later", 1, PLACED))
    assert json.loads(server.call("explain", "later", "--json").stdout)["phase"] == "Pending"
    (site / "fail").touch()
    assert nodes(server, 2, 1)[1] not in before
    server.release()
    server.wait("j"), server.wait("later")
