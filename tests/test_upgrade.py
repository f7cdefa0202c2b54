"""A home of each released format opens whole, and commands say of it what they said then."""

import contextlib
import json
import shutil
import sqlite3

import pytest
from rig import ROOT

STORED = ROOT / "tests/fixtures/home-1"


@pytest.fixture(autouse=True)
def _home(site):
    shutil.copytree(STORED / "jobs", site.home / "jobs")
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database:
        database.executescript((STORED / "remuster.sql").read_text())


def documents(command, text):
    return [json.loads(part) for part in (text.splitlines() if "logs" in command else [text])]


def without_new_fields(now, then):
    if isinstance(then, dict):
        return {key: without_new_fields(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_new_fields(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_records_and_logs_read_as_they_did(site):
    for command, text in json.loads((STORED / "answers.json").read_text()).items():
        then = documents(command, text)
        now = documents(command, site.call(*command.split(), "--json").stdout)
        assert without_new_fields(now, then) == then, command


def test_jobs_that_had_not_ended_go_on(server):
    server.start("--node-resources", "cpu=2")
    server.call("resume", "suspended")
    for name in ("waiting", "suspended"):
        server.wait(name)
        assert [line.split()[-1] for line in server.call("logs", name).stdout.splitlines()] == [
            name
        ] * 2
