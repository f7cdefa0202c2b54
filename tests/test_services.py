"""How a service degrades, is redeployed, fails and comes back."""

import json
import os
import shutil
import signal
import socket

import pytest
from rig import ROOT, parent, pick, state, until
from server_rig import own, queues, task
from service_rig import GPU, Service, stage


def test_killed_instances_are_redeployed_and_no_request_fails(site):
    service = Service(site, stage("a"), stage("b")).run()
    before, victims = service.pods(), ["a-0", "b-1", "a-1", "a-0"]
    with service.under_load("b(a({}))"):
        for count, pod in enumerate(victims, 1):
            service.kill(pod)
            report = service.reach("healthy", faults=count)
    keys = ("pod", "kind", "evidence", "action", "downtime_ms")
    assert service.incidents(*keys) == [
        (f"s-{pod}", "signal", "killed by SIGKILL", "redeploy", 0) for pod in victims
    ]
    assert set(report["incidents"][0]["phases_ms"]) == {"detect", "stop", "start"}
    assert pick(service.pods(), "b-0", "router-0") == pick(before, "b-0", "router-0")
    assert pick(report, "phase", "downtime_ms") == ("Running", 0)


def test_each_state_shows_in_the_cli_in_metrics_and_on_the_event_stream(server, site):
    server.start()
    with server.open("/v1/events") as stream:
        service = Service(site, recovery={"timeout": "3s"}).submit(server)

        def shown(state, ready):
            service.reach(state)
            labels = 'namespace="default",service="s"'
            metrics = server.ask("/metrics")[1]
            assert f'remuster_service_state{{{labels},state="{state}"}} 1' in metrics
            assert (
                f'remuster_service_instances{{{labels},stage="a",kind="ready"}} {ready}' in metrics
            )
            assert server.call("jobs").stdout.split("\n")[1].split()[2:4] == ["Running", state]
            assert server.call("report", "s").stdout.startswith(f"s is {state}")

        shown("healthy", 2)
        (site / "loading").touch()
        service.kill("a-0")
        shown("degraded", 1)
        assert service.ask().headers["Remuster-State"] == "degraded"
        assert service.incidents("action") == [("degrade",)]
        service.kill("a-1")
        shown("failed", 0)
        reply = service.ask()
        assert (*reply.error, reply.headers["Retry-After"]) == (503, "unavailable", "5")
        assert "has not come back within 3.0 s" in reply.text
        (site / "loading").unlink()
        shown("healthy", 2)
        assert service.report()["downtime_ms"] >= 3000
        server.call("cancel", "s")

        events = (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))
        states = (event["state"] for event in events if event["type"] == "service")
        states = list(iter(states.__next__, "stopped"))
    assert states[:5] == ["starting", "healthy", "degraded", "redeploying", "failed"]
    assert states[5:] in (["healthy"], ["degraded", "healthy"])


def test_requests_wait_while_a_stage_is_redeployed(site):
    service = Service(site, stage(replicas=1)).run()
    (site / "loading").touch()
    service.kill("a-0")
    service.reach("redeploying")
    reply = service.later()
    (site / "loading").unlink()
    assert reply.result().text == "a(x)"
    (incident,) = service.reach("healthy", faults=1)["incidents"]
    assert incident["action"] == "redeploy"
    assert incident["downtime_ms"] > 0


def test_a_service_that_may_not_degrade_waits_for_full_strength(site):
    service = Service(site, recovery={"degrade": False}, requests={"wait": "200ms"}).run()
    (site / "loading").touch()
    service.kill("a-0")
    service.reach("redeploying")
    assert (
        "does not run degraded"
        in service.job.until(lambda: (r := service.ask()).status == 503 and r).text
    )
    (site / "loading").unlink()
    service.reach("healthy")
    assert service.ask().status == 200


def test_an_instance_of_several_processes_is_faulty_if_any_is(site):
    service = Service(site, stage(processes=3)).run()
    runs = service.job.until(lambda: len(runs := site.lines("s-a-0.runs")) == 3 and runs)
    ranks = {rank: (int(pid), size) for pid, rank, size, _ in map(str.split, runs)}
    assert {rank: size for rank, (_, size) in ranks.items()} == dict.fromkeys("012", "3")
    with service.under_load():
        os.kill(ranks["2"][0], signal.SIGSEGV)
        service.reach("healthy", faults=1)
    assert [state(pid) for pid, _ in ranks.values()] == [None] * 3
    service.kill("a-1", signal.SIGTERM)
    service.reach("healthy", faults=2)
    assert service.incidents("evidence") == [("killed by SIGSEGV",), ("killed by SIGTERM",)]


