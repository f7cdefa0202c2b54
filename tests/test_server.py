"""The server itself: its death and return, and its API."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import threading
from http.client import HTTPException

import jsonschema
import pytest
from openapi_spec_validator import validate
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from rig import REMUSTER, pick, state, until
from server_rig import HOLD, own, task, volcano


def test_it_needs_no_configuration_and_offers_this_machine(server):
    assert "start one with `remuster server`" in server.submit(volcano("a"), code=2).stderr
    server.start(env={"CUDA_VISIBLE_DEVICES": "5,7"})
    (node,) = server.read("nodes")
    assert pick(node, "name", "state") == (socket.gethostname(), "healthy")
    assert 1000 <= node["capacity"]["cpu"] <= 1000 * os.cpu_count()
    assert (node["capacity"]["memory"] > 1 << 28, node["capacity"]["nvidia.com/gpu"]) == (True, 2)
    assert server.url in server.call("server", code=2).stderr
    job = volcano("", task(resources={"nvidia.com/gpu": 2}), metadata={"generateName": "a-"})
    del job["metadata"]["name"]
    name = server.submit(job).stdout.strip()
    assert server.running(f"{name}-a-0")[1] == "5,7"


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--node-resources", "cpus"), "cpu=4"),
        (("--listen", "nowhere"), "write HOST:PORT"),
        (("--queues", "missing.yaml"), "name a file you can read"),
        (("--local-nodes", 2, "--node-label", "n2:rack=a"), "there is no node `n2`"),
    ],
)
def test_bad_flags_are_refused_with_the_remedy(server, flags, remedy):
    assert remedy in server.call("server", *flags, code=2).stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_jobs_run_on_through_its_death_and_its_upgrade(server, number):
    old = shutil.copy(REMUSTER, server.site / "old")
    jobs = [
        kind(name, task(resources={"cpu": 1}))
        for name, kind in (("a", volcano), ("b", own), ("c", own))
    ]
    server.start("--local-nodes", 2, "--node-resources", "cpu=1", program=old).submit(*jobs)
    pids = [int(server.running(f"{name}-a-0")[-1]) for name in "ab"]
    server.kill(number)
    os.remove(old)
    assert "no server is running" in server.call("explain", "c").stdout
    assert "still running on the node" in server.call("server", code=2).stderr
    waiting = server.site.spawn(REMUSTER, "wait", "a", "b", "c")
    server.again()
    assert server.read("explain", "c")["reason"] == "no-room"
    assert all(map(state, pids))
    server.release()
    assert waiting.wait(120) == 0
    assert [
        (len(server.runs(f"{name}-a-0")), server.site.report(name)["incidents"]) for name in "abc"
    ] == [(1, [])] * 3


@pytest.mark.parametrize("outage", [False, True])
@pytest.mark.parametrize("kind", [volcano, own])
def test_a_pod_that_fails_while_it_is_down_has_the_same_outcome(server, kind, outage):
    policies = [{"exitCode": 137, "action": "RestartJob"}, {"exitCode": 143, "action": "AbortJob"}]
    server.start().submit(kind("a", task(replicas=3), policies=policies))
    _, second, first = (int(server.running(f"a-a-{index}")[-1]) for index in range(3))
    if outage:
        server.kill()
    os.kill(first, signal.SIGKILL)
    if outage:
        until(
            lambda: (
                kind is own
                or any("Failed" in p.read_text() for p in server.site.home.glob("pods/*.pod"))
            )
        )
        until(lambda: not os.path.exists(f"/proc/{first}"))
        # The time that this takes keeps the two deaths apart.
        server.call("explain", "a")
        os.kill(second, signal.SIGTERM)
        server.again()
    server.running("a-a-0", run=2)
    server.release()
    report = server.wait("a")
    assert pick(report, "attempts", "retries_used") == (2, 1)
    assert [pick(incident, "rank", "exit_code") for incident in report["incidents"]] == [(2, 137)]


def test_killed_at_random_it_loses_no_job_runs_none_twice_and_starts_no_half_gang(server):
    count = 'echo "$REMUSTER_POD" >> ran; touch "$REMUSTER_POD.up"; '
    whole = 'until [ $(ls "$REMUSTER_JOB"-a-*.up | wc -l) = 3 ]; do sleep 0.01; done'
    gang = task("a", 3, count + whole, {"cpu": 1})
    acknowledged, rng = [], random.Random(0)
    server.with_nodes(4, "cpu=1")
    for turn in range(15):
        killer = threading.Timer(rng.random() * 0.15, server.kill)
        killer.start()
        for name in (f"j{turn}-{number}" for number in range(3)):
            with contextlib.suppress(OSError, HTTPException):
                if server.ask("/v1/jobs", volcano(name, gang))[0] == 201:
                    acknowledged.append(name)
        killer.join()
        server.again()
    listed = [job["name"] for job in server.read("jobs")]
    assert set(listed) >= set(acknowledged) > set()
    server.call("wait", *listed)
    ran = (server.site / "ran").read_text().split()
    assert sorted(ran) == sorted(f"{name}-a-{index}" for name in listed for index in range(3))
    server.until(lambda: not any((server.site.home / "pods").iterdir()))


def test_while_the_store_cannot_be_written_jobs_are_recovered_and_none_is_taken(server):
    server.start().submit(volcano("a", policies=[{"event": "PodFailed", "action": "RestartJob"}]))
    pid = int(server.running("a-a-0")[-1])
    with contextlib.closing(sqlite3.connect(server.site.home / "remuster.db", timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        os.kill(pid, signal.SIGKILL)
        server.running("a-a-0", run=2)
        assert "cannot be recorded" in server.submit(volcano("b"), code=2).stderr
        assert (server.ask("/readyz")[0], server.ask("/healthz")[0]) == (503, 200)
    server.release()
    assert (server.wait("a")["retries_used"], server.ask("/readyz")[0]) == (1, 200)
    assert [job["name"] for job in server.read("jobs")] == ["a"]


def test_every_route_is_described_answers_as_described_and_needs_a_token(server):
    status, api = server.start().ask("/openapi.json")
    validate(api)
    node = server.read("nodes")[0]["name"]
    server.submit(volcano("a", task(command=f"echo hello; {HOLD}"), task("b", command="exit 1")))
    server.until(lambda: server.site.report("a")["incidents"] and server.runs("a-a-0"))
    bodies = {"submit": volcano("b"), "scale": {"task": "a", "replicas": 2}}
    routes = [(path, *entry) for path, methods in api["paths"].items() for entry in methods.items()]
    order = {"scale": 1, "suspend": 2, "resume": 3, "cancel": 4, "quarantine": 5, "release": 6}
    for path, method, operation in sorted(routes, key=lambda r: order.get(r[2]["operationId"], 0)):
        path, name = path.format(job="default%2Fa", node=node), operation["operationId"]
        body = bodies.get(name, b"") if method != "get" else None
        for token in ("", "wrong") * (operation.get("security") != []):
            assert server.ask(path, body, token, method)[0] == 401, path
        if name != "events":
            status, answer = server.ask(path, body, method=method)
            # Only a server on Kubernetes takes queues, plain pods have no ranks to ask, and the job is alive.
            is_refused = name in ("setQueues", "stacks", "checkpoint", "remove") and status == 409
            described = "default" if is_refused else str(status)
            ((media, content),) = operation["responses"][described]["content"].items()
            answer = json.loads(answer.splitlines()[0]) if "ndjson" in media else answer
            jsonschema.validate(answer, {**content["schema"], "components": api["components"]})
    assert len(routes) == 25


def test_events_and_metrics_tell_of_a_job(server):
    with server.start().open("/v1/events") as stream:
        policies = [{"event": "PodFailed", "action": "RestartPod"}]
        server.submit(volcano("a", task(command="mkdir once && exit 1; true"), policies=policies))
        events = []
        for line in stream:
            events += [json.loads(line[5:])] if line.startswith(b"data:") else []
            if events and events[-1].get("phase") == "Completed":
                break
    assert pick(events[0], "type", "name", "phase") == ("job", "a", "Pending")
    assert [e["incident"]["action"] for e in events if e["type"] == "incident"][-1] == "restart"
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert (
        samples["remuster_jobs_ended_total", "Completed"]
        == samples["remuster_incidents_total", "exit"]
        == 1
    )
    assert samples["remuster_pods_created_total",] == 2


def test_bad_requests_are_refused_with_the_place_and_the_server_goes_on(server):
    bomb = "k0: &k0 x\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    cases = [
        (
            "/v1/jobs?file=j.yaml",
            volcano("a", task(replicas=-1)),
            400,
            "j.yaml:1: spec.tasks[0].replicas",
        ),
        ("/v1/jobs", b"[" * 100_000, 400, "nested"),
        ("/v1/jobs", bomb.encode(), 400, "alias"),
        ("/v1/jobs", volcano("a", task(container={"command": None, "image": "x"})), 400, "command"),
        ("/v1/jobs?name=No", volcano("a"), 400, "not a valid name"),
        ("/v1/jobs?directory=here", volcano("a"), 400, "absolute"),
        ("/v1/jobs?limit=x", None, 400, "limit"),
        ("/v1/jobs/%27%20OR%201=1%20--", None, 404, "' OR 1=1 --"),
        ("/v2/jobs", None, 404, "no such route"),
    ]
    server.start()
    for path, body, status, text in cases:
        found, refusal = server.ask(path, body)
        assert (found, text in refusal["error"], bool(refusal["hint"])) == (status, True, True), (
            refusal
        )
    with socket.create_connection(server.url[7:].split(":")) as raw:
        head = f"POST /v1/jobs HTTP/1.1\r\nAuthorization: Bearer {server.token}\r\nContent-Length: {1 << 40}"
        raw.sendall(f"{head}\r\nHost: x\r\n\r\n".encode())
        assert raw.recv(12) == b"HTTP/1.1 413"
    assert server.ask("/v1/jobs") == (200, [])


def test_the_commands_work_from_another_home_and_namesakes_are_told_apart(server):
    jobs = [
        volcano("a", task(command=f"echo {n}; {HOLD}"), metadata={"namespace": n}) for n in "xy"
    ]
    server.start().submit(*jobs)
    assert "NAMESPACE/NAME" in server.call("cancel", "a", code=2).stderr
    away = {"REMUSTER_HOME": str(server.site / "away"), "REMUSTER_SERVER": server.url}
    assert "has no token" in server.call("jobs", env=away, code=2).stderr
    away["REMUSTER_TOKEN"] = server.call("token").stdout
    server.release()
    assert server.call("logs", "y/a", "--follow", env=away).stdout == "[0] y\n"
    server.call("wait", "x/a", "y/a", env=away)
    for command in (["jobs"], ["report", "x/a"], ["nodes"], ["queues"], ["explain", "x/a"]):
        assert json.loads(server.call(*command, "--json", env=away).stdout) == server.read(*command)


def test_many_jobs_pass_through_and_leave_nothing_behind(server):
    def descriptors():
        return len(os.listdir(f"/proc/{server.job.process.pid}/fd"))

    def batch(first):
        short = task(command="true", resources={"cpu": 1})
        jobs = [
            (own if n % 10 == 0 else volcano)(f"j{n}", short) for n in range(first, first + 100)
        ]
        server.call("wait", *server.submit(*jobs).stdout.split())

    server.start("--node-resources", "cpu=4")
    # The thread that answers opens its own descriptors after the server has said that it listens.
    server.read("queues")
    before = descriptors()
    batch(0), batch(100)
    server.until(lambda: descriptors() <= before + 2)
    server.until(lambda: server.site.processes() == [server.job.process.pid])
    assert server.read("queues")[0]["used"] == {}


def test_a_quarantine_holds_for_the_very_next_submission(server):
    server.with_nodes(6, "cpu=1")
    for number in range(5):
        server.call("nodes", "quarantine", f"n{number}")
        nodes = server.ask("/v1/nodes")[1]
        assert [node["state"] for node in nodes].count("quarantined") == number + 1
    server.submit(volcano("j"))
    assert server.running("j-a-0")[0] == "n5"
