"""The Recover protocol's calls by themselves: their codes, bad input, deadlines and TLS."""

import contextlib
import socket
import subprocess

import grpc
import pytest
from manager import SICK, call, describe, dial, public_fault, subscribe
from recover_rig import EXIT, marks
from rig import PLACED, TIMEOUT_S, until
from server_rig import own, task, volcano

OUT_OF_SCOPE = [
    "SwitchNicTrack",
    "SubscribeSwitchNicSignal",
    "SubscribeNotifySwitch",
    "ReplySwitchNicResult",
    "StressTest",
    "SubscribeStressTestResponse",
    "SubscribeNotifyExecStressTest",
    "ReplyStressTestResult",
]
REPORTS = {
    "ReportStopComplete": {"status": {}},
    "ReportRecoverStrategy": {},
    "ReportRecoverStatus": {"status": {}, "strategy": "recover"},
    "ReportProcessFault": {},
}


def failure(work):
    with pytest.raises(grpc.RpcError) as caught:
        work()
    return caught.value.code().name


def test_a_job_introduces_itself_in_order_and_is_forgotten_when_it_ends(recovering):
    job = recovering.serve().add("recover", resources=None)
    off = recovering.add("", name="off", resources=None) or recovering.site.report("off")["uid"]

    def codes(job, *methods):
        return [recovering.send(own, jobId=job, **REPORTS.get(own, {})).code for own in methods]

    for unknown in ("nobody", "", "j", "x" * 100_000):
        assert (
            codes(unknown, "HealthCheck", "Init", "Register", *REPORTS) == [0, 502, 408] + [400] * 4
        )
    assert codes(off, "Init") == [403]
    assert codes(job, "Register", "Init", "Init", *REPORTS) == [408, 0, 0] + [400] * 4
    with dial(recovering.address) as channel:
        assert failure(lambda: next(subscribe(channel, jobId=job))) == "UNKNOWN"
        assert codes(job, "Register", "Register", *REPORTS) == [0] * 6
        first = subscribe(channel, jobId=job)
        first.initial_metadata()
        second = subscribe(channel, jobId=job)
        assert list(first) == []
        beat = next(second)
        assert (describe(beat), beat.jobId) == ("keep-alive []", job)
        recovering.call("cancel", "j")
        assert {own.signalType for own in second} <= {"keep-alive"}
        for method in OUT_OF_SCOPE:
            assert failure(lambda own=method: call(channel, own)) == "UNIMPLEMENTED"
        assert failure(lambda: channel.unary_unary("/Other/Call")(b"")) == "UNIMPLEMENTED"
    assert codes(job, "Register", *REPORTS) == [408] + [400] * 4


def test_the_port_is_off_unless_it_is_asked_for(server):
    assert "Recover" not in server.start().job.stderr
    refusal = server.call("server", "--recover-settle", "1s", code=2).stderr
    assert "--recover-listen" in refusal


def test_early_repeated_and_malformed_reports_change_nothing(recovering):
    manager = recovering.begin("recover,dump")
    malformed = [
        lambda: manager.report("ReportStopComplete"),
        lambda: manager.report("ReportRecoverStatus", strategy="recover"),
        lambda: manager.status("nonsense"),
        lambda: manager.status("downgrade", 201, isolate=["x"]),
        lambda: manager.status("downgrade", 201, isolate=[6]),
        *(lambda rank=rank: manager.fault(0, rank) for rank in (6, -1, "", "1.0", 2**64)),
        *(lambda kind=kind: manager.fault(0, kind=kind) for kind in (3, "")),
    ]
    answers = [manager.stopped, lambda: manager.offer("recover"), lambda: manager.status("recover")]

    def disturb(but=None):
        assert [send() for send in malformed] == [409] * len(malformed)
        assert {send() for send in answers * 2 if send is not but} == {0}

    disturb()
    assert manager.fault() == 0
    with socket.create_connection(recovering.address.split(":"), TIMEOUT_S) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert b"HTTP/1.1" not in stranger.makefile("rb").read()
    init = manager.channel.unary_unary("/Recover/Init")
    assert failure(lambda: init(b"\xff\xff")) == "INTERNAL"
    assert failure(lambda: init(b"\0" * (5 << 20))) == "OUT_OF_RANGE"
    manager.fault(3)
    for answer, expected in zip(
        answers, ["stopTrain", "globalFault", "changeStrategy recover"], strict=True
    ):
        assert manager.hear().startswith(expected)
        disturb(but=answer)
        assert manager.fault(3) == 0
        answer()
    assert recovering.incidents() == [("recover",)]
    recovering.counts(1, 2, 1)
    assert manager.heard.empty()