def test_a_gpu_that_breaks_takes_out_only_its_instance(site, gpus):
    service = Service(site, stage(resources=GPU)).run("--node-name", "box")
    before = service.pods()
    assert pick(service.pods("devices"), "a-0", "a-1") == (["GPU-0"], ["GPU-1"])
    with service.under_load():
        gpus("(PCI:0000:0a:00): 63, Row remapping recorded")
        gpus("(PCI:0000:0b:00): 48, pid=1, DBE")
        service.reach("healthy", faults=1)
    assert (service.pods()["a-0"], service.pods("devices")["a-1"]) == (before["a-0"], ["GPU-2"])
    assert service.incidents("pod", "kind", "charged") == [("s-a-1", "device", False)]
    assert site.health() == {"box": "healthy", "box/GPU-1": "quarantined"}

    (site / "ecc-0").touch()
    service.reach("degraded", faults=2)
    assert service.ask().headers["Pod"] == "s-a-1"


def test_a_lost_node_is_one_incident_and_the_service_fails_only_without_room(server, site):
    stages = stage("a", resources=GPU), stage("b", resources=GPU)
    service = Service(site, *stages).submit(server.with_nodes(2, "gpu=2"))
    nodes = service.pods("node")
    assert nodes["a-0"] != nodes["a-1"]
    assert nodes["b-0"] != nodes["b-1"]
    with service.under_load("b(a({}))"):
        server.call("inject", "s", "node-loss", "--node", "n0")
        (incident,) = service.reach("degraded", faults=1)["incidents"]
    assert pick(incident, "kind", "node", "action") == ("node", "n0", "degrade")
    assert len(incident["victims"]) == 1

    server.call("inject", "s", "device", "--node", "n1")
    report = service.reach("failed", faults=2)
    assert report["service"]["reason"].startswith("there is no capacity for its stage")
    assert (report["phase"], service.ask().error) == ("Running", (503, "unavailable"))
    server.until(
        lambda: site.report("s")["downtime_ms"] > report["downtime_ms"], "downtime to grow"
    )
    for node in ("n0", "n1"):
        server.call("nodes", "release", node)
    service.reach("healthy", faults=2)
    assert service.ask().text == "b(a(x))"
    assert service.incidents("action") == [("redeploy",)] * 2


def test_a_process_and_then_its_device_are_one_incident(server, site):
    service = Service(site, stage(resources=GPU)).submit(server.with_nodes(1, "gpu=3"))
    (device,) = service.pods("devices")["a-0"]
    (site / "loading").touch()
    server.call("inject", "s", "kill", "--rank", 0)
    service.reach("degraded", faults=1)
    server.call("inject", "s", "device", "--node", "n0", "--device", device)
    (site / "loading").unlink()
    assert service.reach("healthy", faults=1)["retries_used"] == 0
    assert service.incidents("kind", "charged") == [("device", False)]
    assert service.pods("devices")["a-0"] == ["2"]


def test_services_recover_independently_and_only_a_declared_head_matters(server, site):
    server.with_nodes(3, "gpu=2")
    on = lambda node: stage(replicas=1, nodeSelector={"kubernetes.io/hostname": node})  # noqa: E731
    headed = Service(site, on("n1"), name="headed", head="n0").submit(server)
    bystander = Service(site, on("n1"), name="bystander").submit(server)
    moved = Service(site, stage(replicas=3), name="moved").submit(server)
    before = bystander.pods()
    with bystander.under_load(), moved.under_load():
        server.call("inject", "moved", "node-loss", "--node", "n0")
        moved.reach("healthy", faults=1)
    assert headed.reach("failed")["service"]["reason"] == "its head node n0 is out of use"
    server.until(lambda: headed.ask().status == 503)
    assert (bystander.pods(), bystander.incidents()) == (before, [])
    server.call("nodes", "release", "n0")
    headed.reach("healthy")
    server.until(lambda: headed.ask().status == 200)


def test_without_its_heads_device_a_service_does_not_degrade(server, site):
    head = {"node": "n0", "device": 0}
    service = Service(site, stage(resources=GPU), head=head).submit(server.with_nodes(1, "gpu=2"))
    server.call("inject", "s", "device", "--node", "n0", "--device", 0)
    assert "no capacity" in service.reach("failed")["service"]["reason"]
    server.until(lambda: service.ask().status == 503)


def test_it_serves_on_without_its_server(server, site):
    service = Service(site).submit(server.start())
    before, worker = service.pods(), service.worker()
    with service.under_load():
        server.kill()
        os.kill(before["a-0"], signal.SIGKILL)
    os.kill(before["router-0"], signal.SIGKILL)
    until(lambda: not state(worker), "the router to follow its keeper")

    def answered():
        try:
            return service.ask().headers["Pod"] == "s-a-1"
        except ConnectionError:
            return False

    until(answered, "the router")
    with service.under_load():
        server.again()
        service.reach("healthy", faults=2)
    assert service.pods()["a-1"] == before["a-1"]
    assert sorted(service.incidents("pod")) == [("s-a-0",), ("s-router-0",)]


