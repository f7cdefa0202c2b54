"""The server's own troubles: a full disk, a lack of descriptors, and processes that freeze."""

import contextlib
import json
import os
import resource
import signal
import socket
import sqlite3
import subprocess

import pytest
from rig import INTERRUPT, SEIZE, parent, pick, signal_all, state, until
from server_rig import HOLD, own, task, volcano
from service_rig import Service, stage

CPU = {"cpu": 1}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can trace any process")


def limited(soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}


def supervisors(site):
    return site.processes("remuster pod")


@contextlib.contextmanager
def starved(pid):
    """The process can open no further file meanwhile."""
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def unwritable_database(site):
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db", timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def small_home(site):
    site.home.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", site.home]
    if subprocess.run(mount, check=False).returncode:
        pytest.skip("cannot mount a file system")
    yield
    subprocess.run(["umount", "--lazy", site.home], check=True)


def fill(site):
    with contextlib.suppress(OSError):
        (site.home / "filling").write_bytes(bytes(8 << 20))


@pytest.mark.parametrize("kind", [volcano, own])
def test_a_pod_that_succeeds_on_a_full_disk_does_not_run_again(server, site, small_home, kind):
    jobs = [kind(name, task(resources=CPU)) for name in "ab"]
    server.with_nodes(1, "cpu=1").submit(*jobs)
    server.running("a-a-0")
    server.reach("a", "Running")
    fill(site)
    # The second job both starts and ends with no room for any record of it.
    server.release()
    server.until(lambda: "b: Completed" in server.job.stderr)
    server.kill(signal.SIGTERM)
    (site.home / "filling").unlink()
    server.again()
    assert [server.wait(name)["incidents"] for name in "ab"] == [[], []]
    assert [len(server.runs(f"{name}-a-0")) for name in "ab"] == [1, 1]
    server.until(lambda: not supervisors(site) and not list(site.home.glob("pods/*")))


def test_pods_that_were_made_without_a_record_keep_their_results(server, site):
    flaky = task(command=f"{HOLD}; [ $(wc -l < $REMUSTER_POD.runs) = 3 ]", resources=CPU)
    policies = [{"event": "PodFailed", "action": "RestartJob"}]
    jobs = volcano("a", flaky, policies=policies, maxRetry=5), volcano("b", task(resources=CPU))
    server.with_nodes(1, "cpu=1").submit(*jobs)
    server.running("a-a-0")
    with unwritable_database(site):
        server.release()
        server.until(lambda: "b: Completed" in server.job.stderr)
        server.kill()
    server.again()
    assert [server.wait(name)["retries_used"] for name in "ab"] == [2, 0]
    assert [len(server.runs(f"{name}-a-0")) for name in "ab"] == [3, 1]


def test_idle_connections_keep_out_neither_jobs_nor_commands(server):
    server.start("--node-resources", "cpu=1", **limited(256, 256))
    server.submit(*(own(name, task(resources=CPU)) for name in "abc"))
    server.running("a-a-0")
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(address))
        server.release("a")
        server.running("b-a-0")
        assert server.read("queues")
    server.release()
    assert [server.wait(name)["incidents"] for name in "abc"] == [[]] * 3


def test_pods_wait_for_descriptors_and_say_so(server):
    server.start(**limited(64, 64)).submit(*(volcano(f"j{n}") for n in range(40)))
    server.until(lambda: "pods wait to be started" in server.job.stderr)
    causes = [server.ask(f"/v1/jobs/j{n}/explain")[1]["cause"] for n in range(40)]
    assert any("the server is out of file descriptors" in cause for cause in causes)
    server.release()
    server.call("wait", *(f"j{n}" for n in range(40)))
    assert [job["incident_count"] for job in server.read("jobs")] == [0] * 40
    assert {len(server.runs(f"j{n}-a-0")) for n in range(40)} == {1}


def test_a_server_with_no_descriptor_left_says_so_and_harms_nothing(server, site):
    server.with_nodes(1, "cpu=2").submit(*(volcano(name, task(resources=CPU)) for name in "abc"))
    pid = int(server.running("b-a-0")[-1])
    with starved(server.job.process.pid):
        server.release("a")
        server.until(lambda: "pods wait to be started" in server.job.stderr)
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))):
            warning = "connections wait to be accepted: out of file descriptors"
            server.until(lambda: warning in server.job.stderr)
    server.running("c-a-0")
    assert state(pid)
    assert server.ask("/v1/queues")[1]["problems"] == []
    server.release()
    assert [server.wait(name)["incidents"] for name in "abc"] == [[]] * 3
    assert site.health() == {"n0": "healthy"}


@pytest.mark.parametrize("kind", [volcano, own])
@pytest.mark.parametrize("served", [False, True])
def test_pods_get_the_limit_that_the_user_had(server, site, kind, served):
    job = kind("a", task(command="echo $(ulimit -Sn) $(ulimit -Hn) > limits"))
    if served:
        server.start(**limited(200, 900)).submit(job)
        server.wait("a")
    else:
        site.run(site.write("a.json", json.dumps(job)), **limited(200, 900))
    assert site.lines("limits") == ["200 900"]