def test_a_fault_during_a_round_has_the_next_round(recovering):
    manager = recovering.begin("recover")
    manager.fault(3)
    manager.open_round()
    manager.fault(4)
    manager.succeed("recover")
    assert manager.open_round()[0].endswith("ranks=4/1,5/1 pods=2")
    manager.succeed("recover")
    assert recovering.incidents(2) == [("recover",)] * 2
    recovering.counts(1, 2, 2)


@pytest.mark.parametrize("harm", ["hardware", "death"])
def test_so_has_a_fault_of_the_new_pod(recovering, harm):
    manager = recovering.begin("recover", nodes=5)
    manager.fault(3)
    manager.open_round()
    if harm == "hardware":
        recovering.ail(recovering.node(1, run=2))
        assert manager.hear().startswith("preExitProcess")
    else:
        recovering.kill_pod(1, run=2)
        recovering.running("j-a-1", 3)
        manager.fault(3)
    manager.succeed("recover")
    if harm == "hardware":
        manager.fault(3)
    assert manager.open_round()[0].endswith("ranks=2/1,3/1 pods=1")


@pytest.mark.parametrize("first", [0, 2], ids=["master", "worker"])
def test_a_job_that_ends_while_it_is_shrunk_is_complete(recovering, first):
    manager = recovering.begin("elastic-training", nodes=3)
    recovering.ail(recovering.node(1))
    manager.hear()
    manager.fault(2)
    manager.open_round()
    manager.status("downgrade")
    recovering.incidents()
    manager.close()
    # The missing pod would fit into the room that this one leaves.
    recovering.release(f"j-a-{first}")
    recovering.until(lambda: recovering.site.report("j")["pods"][1]["phase"] != "Pending")
    recovering.release()
    assert recovering.wait("j")["phase"] == "Completed"
    recovering.counts(1, 1, 1)


def test_a_task_that_has_done_its_work_does_not_turn_recovery_off(recovering, site):
    tasks = task("a", 2), task("helper", command="true")
    recovering.serve().submit(volcano("j", *tasks, metadata=marks("recover")))
    recovering.until(lambda: "Succeeded" in [pod["phase"] for pod in site.report("j")["pods"]])
    recovering.counts(1, 1)
    manager = recovering.manage(site.report("j")["uid"])
    recovering.kill_pod(1)
    assert manager.open_round()[1].startswith("changeStrategy recover")
    recovering.counts(1, 2)
    manager.status("recover", 499)
    assert recovering.incidents() == [("exit", "recover")]
    recovering.release()
    assert recovering.wait("j")["phase"] == "Completed"


def test_a_later_server_knows_of_open_public_faults_and_when_they_end(recovering, site):
    job = recovering.serve().add("", subHealthyStrategy="hotSwitch", framework="pytorch")
    (free,) = set(site.health()) - {recovering.node(pod) for pod in range(3)}
    recovering.ail(recovering.node(1), SICK)
    parts = [{"nodeName": free, "deviceIds": ids} for ids in ([0, 31], [1])]
    recovering.ail(free, kind="NPU", assertion="once", influence=parts)
    assert list(site.health().values()).count("quarantined") == 2
    recovering.kill()
    recovering.again()
    until(lambda: "quarantined" not in site.health().values(), "the fault to clear itself")
    assert recovering.manage(job).hear() == "hot-switch [hot switch] ranks=2/1,3/1"


def test_a_client_that_connects_again_gets_the_signal_that_it_has_not_answered(recovering):
    manager = recovering.begin("recover")
    manager.fault(3)
    manager.hear()
    manager.stopped()
    signal = manager.hear()
    manager.stream.cancel()
    assert manager.hear() == signal
    manager.offer("recover")
    manager.hear()
    manager.succeed("recover")
    assert (recovering.incidents(), len(set(manager.uuids))) == ([("recover",)], 1)


def test_a_report_that_never_comes_starts_the_job_again(recovering, site):
    manager = recovering.begin("recover", "--recover-timeout", "1s")
    manager.fault(3)
    manager.hear()
    assert manager.hear().startswith(EXIT)
    recovering.counts(2, 2, 2)
    assert recovering.incidents() == [("exit",)]
    assert "has not reported within 1" in site.incident()["hint"]


def test_a_master_that_dies_takes_its_manager_along_and_all_start_again(recovering):
    recovering.begin("recover").close()
    recovering.kill_pod(0)
    assert recovering.incidents() == [("exit",)]
    recovering.running("j-a-1", 2), recovering.running("j-a-2", 2)


