import base64
import json
import ssl
import subprocess

import pytest
from receiver import Receiver
from rig import need, pick
from server_rig import own, task

CRASH_ONCE = """\
if ATTEMPT == 0:
    print("private output", file=sys.stderr)
    raise OSError("<!channel> & co")
"""
SLOW_TO_RETURN = """\
ATTEMPT and wait_for("go")
while True:
    pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"]).touch()
    time.sleep(0.5)
    ready()
"""


def test_a_run_announces_its_incident_and_its_end_before_it_exits(site, receiver):
    url = receiver.url.replace("://", "://me:p%40ss@")
    site.run("--name", "j", "--webhook", url, site.script(CRASH_ONCE))
    incident, *_, ended = receiver.messages
    assert incident["text"].startswith("j, incident 1: rank 0: OSError: &lt;!channel&gt; &amp; co")
    report = site.report()
    assert pick(incident, "type", "name", "uid") == ("incident", "j", report["uid"])
    assert pick(incident["incident"], "kind", "action", "detail") == ("exit", "restart", None)
    assert pick(ended, "type", "phase", "goodput") == ("ended", "Completed", report["goodput"])
    assert ended["text"].startswith("j completed after")
    path, headers, _ = receiver.requests[0]
    assert path == "/hook/s3cret"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "private" not in json.dumps(receiver.messages)


def test_a_slow_recovery_is_announced_when_it_begins_and_when_it_is_over(site, receiver):
    script = site.script(SLOW_TO_RETURN)
    job = site.start(script, env={"REMUSTER_WEBHOOK": receiver.url})
    job.ready()
    site.inject("kill", "--rank", 0)
    job.until(lambda: receiver.messages)
    assert receiver.messages[0]["incident"]["downtime_ms"] is None
    (site / "go").touch()
    job.until(lambda: receiver.types() == ["incident", "recovered"])
    assert receiver.messages[1]["incident"]["downtime_ms"] == site.incident()["downtime_ms"]


def test_a_busy_receiver_gets_the_same_message_again(server, receiver):
    receiver.statuses = [503, 429]
    server.start("--webhook", receiver.url).submit(own("j", task(command="true")))
    server.until(lambda: "takes messages again" in server.job.stderr)
    assert [message for *_, message in receiver.requests] == receiver.messages * 3
    assert "503 Service Unavailable" in server.job.stderr
    assert "s3cret" not in server.job.stderr


def test_a_refused_message_is_dropped_and_counted_in_the_next(server, receiver):
    receiver.statuses = [404]
    server.start(env={"REMUSTER_WEBHOOK": receiver.url})
    for name in "ab":
        server.submit(own(name, task(command='[ -z "$REMUSTER_WEBHOOK" ]')))
        server.wait(name)
    server.until(lambda: receiver.messages)
    assert [pick(message, "name", "omitted") for message in receiver.messages] == [("b", 1)]


def test_a_receiver_that_never_answers_holds_up_neither_recovery_nor_the_exit(site, receiver):
    receiver.answering.clear()
    job = site.run("--webhook", receiver.url, site.script(CRASH_ONCE))
    assert "has not taken the last messages" in job.stderr
    assert site.report()["phase"] == "Completed"


def test_a_batch_of_failures_is_no_flood_and_a_resumed_one_repeats_nothing(site, receiver):
    tasks = [f"[ -e go ] # {number}" for number in range(30)]
    site.batch(tasks, "-k", "--webhook", receiver.url).wait(1)
    assert receiver.types() == ["incident"] * 20 + ["ended"]
    assert sum(message["omitted"] for message in receiver.messages) == 10
    (site / "go").touch()
    site.batch(tasks, "--webhook", receiver.url).wait()
    assert [pick(own, "type", "phase") for own in receiver.messages[21:]] == [
        ("ended", "Completed")
    ]


def test_a_job_file_in_the_foreground_is_announced(site, receiver):
    site.write("job.yaml", json.dumps(own("j", task(command="exit 3"), maxRetry=1)))
    site.run("--webhook", receiver.url, "job.yaml", code=1)
    assert (receiver.types()[0], receiver.messages[-1]["phase"]) == ("incident", "Failed")


def test_https_is_used_only_with_a_certificate_that_is_trusted(site):
    def certificate(name):
        key, own = site / f"{name}.key", site / f"{name}.pem"
        make = f"req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout {key} -out {own}"
        more = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run([need("openssl"), *make.split(), *more.split()], check=True)
        return own, key

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate("right"))
    certificate("wrong")
    with Receiver(tls) as receiver:
        flags = ["--webhook", receiver.url, site.script()]
        job = site.run(*flags, env={"SSL_CERT_FILE": "wrong.pem", "SSL_CERT_DIR": ""})
        assert "certificate" in job.stderr
        assert receiver.requests == []
        site.run(*flags, env={"SSL_CERT_FILE": "right.pem", "SSL_CERT_DIR": ""})
        assert receiver.types() == ["ended"]


@pytest.mark.parametrize("url", ["127.0.0.1/s3cret", "ftp://127.0.0.1/s3cret", "http:///s3cret"])
def test_a_bad_url_is_refused_without_being_repeated(site, url):
    for command in (["run", "--webhook", url, site.script()], ["server", "--webhook", url]):
        result = site.call(*command)
        assert (result.returncode, "s3cret" in result.stderr) == (2, False)
        assert "not an http:// or https:// URL" in result.stderr
    assert not (site.home / "remuster.db").exists()
