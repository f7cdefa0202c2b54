"""A damaged database: who names it, and what `doctor --repair` saves."""

import contextlib
import json
import os
import signal
import sqlite3

import pytest
from server_rig import HOLD, task, volcano

PAGE = 4096


def query(site, statement):
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database, database:
        return database.execute(statement).fetchall()


def root(site, name):
    return query(site, f"SELECT rootpage FROM sqlite_schema WHERE name = '{name}'")[0][0]


def erase(site, *pages):
    query(site, "PRAGMA wal_checkpoint(truncate)")
    with open(site.home / "remuster.db", "r+b") as file:
        for page in pages:
            file.seek((page - 1) * PAGE)
            file.write(bytes(PAGE))


def home_check(site):
    checks = json.loads(site.call("doctor", "--backend", "kubernetes", "--json").stdout)["checks"]
    return next(check for check in checks if check["name"] == "home")


@pytest.fixture
def history(server, site):
    """Enough failed jobs that their tables have several pages."""
    jobs = [volcano(f"j{n}", task(command=f"seq {n} 20 >&2; exit 3")) for n in range(20)]
    server.start().submit(*jobs)
    server.until(lambda: all(job["ended_at_ms"] for job in server.ask("/v1/jobs")[1]))
    reports = [server.ask(f"/v1/jobs/j{n}")[1] for n in range(20)]
    server.kill(signal.SIGTERM)
    return reports


def pages_with(site, *texts):
    query(site, "PRAGMA wal_checkpoint(truncate)")
    content = (site.home / "remuster.db").read_bytes()
    return [content.index(text.encode()) // PAGE + 1 for text in texts]


def erase_indexes(site):
    names = ["sqlite_autoindex_jobs_1", "live_jobs", "jobs_by_name"]
    erase(site, *(root(site, name) for name in names))


def erase_two_leaves(site):
    erase(site, *pages_with(site, '{"name":"j4",', '{"name":"j15",'))


def cut_off_the_end(site):
    query(site, "PRAGMA wal_checkpoint(truncate)")
    os.truncate(site.home / "remuster.db", (site.home / "remuster.db").stat().st_size - PAGE)


@pytest.mark.parametrize(
    ("damage", "least"), [(erase_indexes, 20), (erase_two_leaves, 8), (cut_off_the_end, 10)]
)
def test_damage_is_named_and_a_repair_keeps_what_is_whole(server, site, history, damage, least):
    damage(site)
    check = home_check(site)
    assert (check["status"], "is damaged" in check["finding"]) == ("error", True)
    assert "remuster doctor --repair" in check["hint"]
    damaged = (site.home / "remuster.db").read_bytes()

    said = server.call("doctor", "--repair").stdout
    (original,) = site.home.glob("remuster.db.damaged-*[0-9]")
    assert original.read_bytes() == damaged
    repaired = [site.report(job["name"]) for job in server.read("jobs")]
    assert f"has {len(repaired)} jobs" in said
    assert sum(report in history for report in repaired) >= least
    assert "j10" in [report["name"] for report in repaired]
    assert "needs no repair" in server.call("doctor", "--repair").stdout
    site.run("--no-python", "true")


def test_jobs_run_on_through_a_repair_which_waits_for_their_server(server, site):
    secret = {"env": [{"name": "HF_TOKEN", "value": "hf_12345678"}]}
    queued = task(command="echo $HF_TOKEN > got", resources={"cpu": 1}, container=secret)
    held = task(command=HOLD, resources={"cpu": 1})
    server.with_nodes(1, "cpu=1").submit(
        volcano("a", held), volcano("b", queued), volcano("c", held)
    )
    server.running("a-a-0")
    tokens = [server.call("token", "create", "--user", user).stdout.strip() for user in "xy"]
    revoked = next(token for token in server.read("token", "list") if token["user"] == "y")
    server.call("token", "revoke", revoked["id"])
    query(site, "UPDATE jobs SET state = 'garbled' WHERE name = 'c'")
    assert "stop the server" in server.call("doctor", "--repair", code=1).stdout
    server.kill()
    assert "is damaged" in server.call("server", code=2).stderr

    assert "c cannot go on" in server.call("doctor", "--repair").stdout
    server.again().release()
    assert [server.wait(name)["incidents"] for name in "ab"] == [[], []]
    assert (len(server.runs("a-a-0")), site.lines("got")) == (1, ["hf_12345678"])
    assert site.report("c")["phase"] == "Failed"
    assert [server.ask("/v1/jobs", token=token)[0] for token in tokens] == [200, 401]


@pytest.mark.parametrize("is_header", [True, False])
def test_a_repair_says_which_jobs_it_has_lost(server, site, is_header):
    site.run("--no-python", "echo", "kept")
    uid = site.report()["uid"]
    erase(site, 1 if is_header else root(site, "jobs"))
    for command in (("run", "--no-python", "true"), ("jobs",), ("report", uid)):
        assert "remuster doctor --repair" in server.call(*command, code=2).stderr
    assert "no record is left of 1 job" in server.call("doctor", "--repair").stdout
    assert (site.home / "jobs" / uid / "logs").is_dir()
    site.run("--no-python", "true")


def test_a_database_that_has_been_cut_to_nothing_is_named_and_replaced(site):
    site.call("batch", "-", input="true")
    query(site, "PRAGMA wal_checkpoint(truncate)")
    os.truncate(site.home / "remuster.db", 0)
    assert "it is empty, although the home has jobs" in json.dumps(home_check(site))
    assert "no record is left of 1 job" in site.call("doctor", "--repair").stdout
    assert "is empty" not in json.dumps(home_check(site))
