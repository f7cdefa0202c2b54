"""What a service's clients see: stages, streams, replays and bounds."""

import contextlib
import http.client
import json
import os
import signal
import socket

import pytest
from rig import TIMEOUT_S, state
from service_rig import Service, stage


def test_a_request_passes_the_stages_in_order(site):
    service = Service(site, stage("a"), stage("b", path="/rank")).run()
    reply = service.ask("größe".encode())
    assert (reply.status, reply.text, reply.headers["Content-Type"]) == (
        200,
        "b(a(größe))",
        "text/b",
    )
    assert "Remuster-State" not in reply.headers
    assert service.ask(iter([b"in ", b"chunks"])).text == "b(a(in chunks))"
    assert service.ask(a="refuse")[:2] == (422, "no")
    assert service.ask(None, method="HEAD").headers["Content-Length"] == str(len("b()"))

    headers = {"Authorization": "Bearer t", "Accept-Encoding": "gzip", "Content-Type": "a/b"}
    ask = lambda **action: service.ask(None, "/q?k=1", "GET", headers, **action).text  # noqa: E731
    first, last = json.loads(ask(a="describe")[2:-1]), json.loads(ask(b="describe"))
    keys = ("line", "content-type", "accept-encoding", "authorization", "x-forwarded-for")
    assert [first.get(key) for key in keys] == ["GET /q?k=1", "a/b", None, "Bearer t", "127.0.0.1"]
    assert [last[key] for key in keys[:4]] == ["POST /rank?k=1", "text/a", "gzip", "Bearer t"]
    assert service.incidents() == []


def test_the_least_loaded_instance_is_chosen(site):
    service = Service(site).run()
    assert {service.ask().headers["Pod"] for _ in range(4)} == {"s-a-0", "s-a-1"}
    held = service.later(a="hold")
    ((busy, _),) = service.holders()
    assert busy not in {service.ask().headers["Pod"] for _ in range(6)}
    (site / "go").touch()
    assert held.result().headers["Pod"] == busy


def test_an_instance_gets_nothing_until_its_probe_passes(site):
    (site / "unready").touch()
    service = Service(site, stage(probe="ready"), requests={"wait": "200ms"}).start()

    def refusal():
        try:
            return service.ask()
        except ConnectionRefusedError:
            return None

    service.job.until(lambda: all(site.lines(f"s-a-{index}.runs") for index in (0, 1)))
    reply = service.job.until(refusal)
    assert (*reply.error, reply.headers["Retry-After"]) == (503, "unavailable", "5")
    assert service.state() == "starting"
    (site / "unready").unlink()
    service.reach("healthy", faults=0)
    assert service.ask().text == "a(x)"


@pytest.mark.parametrize("action", ["events", "unframed"])
def test_the_last_reply_is_streamed(site, action):
    service = Service(site, stage("a", 1), stage("b", 1)).run()
    response = service.open(b=action)
    assert response.read(11) == b"data: one\n\n"
    (site / "go").touch()
    assert response.read() == b"data: two\n\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("action", ["events", "unframed"])
def test_a_stream_that_is_cut_ends_as_an_error(site, action, number):
    recovery = {"hangTimeout": "1s"} if number == signal.SIGSTOP else {}
    service = Service(site, recovery=recovery).run()
    response = service.open(a=action)
    assert response.read(11) == b"data: one\n\n"
    os.kill(service.holders()[0][1], number)
    with pytest.raises(http.client.IncompleteRead) as cut:
        response.read()
    if action == "events":
        kind, data = cut.value.partial.decode().strip().split("\n")
        assert (kind, json.loads(data.removeprefix("data: "))["error"]["type"]) == (
            "event: error",
            "lost",
        )
    assert len(service.holders()) == 1


