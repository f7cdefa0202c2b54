"""A home of each released format opens whole, and commands say of it what they said then."""

import contextlib
import json
import sqlite3

import pytest
from rig import STORED, pick
from service_rig import Client


def documents(command, text):
    return [json.loads(part) for part in (text.splitlines() if "logs" in command else [text])]


def without_new_fields(now, then):
    if isinstance(then, dict):
        return {key: without_new_fields(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_new_fields(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("home", ["home-1", "tasks-1", "live-1", "running-1", "running-2"])
def test_records_and_logs_read_as_they_did(site, home):
    site.restore(home)
    for command, text in json.loads((STORED / home / "answers.json").read_text()).items():
        then = documents(command, text)
        now = documents(command, site.call(*command.split(), "--json").stdout)
        assert without_new_fields(now, then) == then, command


def test_jobs_that_had_not_ended_go_on(server):
    server.site.restore("home-1")
    server.start("--node-resources", "cpu=2")
    server.call("resume", "suspended")
    for name in ("waiting", "suspended"):
        server.wait(name)
        assert [line.split()[-1] for line in server.call("logs", name).stdout.splitlines()] == [
            name
        ] * 2


def test_a_service_and_a_round_go_on_after_their_pods_have_gone(recovering, site):
    site.restore("live-1")
    recovering.serve(nodes=2)
    try:
        recovering.until(lambda: site.report("s")["incident_count"] > 1, "the loss to be seen")
        recovering.until(lambda: site.report("s")["service"]["state"] == "healthy")
        assert Client("127.0.0.1", 11990).ask("/none").status in (404, 501)
        manager = recovering.manage(site.report("j")["uid"])
        assert recovering.incidents() == [("exit",)]
        manager.fault(1)
        assert manager.open_round()[1].startswith("changeStrategy recover")
    finally:
        # Their pods do not run in the test's directory.
        for name in "sj":
            recovering.call("cancel", name)
            recovering.wait(name, code=1)


def test_a_batch_goes_on_with_the_tasks_that_had_not_succeeded(site):
    site.restore("tasks-1")
    site.finish_stored("failed", "exit 111")
    assert site.lines("ran") == ["2"]


@pytest.mark.parametrize("home", ["running-1", "running-2"])
def test_a_gang_keeps_its_history_and_finished_pods_do_not_run_again(server, home):
    server.site.restore(home)
    before = {name: server.site.report(name) for name in ("gang", "pods")}
    server.start("--local-nodes", 2, "--node-resources", "cpu=4", env={"FINISH": "1"})
    gang = server.wait("gang")
    assert gang["incidents"][0] == before["gang"]["incidents"][0]
    assert pick(gang, "attempts", "retries_used") == (3, 1)
    assert server.wait("pods")["pods"][:2] == before["pods"]["pods"][:2]


def test_the_earlier_version_can_open_the_home_until_its_last_job_has_ended(site):
    def version():
        with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    site.restore("running-1")
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database, database:
        database.execute("UPDATE jobs SET served = 0 WHERE name = 'gang'")
    assert (len(site.report("pods")["pods"]), version()) == (3, 1)
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database, database:
        database.execute("UPDATE jobs SET state = NULL WHERE name = 'gang'")
    assert (len(site.report("pods")["pods"]), version()) == (3, 3)
