"""What must not get out: a job file's secrets, a job's output, and another tenant's queue."""

import json
import signal

import pytest
from rig import signal_all, until
from server_rig import HOLD, own, queues, task, volcano

TOKEN, PASSWORD, KEY = 'hf_"quoted\\token', "url-password-1", "sk-key-in-a-flag"
# No JSON escape or quoting changes these parts of them.
TRACES = [b"quoted", PASSWORD.encode(), KEY.encode()]
PRIVATE = "Patient7Data"
RAISE = "raise type('Patient' + '7Data', (Exception,), {})('Patient' + '7Data: %s')"


def secretive(kind, name, **spec):
    """It prints its secrets, and writes them to `NAME.got`."""
    script = f'printf "%s\\n" "$HF_TOKEN" "$@" | tee $REMUSTER_JOB.got; {HOLD}'
    words = ["sh", "-c", script, "sh", f"pg://bob:{PASSWORD}@db/x", "--api-key", KEY, TOKEN]
    container = {"command": words, "env": [{"name": "HF_TOKEN", "value": TOKEN}]}
    return kind(name, task(container=container, resources={"cpu": 1}), **spec)


def holders(site):
    return set(site.holders(*(trace.decode() for trace in TRACES)))


@pytest.mark.parametrize("kind", [volcano, own])
def test_a_job_files_secrets_reach_its_pods_and_leave_the_home_with_it(server, site, kind):
    server.with_nodes(1, "cpu=1").submit(secretive(kind, "a"), secretive(kind, "b"))
    server.running("a-a-0")
    assert site.report("a")["command"][4:] == [
        "pg://bob:[redacted]@db/x",
        "--api-key",
        "[redacted]",
        "[redacted]",
    ]
    server.kill()
    assert holders(site) == {"secrets"}
    server.again().release()
    server.wait("b")
    assert site.lines("b.got") == [TOKEN, f"pg://bob:{PASSWORD}@db/x", "--api-key", KEY, TOKEN]
    assert server.call("logs", "b").stdout.count("[redacted]") == 4
    server.until(lambda: not list(site.home.glob("jobs/*/secrets")))
    server.kill()
    assert holders(site) == set()


def test_a_suspended_job_keeps_its_secrets_until_it_is_cancelled(server, site):
    server.start().submit(secretive(volcano, "a"))
    server.running("a-a-0")
    server.call("suspend", "a")
    server.reach("a", "Aborted")
    assert holders(site) == {"secrets"}
    server.call("cancel", "a")
    server.until(lambda: not list(site.home.glob("jobs/*/secrets")))
    assert holders(site) == set()


def test_a_foreground_job_never_stores_its_secrets_or_those_that_it_inherits(site):
    job = secretive(own, "a")
    job["spec"]["tasks"][0]["template"]["spec"]["containers"][0]["command"] += ["quoted-in-env"]
    run = site.start(site.write("a.json", json.dumps(job)), env={"WANDB_API_KEY": "quoted-in-env"})
    run.until(lambda: site.lines("a-a-0.runs"))
    run.process.send_signal(signal.SIGKILL)
    run.process.wait()
    assert site.report("a")["command"][-1] == "[redacted]"
    assert holders(site) == set()


def test_the_secrets_of_probes_and_restart_arguments_stay_out_of_logs_and_incidents(site):
    script = 'echo "$@" >&2; [ $# = 2 ] || kill -9 $$'
    recovery = {"restartArgs": ["--api-key", KEY]}
    job = own("a", task(container={"command": ["sh", "-c", script, "sh"]}), recovery=recovery)
    site.run(site.write("a.json", json.dumps(job)))
    assert "--api-key [redacted]" in site.call("logs", "a").stdout
    job["spec"]["recovery"] = {"probes": [f"false --token {KEY}"]}
    run = site.start(site.write("a.json", json.dumps(job)))
    run.until(lambda: "false --token [redacted]" in json.dumps(site.report("a")))
    assert holders(site) == set()


def test_the_next_job_removes_the_secrets_of_one_that_was_killed_whole(site):
    job = site.start("--restart-args", f"--api-key {KEY}", site.script("ready(); wait_for('go')"))
    job.ready()
    doomed = site.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(doomed, number)
    job.process.wait()
    until(lambda: not site.processes())
    assert holders(site) == {"secrets"}
    site.run("--no-python", "true")
    assert holders(site) == set()


def failing(text):
    return task(container={"command": ["python", "-c", RAISE % text]})