@pytest.mark.parametrize("victim", ["a", "router"])
def test_a_client_without_chunks_is_reset_when_its_stream_is_cut(site, victim):
    service = Service(site).run()
    with socket.create_connection((service.host, service.port), TIMEOUT_S) as client:
        client.sendall(b"GET / HTTP/1.0\r\na-Do: unframed\r\n\r\n")
        text = client.makefile("rb")
        assert b"data: one\n" in iter(text.readline, b"")
        os.kill(service.holders()[0][1] if victim == "a" else service.worker(), signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            text.read()


@pytest.mark.parametrize("action", ["once", "half"])
def test_a_request_whose_reply_has_not_begun_is_replayed_at_its_stage(site, action):
    service = Service(site, stage("a"), stage("b")).run()
    reply = service.later(a="count", b=action)
    os.kill(service.holders(2)[1][1], signal.SIGKILL)
    assert reply.result()[:2] == (200, "b(a(x))")
    assert [pod[2] for pod, _ in service.holders()] == ["a", "b", "b"]


def test_replay_can_be_turned_off(site):
    service = Service(site, requests={"replay": False}).run()
    reply = service.later(a="once")
    os.kill(service.holders()[0][1], signal.SIGKILL)
    assert reply.result().error == (502, "lost")
    assert [service.ask().status for _ in range(4)] == [200] * 4
    assert len(service.holders()) == 1


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_request_that_crashes_instances_is_given_up_after_two(site, replicas):
    service = Service(site, stage(replicas=replicas)).run()
    assert service.ask(a="crash").error == (502, "fatal_request")
    assert len(service.holders()) == 2
    service.reach("healthy", faults=2)


def test_a_request_that_crashes_an_instance_is_kept_from_the_last(site):
    service = Service(site, requests={"deadline": "8s"}).run()
    (site / "loading").touch()
    reply = service.later(a="crash")
    # Any other request in that instance would rightly share its fate.
    service.job.until(service.incidents, "the crash")
    with service.under_load():
        assert reply.result().error == (503, "unavailable")
    assert len(service.holders()) == 1


def test_after_a_crash_only_the_last_request_waits_for_the_new_instance_however_long(site):
    service = Service(site, stage(concurrency=3), requests={"wait": "4s"}).run()
    replies = []
    for count in range(1, 5):
        replies.append(service.later(a="once"))
        service.holders(count)
    (pod, pid), holders = service.holders()[0], service.holders()
    earlier, last = (
        reply for reply, holder in zip(replies, holders, strict=True) if holder[0] == pod
    )
    # This takes long enough for those to have settled.
    assert service.ask("1.1", a="slow").status == 200
    (site / "loading").touch()
    os.kill(pid, signal.SIGSEGV)
    assert earlier.result().status == 200
    # This takes longer than `wait`.
    assert (service.ask("4.2", a="slow").status, last.done()) == (200, False)
    (site / "loading").unlink()
    assert last.result().status == 200
    (site / "go").touch()


def test_a_request_that_kills_instances_is_told_from_those_beside_it(site):
    service = Service(site).run()
    with service.under_load():
        assert service.ask(a="kill").error == (502, "fatal_request")
    assert len(service.holders()) == 3


@pytest.mark.parametrize(("method", "idempotent"), [("GET", False), ("POST", True)])
def test_an_instance_that_hangs_up_is_not_taken_for_dead(site, method, idempotent):
    service = Service(site, requests={"idempotent": idempotent}).run()
    assert service.ask(method=method, a="drop").error == (502, "lost")
    first, second, third = service.holders()
    assert first == second != third
    assert (service.ask().status, service.incidents("evidence")) == (200, [])


def test_a_post_is_not_sent_again_while_its_instance_lives(site):
    service = Service(site, recovery={"hangTimeout": "1s"}).run()
    for count, method in enumerate(["POST", "PATCH"], 1):
        assert service.ask(method=method, a="drop").error == (502, "lost")
        assert len(service.holders()) == count
    assert service.ask("1.6", a="slow").text == "a(1.6)"
    assert (len(service.holders()), service.incidents("evidence")) == (3, [])


def test_the_requests_of_a_frozen_instance_are_answered_by_another(site):
    service = Service(site, requests={"deadline": "60s"}, recovery={"hangTimeout": "1s"}).run()
    reply = service.later(a="once")
    ((pod, pid),) = service.holders()
    os.kill(pid, signal.SIGSTOP)
    assert reply.result()[:2] == (200, "a(x)")
    service.reach("healthy", faults=1)
    assert service.incidents("kind", "pod", "action") == [("hang", pod, "redeploy")]
    assert state(pid) is None


def test_a_slow_instance_is_left_alone_and_one_that_never_answers_is_not(site):
    service = Service(site, requests={"idempotent": True}, recovery={"hangTimeout": "1s"}).run()
    reply = service.ask(a="once")
    slow, other = service.holders()
    assert (reply.headers["Pod"], service.incidents()) == (other[0], [])
    (site / f"stuck-{slow[1]}").touch()
    with service.under_load():
        service.reach("healthy", faults=1)
    assert service.incidents("pod", "evidence") == [
        (slow[0], "takes connections, and answers no request")
    ]


def test_a_reply_that_is_late_is_given_up(site):
    service = Service(site, stage(replicas=1), requests={"deadline": "1s"}).run()
    assert service.ask(a="hold").error == (504, "deadline")
    response = service.open(a="events")
    with pytest.raises(http.client.IncompleteRead) as cut:
        response.read()
    assert b'"type":"deadline"' in cut.value.partial


def test_bodies_are_bounded(site):
    service = Service(site, stage("a", 1), stage("b", 1), requests={"maxBody": "1Ki"}).run()
    assert service.ask("x" * 1021).status == 200
    assert service.ask("x" * 1025).error == (413, "too_large")
    assert service.ask(iter([b"x" * 1000] * 2)).error == (413, "too_large")
    assert service.ask(bytes(20 << 20)).error == (413, "too_large")
    assert service.ask(None, headers={"Content-Length": str(1 << 50)}).error == (413, "too_large")
    assert service.ask("1025", a="swell").error == (502, "lost")
    with service.open(str(8 << 20), a="count", b="count") as response:
        assert response.read() == b"b(a(8388608))"


def test_a_large_last_reply_passes_whole(site):
    service = Service(site, stage(replicas=1), requests={"maxBody": "1Ki"}).run()
    assert service.open(str(30 << 20), a="swell").read() == bytes(30 << 20)


def test_queues_and_waits_are_bounded(server, site):
    stages = stage(replicas=1, concurrency=1)
    queued = Service(site, stages, requests={"maxQueue": 1}).submit(server.start())
    hasty = Service(site, stages, name="t", requests={"wait": "100ms"}).submit(server)
    held = [service.later(a="hold") for service in (queued, hasty)]
    queued.holders(2)
    waiting = queued.later("next")
    gauge = 'remuster_service_waiting{namespace="default",service="s",router="s-router-0"} 1'
    server.until(lambda: gauge in server.ask("/metrics")[1])
    for service in (queued, hasty):
        reply = service.ask()
        assert (*reply.error, reply.headers["Retry-After"]) == (503, "overloaded", "1")
    (site / "go").touch()
    assert [reply.result().text for reply in (*held, waiting)] == ["a(x)", "a(x)", "a(next)"]


def test_an_instance_counts_as_loaded_while_it_works_for_a_client_that_has_left(site):
    service = Service(site, stage(replicas=1, concurrency=1), requests={"wait": "200ms"}).run()
    client = service.connect()
    client.request("POST", "/", "x", {"a-Do": "hold"})
    service.holders()
    client.close()
    assert service.ask().error == (503, "overloaded")
    (site / "go").touch()
    service.job.until(lambda: service.ask().status == 200)


def test_a_deadlock_is_found_though_clients_give_up_first(site):
    service = Service(site, recovery={"hangTimeout": "1s"}).run()
    (site / f"stuck-{service.pods()['a-0']}").touch()

    def is_found():
        with contextlib.suppress(TimeoutError):
            service.ask(timeout=0.3)
        return service.incidents()

    service.job.until(is_found)
    assert service.incidents("pod", "kind") == [("s-a-0", "hang")]


def test_a_request_that_is_too_slow_and_its_retries_replace_nothing(site):
    service = Service(site, stage(replicas=1), requests={"deadline": "600ms"}).run()
    assert [service.ask("0.7", a="slow").status for _ in range(3)] == [504] * 3
    assert (service.ask().status, service.incidents("evidence")) == (200, [])


def test_an_unframed_reply_is_not_passed_on_by_an_instance_that_is_exiting(site):
    service = Service(site, stage("a"), stage("b", 1)).run()
    assert service.ask(a="leave").text == "b(a(x))"


def test_half_an_event_is_never_passed_on(site):
    service = Service(site).run()
    response = service.open(a="torn")
    assert response.read(9) == b"data: 1\n\n"
    os.kill(service.holders()[0][1], signal.SIGKILL)
    with pytest.raises(http.client.IncompleteRead) as cut:
        response.read()
    assert cut.value.partial.strip().startswith(b"event: error")


def test_a_body_that_never_comes_is_not_waited_for(site):
    service = Service(site, stage(replicas=1), requests={"deadline": "500ms"}).run()
    assert service.ask(None, headers={"Content-Length": "5"}).error == (408, "too_slow")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_router_is_started_again_and_turns_nobody_away(server, site, number):
    service = Service(site, stage(probe="/ready"), recovery={"lease": "2s"}).submit(server.start())
    worker = service.worker()
    (site / "unready").touch()
    server.kill()
    os.kill(worker, number)
    assert service.ask().text == "a(x)"
    (site / "unready").unlink()
    server.again()
    service.reach("healthy", faults=1)
    kind = "signal" if number == signal.SIGKILL else "hang"
    assert service.incidents("pod", "kind", "action") == [("s-router-0", kind, "restart")]


def test_a_service_that_is_stopped_first_finishes_its_requests(site):
    service = Service(site, stage("a", 1), stage("b", 1)).run()
    reply = service.later(a="hold")
    service.holders()
    service.job.process.terminate()

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex((service.host, service.port)) != 0

    service.job.until(is_closed)
    (site / "go").touch()
    assert reply.result().text == "b(a(x))"
    service.job.wait(128 + signal.SIGTERM)
    assert (site.processes(), service.state(), service.incidents()) == ([], "stopped", [])