def test_public_faults_are_checked_and_each_sender_is_limited(recovering, site):
    recovering.serve("--fault-sender", "ours", "--fault-code", "123456789=PreSeparateNPU", nodes=2)
    first, second = sorted(site.health())
    good = public_fault(first)
    bad = [
        ({**good, "id": "short"}, "id must be"),
        ({**good, "timestamp": 1_800_000_000}, "milliseconds"),
        ({**good, "version": "2.0"}, "version"),
        ({**good, "resource": "theirs"}, "sender"),
        ({**good, "faults": good["faults"] * 101}, "1 to 100"),
        (public_fault(first, "999999999"), "faultCode"),
        (public_fault(first, devices=[0, 0]), "deviceIds"),
        (public_fault(first, devices=[32]), "deviceIds"),
        (public_fault(first, kind="Disk"), "faultType"),
        (public_fault(first, assertion="maybe"), "assertion"),
        (public_fault(first, description="x" * 513), "description"),
        (public_fault(first, faultLocation=[{"key": str(n)} for n in range(11)]), "faultLocation"),
        (public_fault("elsewhere"), "no node"),
    ]
    for request, text in bad:
        reply = recovering.send("SendPublicFault", **request)
        assert (reply.code, text in reply.info) == (409, True), reply.info
    assert set(site.health().values()) == {"healthy"}
    mixed = public_fault(second, "123456789")
    mixed["faults"].insert(0, public_fault(first, "999999999")["faults"][0])
    with dial(recovering.address) as channel:
        send = lambda: call(channel, "SendPublicFault", **{**mixed, "resource": "ours"}).code  # noqa: E731
        assert {send() for _ in range(100)} == {0}
        until(lambda: send() == 410, "the limit")
    assert site.health() == {first: "healthy", second: "suspect"}
    recovering.ail(first, devices=[1], kind="NPU", assertion="once")
    assert site.health()[f"{first}/1"] == "quarantined"
    until(lambda: f"{first}/1" not in site.health(), "the fault to clear itself")


@pytest.mark.parametrize(("kind", "cause"), [("Node", "node"), ("NPU", "device")])
def test_a_public_fault_moves_a_job_that_has_no_manager_and_outlives_the_server(
    recovering, site, kind, cause
):
    recovering.serve(nodes=2)
    gang = task(command=f"exec python {site.script(PLACED)}", resources={"nvidia.com/gpu": "2"})
    recovering.submit(own("j", gang))
    node = recovering.job.marked("node-0-0")
    recovering.reach("j", "Running")
    recovering.ail(node, SICK)
    assert site.health()[node] == "suspect"
    recovering.ail(node, kind=kind, devices=[0, 1])
    assert recovering.job.marked("node-1-0") != node
    assert site.incidents("class", "charged") == [("watch", False), (cause, False)]
    assert "SeparateNPU 220001001 (reported by CCAE" in site.incidents("evidence")[1]
    recovering.kill()
    recovering.again()
    assert "quarantined" in site.health().values()
    recovering.ail(node, kind=kind, assertion="recover")
    until(lambda: "quarantined" not in site.health().values(), "the fault to end")


def test_with_mutual_tls_only_a_client_with_a_certificate_is_heard(recovering, site):
    def certify(name, *signer):
        new = [
            "openssl",
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command = [*new, *files, *signer, *(leaf if signer else [])]
        subprocess.run(command, cwd=site.path, check=True, capture_output=True)
        return [(site / f"{name}.{kind}").read_bytes() for kind in ("key", "crt")]

    refusal = recovering.call(
        "server", "--recover-listen", "127.0.0.1:0", "--recover-tls", ".", code=2
    )
    assert "tls.crt" in refusal.stderr
    (_, root), stranger = certify("ca"), certify("stranger")
    _, client = (certify(name, "-CA", "ca.crt", "-CAkey", "ca.key") for name in ("tls", "client"))
    job = recovering.serve("--recover-tls", ".").add("retry")
    trusting = grpc.ssl_channel_credentials
    for credentials in (None, trusting(root), trusting(root, *stranger)):
        with dial(recovering.address, credentials) as channel:
            assert failure(lambda: call(channel, "HealthCheck")) == "UNAVAILABLE"
    manager = recovering.manage(job, credentials=trusting(root, *client))
    manager.fault(0, kind=0)
    manager.open_round()
    manager.succeed("retry")
    assert recovering.incidents() == [("retry",)]