def test_whoever_may_not_read_a_jobs_output_sees_none_of_it(server, site, receiver):
    server.start("--local-nodes", 2, "--webhook", receiver.url)
    other = server.call("token", "create", "--user", "other").stdout.strip()
    events = server.open("/v1/events", token=other)
    on_failure = lambda action: [{"event": "PodFailed", "action": action}]  # noqa: E731
    jobs = [
        own("gang", failing("")),
        volcano("plain", failing("")),
        volcano("aborted", failing(""), policies=on_failure("AbortJob")),
        volcano("ended", failing(""), policies=on_failure("TerminateJob")),
        own("device", failing("uncorrectable ECC error encountered"), maxRetry=1),
    ]
    names = [job["metadata"]["name"] for job in jobs]
    server.submit(*jobs)
    for name in names[:-1]:
        server.wait(name, code=1)
    server.until(lambda: site.report("device")["incidents"])
    site.call("cancel", "device")
    server.wait("device", code=1)
    server.until(lambda: receiver.types().count("ended") == len(names))

    pages = ["jobs", "nodes", "nodes?node=n0", "nodes?node=n1", "queues", "services"]
    paths = ["/v1/jobs", "/v1/nodes", "/v1/queues", "/metrics"]
    paths += [f"/dashboard/{page}" for page in pages]
    for name in names:
        paths += [f"/v1/jobs/{name}", f"/v1/jobs/{name}/explain", f"/dashboard/jobs/{name}"]
        assert PRIVATE in str(server.ask(f"/v1/jobs/{name}")[1]["incidents"][0]["evidence"])
        assert PRIVATE in server.ask(f"/dashboard/jobs/{name}")[1]
        assert server.ask(f"/v1/jobs/{name}/logs", token=other)[0] == 403
    answers = {path: server.ask(path, token=other) for path in paths}
    assert {status for status, _ in answers.values()} == {200}
    answers["cancel"] = server.ask("/v1/jobs/ended/cancel", b"", other)
    answers["webhook"] = receiver.messages
    for name in names:
        answers[f"{name}.html"] = server.call("report", name, "--html", "--no-output").stdout
    server.submit(volcano("last"))
    answers["events"] = []
    for line in events:
        answers["events"].append(line)
        if b'"last"' in line:
            break
    assert [where for where, answer in answers.items() if PRIVATE in str(answer)] == []

    assert PRIVATE in server.ask("/v1/jobs/ended/explain")[1]["cause"]
    assert PRIVATE in str(server.ask("/v1/jobs"))
    assert "device: uncorrectable ECC error encountered" in str(answers["/v1/nodes"])
    assert answers["/v1/jobs/plain"][1]["incidents"][0]["evidence"] == "exited with code 1"
    assert b"exited with code 1" in b"".join(answers["events"])


@pytest.mark.parametrize(
    ("rule", "labels", "queue"),
    [
        ({"value": "namespace"}, {"Namespace": "big", "namespace": "big"}, "root.small"),
        ({"value": "namespace.parentqueue"}, {"namespace.parentqueue": "big"}, "root.default"),
        ({"value": "team"}, {"team": "big"}, "root.big"),
    ],
)
def test_no_label_passes_for_the_namespace(server, rule, labels, queue):
    leaves = [{"name": name} for name in ("small", "big", "default")]
    server.site.write("q.yaml", queues(*leaves, placementrules=[{"name": "tag", **rule}]))
    server.start("--queues", "q.yaml")
    server.submit(volcano("a", metadata={"namespace": "small", "labels": labels}))
    assert server.site.report("a")["queue"] == queue


def test_no_label_leads_out_of_the_parent_that_a_rule_gives(server):
    parent = {"name": "tag", "value": "namespace"}
    rules = [{"name": "tag", "value": "team", "parent": parent}]
    tenants = [{"name": name, "queues": [{"name": "x"}]} for name in ("small", "big")]
    server.site.write("q.yaml", queues(*tenants, placementrules=rules))
    server.start("--queues", "q.yaml")
    for name, team, code in (("a", "x", 0), ("b", "root.small.x", 0), ("c", "root.big.x", 2)):
        job = volcano(name, metadata={"namespace": "small", "labels": {"team": team}})
        server.submit(job, code=code)
    assert [job["queue"] for job in server.read("jobs")] == ["root.small.x"] * 2


def test_a_secret_among_a_scripts_arguments_is_neither_stored_nor_logged(site):
    script = 'echo "error: bad arguments: $*" >&2; exit 1'
    command = ["--no-python", "sh", "-c", script, "sh", "--api-key", KEY]
    result = site.call("run", "-vv", "--max-restarts", 0, *command)
    assert site.report()["command"][-2:] == ["--api-key", "[redacted]"]
    assert "--api-key [redacted]" in site.call("logs").stdout
    assert holders(site) == set()
    # Only the script's own line has it.
    assert result.stderr.count(KEY) == 1


def test_no_part_of_a_secret_shows_where_a_long_error_is_cut(site):
    script = "raise ValueError((os.environ['HF_TOKEN'] + ' ') * 2000 + 'is wrong')"
    site.run("--max-restarts", 0, site.script(script), code=1, env={"HF_TOKEN": "QZ" * 23})
    incident = json.dumps(site.incident())
    assert ("is wrong" in incident, "QZ" in incident, "ZQ" in incident) == (True, False, False)