def test_a_router_raises_its_own_limit_and_not_that_of_instances(server, site):
    service = Service(site, stage(processes=2)).submit(server.start(**limited(200, 900)))
    instance = int(server.runs("s-a-0")[0][0])
    limits = [resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in (service.worker(), instance)]
    assert limits == [(900, 900), (200, 900)]
    with contextlib.ExitStack() as idle:
        for _ in range(400):
            idle.enter_context(socket.create_connection((service.host, service.port)))
        assert service.ask().text == "a(x)"


def test_a_router_with_no_descriptor_left_says_so_and_blames_no_instance(site):
    service = Service(site, requests={"wait": "3s"}, recovery={"hangTimeout": "500ms"}).run()
    client = service.connect()
    # It is answered without an instance, so it leaves no connection to one.
    client.request("CONNECT", "x:1")
    assert client.getresponse().read()
    with starved(service.worker()):
        client.request("POST", "/", "x")
        error = json.load(client.getresponse())["error"]
    assert pick(error, "code", "type") == (503, "overloaded")
    assert "the router is out of file descriptors" in error["message"]
    assert (service.ask().status, service.incidents("evidence")) == (200, [])


def test_a_supervisor_that_is_stopped_comes_back_and_loses_no_result(server, site):
    server.start().submit(volcano("a"), volcano("b"))
    pids = [int(server.running(f"{name}-a-0")[-1]) for name in "ab"]
    signal_all(supervisors(site), signal.SIGSTOP)
    server.release("a")
    server.until(lambda: state(pids[0]) is None)
    server.call("suspend", "a")
    server.call("cancel", "b")
    assert server.reach("a", "Aborted")["pods"][0]["phase"] == "Succeeded"
    assert (server.wait("b", code=1)["phase"], state(pids[1])) == ("Terminated", None)


@needs_root
def test_a_supervisor_or_an_engine_that_is_frozen_for_good_is_replaced(server, site):
    server.start().submit(volcano("finished"), volcano("cancelled"))
    pids = [int(server.running(f"{name}-a-0")[-1]) for name in ("finished", "cancelled")]
    for name in ("finished", "cancelled"):
        server.until(lambda name=name: site.report(name)["pods"][0]["pid"])
    for pid in pids:
        site.trace(parent(pid), SEIZE, INTERRUPT)
    server.release("finished")
    server.call("cancel", "cancelled")

    # A second server waits out its own freeze meanwhile.
    other = {"REMUSTER_HOME": str(site.home.with_name("other"))}
    stuck = site.start("--listen", "127.0.0.1:0", verb="server", env=other)
    stuck.until(lambda: "listening" in stuck.stderr)
    site.trace(stuck.process.pid, SEIZE, INTERRUPT)

    assert server.wait("finished")["incidents"] == []
    assert len(server.runs("finished-a-0")) == 1
    assert (server.wait("cancelled", code=1)["phase"], state(pids[1])) == ("Terminated", None)
    until(lambda: stuck.stderr.count("listening") == 2, "the server to start again")
    assert "the engine is stuck" in stuck.stderr
    server.call("queues", env=other)


def test_a_router_comes_back_when_its_keeper_is_stopped_with_it(site):
    service = Service(site, recovery={"lease": "1s"}).run()
    signal_all([service.pods()["router-0"], service.worker()], signal.SIGSTOP)
    assert service.ask().text == "a(x)"


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGKILL])
@pytest.mark.parametrize("kind", [volcano, own])
def test_cancel_works_while_no_server_answers(server, site, kind, number):
    policies = [{"event": "PodEvicted", "action": "RestartJob"}]
    jobs = [kind(name, task(resources=CPU), policies=policies) for name in "ab"]
    server.with_nodes(1, "cpu=1").submit(*jobs)
    pid = int(server.running("a-a-0")[-1])
    server.job.process.send_signal(number)
    until(lambda: state(server.job.process.pid) in ("T", None))
    for name in "ab":
        assert f"{name} is Terminating" in server.call("cancel", name).stderr
    until(lambda: state(pid) is None, "the pod to stop")
    assert site.health() == {"n0": "healthy"}
    if number == signal.SIGKILL:
        server.again()
    else:
        assert state(server.job.process.pid) == "T"
        server.job.process.send_signal(signal.SIGCONT)
    for name in "ab":
        report = server.wait(name, code=1)
        assert pick(report, "phase", "incidents") == ("Terminated", [])
        assert report["reason"].startswith("cancelled by")
    assert (len(server.runs("a-a-0")), server.runs("b-a-0")) == (1, [])
    server.until(lambda: not list((site.home / "cancelled").iterdir()))


def test_a_server_and_a_foreground_job_come_back_from_sigstop(server, site):
    server.start().submit(volcano("a"))
    job = site.start(site.write("b.json", json.dumps(volcano("b"))))
    server.running("b-a-0")
    signal_all([server.job.process.pid, job.process.pid], signal.SIGSTOP)
    job.process.send_signal(signal.SIGINT)
    server.release("a")
    server.wait("a")
    job.wait(128 + signal.SIGINT)