def test_a_router_whose_supervisor_dies_is_replaced(server, site):
    service = Service(site).submit(server.start())
    os.kill(parent(service.pods()["router-0"]), signal.SIGKILL)
    service.reach("healthy", faults=1)
    assert service.ask().text == "a(x)"


@pytest.mark.parametrize("move", ["scale", "quarantine", "preempt"])
def test_an_instance_that_is_taken_away_first_finishes_its_requests(server, site, move):
    owed = {"name": "owed", "resources": {"guaranteed": GPU}}
    owed["properties"] = {"preemption.delay": "1ms"}
    site.write("queues.yaml", queues(owed, {"name": "default"}))
    server.with_nodes(2, "gpu=1", "--queues", "queues.yaml")
    service = Service(site, stage(resources=GPU)).submit(server)
    node = service.pods("node")["a-1"]
    replies = []
    for count in (1, 2):
        replies.append(service.later(a="hold"))
        service.holders(count)
    if move == "scale":
        server.call("scale", "s", "--replicas", 1)
    elif move == "quarantine":
        server.call("nodes", "quarantine", node)
    else:
        server.submit(
            own("urgent", task(command="sleep 600", resources=GPU), queue="owed", recovery=False)
        )
    server.until(lambda: service.report()["service"]["stages"][0]["ready"] == 1)
    (site / "go").touch()
    assert {reply.result().headers["Pod"] for reply in replies} == {"s-a-0", "s-a-1"}
    server.until(lambda: "a-1" not in service.pods())
    assert len(service.holders()) == 2
    kinds = {"scale": [], "quarantine": [("node",)], "preempt": [("preempted",)]}
    assert service.incidents("kind") == kinds[move]
    assert service.state() == ("healthy" if move == "scale" else "degraded")


def test_it_can_be_scaled_suspended_and_resumed(server, site):
    service = Service(site).submit(server.start())
    with service.under_load():
        server.call("scale", "s", "--replicas", 3)
        service.reach("healthy")
    assert len({service.ask().headers["Pod"] for _ in range(6)}) == 3
    assert "at least 1" in server.call("scale", "s", "--replicas", 0, code=2).stderr
    refused = server.call("scale", "s", "--task", "router", "--replicas", 2, code=2)
    assert "one router" in refused.stderr
    server.call("suspend", "s")
    assert server.reach("s", "Aborted")["service"]["state"] == "stopped"
    server.call("resume", "s")
    server.call("wait", "--healthy", "s")
    assert (service.ask().text, service.incidents()) == ("a(x)", [])


def test_a_stage_that_has_never_started_fails_the_service(site):
    site.write("broken", "no such model")
    service = Service(site, stage(replicas=1)).start()
    service.job.wait(1)
    assert service.incidents("evidence", "action") == [("RuntimeError: no such model", "fail")]
    assert "s-a-0 has never been ready" in service.report()["reason"]


def test_a_stage_that_has_worked_is_tried_until_it_works_again(site):
    service = Service(site).run()
    site.write("broken", "the disk is away")
    with service.under_load():
        service.kill("a-0")
        service.job.until(lambda: len(site.lines("s-a-0.runs")) >= 3)
        (site / "broken").unlink()
        # The kill, and all the tries that failed.
        service.reach("healthy", faults=2)


def test_an_instance_that_never_listens_is_given_up(site):
    stages = stage(replicas=1, command=["sleep", "600"])
    service = Service(site, stages, recovery={"startupTimeout": "500ms"}).start()
    assert "see that it listens on $PORT" in service.job.wait(1).stderr + str(service.report())


def test_a_port_that_is_taken_fails_the_service_with_its_cause(site):
    service = Service(site, stage(replicas=1))
    with socket.create_server((service.host, service.port)):
        service.start().job.wait(1)
    ((evidence, hint),) = service.incidents("evidence", "hint")
    assert evidence.startswith(f"cannot listen on 127.0.0.1:{service.port}: Address already in use")
    assert "spec.listen" in hint


def test_the_example_searches_with_a_real_model_through_a_kill(site):
    fetch = "import huggingface_hub as hub; hub.hf_hub_download(__import__('search').MODEL, 'config.json')"
    shutil.copy(ROOT / "examples/search.py", site.path)
    if site.call("-c", fetch, program="python").returncode:
        pytest.skip("the model cannot be downloaded")
    service = Service(site, name="search")
    text = (ROOT / "examples/service.yaml").read_text().replace("8080", str(service.port))
    service.job = site.start(site.write("service.yaml", text))
    service.job.until(lambda: "healthy on" in service.job.stderr)
    request = json.dumps({"query": "a pet", "documents": ["tax law", "a small dog", "the sea"]})
    before = service.ask(request).text
    assert json.loads(before)["results"][0]["document"] == "a small dog"
    service.kill("embed-0")
    assert {service.ask(request).text for _ in range(4)} == {before}
