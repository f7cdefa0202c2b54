"""Reading jobs back, and output that must never hurt them."""

import contextlib
import json
import os
import pty
import resource
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest
from rig import REMUSTER, TIMEOUT_S, pick

FLOOD = (
    "for _ in range(2000): os.write(1, b'x' * 99_999 + b'\\n')\nprint('the end'); mark('done')\n"
)


def size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.log"))


def test_all_attempts_read_as_one_history_during_and_after_the_run(site):
    site.script("""
        print(f"attempt {ATTEMPT} rank {RANK}")
        ready()
        wait_for(f"go-{ATTEMPT}")
        print("bye", file=sys.stderr)
    """)
    job = site.start("--name", "it's <a> job; --", "--nproc-per-node", 2, "train.py")
    pids = job.ready(2)
    follower = site.spawn(REMUSTER, "logs", "it's <a> job; --", "--follow", "--rank", 1)
    assert follower.stdout.readline() == b"attempt 0 rank 1\n"
    (listed,) = json.loads(site.call("jobs", "--json").stdout)
    assert pick(listed, "name", "phase") == ("it's <a> job; --", "Running")
    os.kill(pids[0], signal.SIGKILL)
    (site / "go-1").touch()
    job.wait()
    assert follower.communicate()[0] in (b"attempt 1 rank 1\nbye\n", b"bye\nattempt 1 rank 1\n")

    history = site.call("logs", listed["uid"][:8]).stdout
    order = [
        "[1] attempt 0 rank 1",
        "remuster: rank 0: killed by SIGKILL",
        "--- attempt 1 ---",
        "[1] attempt 1 rank 1",
    ]
    assert sorted(order, key=history.index) == order
    assert site.call("logs", "--rank", 0, "--attempt", 0).stdout == "attempt 0 rank 0\n"
    records = [
        json.loads(line) for line in site.call("logs", "--json", "--rank", 0).stdout.splitlines()
    ]
    assert (1, 0, "stderr", "bye\n") in [
        pick(r, "attempt", "rank", "stream", "text") for r in records
    ]
    assert "1. rank 0: killed by SIGKILL" in site.call("report").stdout


def test_ranks_do_not_garble_each_others_lines(site):
    job = site.run(
        "--nproc-per-node", 4, site.script("for n in range(2000): print(RANK, 'line', n)")
    )
    assert sorted(job.stdout.splitlines()) == sorted(
        f"{r} line {n}" for r in range(4) for n in range(2000)
    )


def test_binary_output_passes_unchanged(site):
    data = bytes(range(256)) * 4000
    (site / "data").write_bytes(data)
    raw = {"text": False, "errors": None}
    assert site.call("run", "--no-python", "cat", "data", **raw).stdout == data
    assert site.call("logs", "--rank", 0, **raw).stdout == data


def test_a_ranks_control_characters_do_not_reach_the_report(site):
    site.run("--max-restarts", 0, site.script("raise ValueError('\\x1b[2Jgone\\a')"), code=1)
    assert "ValueError: gone\\u{7}" in site.call("report").stdout


def test_on_a_terminal_ranks_have_one_too(site):
    ours, theirs = pty.openpty()
    site.run(
        site.script("mark('terminal', (sys.stdout.isatty(), sys.stderr.isatty())); print('hi')"),
        stdout=theirs,
    )
    assert (site / "terminal").read_text() == "(True, False)"
    assert os.read(ours, 99) == b"hi\r\n"


def is_held_back(pid):
    return "pipe_write" in Path(f"/proc/{pid}/wchan").read_text()


def test_a_flood_waits_for_its_reader_and_grows_neither_the_disk_nor_the_memory(site):
    site.script("ready()\n", FLOOD, "wait_for('go')")
    job = site.start("--log-limit", "1MiB", "train.py", stdout=subprocess.PIPE)
    (rank,) = job.ready()
    job.until(lambda: is_held_back(rank), "the rank to wait for the reader")
    counter = subprocess.Popen(["wc", "-c"], stdin=job.process.stdout, stdout=subprocess.PIPE)
    job.marked("done")
    (agent,) = site.processes("remuster agent")
    status = Path(f"/proc/{agent}/status").read_text()
    peak_kb, code_kb = (int(status.split(key)[1].split()[0]) for key in ("VmHWM:", "RssFile:"))
    assert peak_kb - code_kb < 25_000, "of 200 MB written"
    job.finish()
    assert int(counter.communicate()[0]) == 200_000_000 + len("the end\n")
    assert size(site.home) <= 1 << 20
    history = site.call("logs").stdout
    assert "output was dropped here" in history
    assert "[0] the end\n" in history


def test_a_wait_for_the_reader_is_no_hang(site):
    """A second job measures the time: it hangs for real, with three times the deadline."""
    beat = "pathlib.Path(os.environ['REMUSTER_HEARTBEAT_FILE']).touch()\n"
    site.script(beat, f"ready()\nfor _ in range(200): os.write(1, b'x' * 100_000); {beat}")
    job = site.start("--name", "held", "--hang-timeout", 1, "train.py", stdout=subprocess.PIPE)
    (rank,) = job.ready()
    job.until(lambda: is_held_back(rank), "the rank to wait for the reader")
    hung = site.script(beat, "time.sleep(600)", name="hung.py")
    assert "no progress" in site.run("--hang-timeout", 3, "--max-restarts", 0, hung, code=1).stderr
    assert len(job.process.stdout.read()) == 20_000_000
    job.wait()
    assert site.report("held")["incidents"] == []


def test_the_last_output_waits_for_a_late_reader_until_ctrl_c(site):
    site.script("os.write(1, b'x' * 500_000); ready()")
    for interrupt in (False, True):
        job = site.start("train.py", stdout=subprocess.PIPE)
        job.until(lambda: site.call("jobs").stdout.count("Completed") == len(site.jobs), "its end")
        assert job.process.poll() is None
        if interrupt:
            job.process.send_signal(signal.SIGINT)
            assert job.process.wait(TIMEOUT_S) != 0
        else:
            assert len(job.process.stdout.read()) == 500_000
            job.wait()


def test_a_closed_pipe_does_not_stop_the_job_but_fails_the_command(site):
    reader, writer = os.pipe()
    os.close(reader)
    site.script("print('one'); ATTEMPT or die(); print('two', file=sys.stderr)")
    site.run("train.py", stdout=writer, stderr=writer, code=1)
    assert site.call("logs", "--rank", 0).stdout.split().count("one") == 2
    assert site.call("logs", capture_output=False, stdout=writer).returncode == 0


def test_output_that_cannot_be_written_fails_the_command_after_training(site):
    site.script("print('a result'); mark('done')")
    with open("/dev/full", "wb") as full:
        job = site.run("train.py", stdout=full, code=1)
    assert "cannot write to standard output: No space left" in job.stderr
    assert (site / "done").exists()
    assert site.call("logs", "--rank", 0).stdout == "a result\n"


def test_a_full_disk_stops_neither_training_nor_recovery(site):
    site.script("ready(); wait_for(f'go-{ATTEMPT}'); print('x' * 400_000); ATTEMPT or die()")
    padding = ["y" * 100_000] * 4
    job = site.start("train.py", *padding, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.ready()
    # With this limit, writes to the log and the padded database fail as they do on a full disk. A rank's page,
    # which is in memory, still fits.
    own = site.processes("remuster ")
    for pid in own:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
    (site / "go-0").touch()
    job.ready(attempt=1)
    for pid in site.processes():
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    (site / "go-1").touch()
    stdout, stderr = job.process.communicate()
    assert (job.process.returncode, stdout.count(b"x")) == (0, 2 * 400_000)
    assert b"WARNING: the job's history cannot be recorded" in stderr
    assert b"WARNING: logs cannot be written" in stderr
    assert site.incident()["evidence"] == "killed by SIGKILL"
    assert "could not be written here" in site.call("logs").stdout


def test_the_oldest_logs_give_way_and_the_history_stays(site):
    for name in ("first", "second", "third"):
        site.run(
            "--name",
            name,
            "--home-log-limit",
            "250kB",
            "--no-python",
            "head",
            "-c",
            100_000,
            "/dev/zero",
        )
    assert size(site.home) <= 250_000
    assert "logs were deleted" in site.call("logs", "first").stderr
    assert len(site.call("logs", "second", "--rank", 0).stdout) == 100_000
    assert site.report("first")["phase"] == "Completed"


def test_secrets_in_the_environment_are_not_stored(site):
    env = {"HF_TOKEN": "hf_0123456789", "UNREMARKABLE": "not-printed-4242"}
    site.script("print(os.environ['HF_TOKEN']); raise ValueError(sys.argv[1])")
    job = site.run("train.py", "--token=hf_0123456789", env=env, code=1)
    assert "hf_0123456789" in job.stdout
    stored = b"".join(path.read_bytes() for path in site.home.rglob("*") if path.is_file())
    assert b"--token=[redacted]" in stored
    assert not [value for value in env.values() if value.encode() in stored]
    assert site.home.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("shared", "journal"), [(False, "wal"), (True, "delete")])
def test_a_home_that_hosts_share_does_without_wal(site, shared, journal):
    site.run("--no-python", "true")
    if shared:
        (site.home / "shared-home").touch()
    for job in [site.start("--no-python", "true") for _ in range(8)]:
        job.wait()
    with contextlib.closing(sqlite3.connect(site.home / "remuster.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == (journal,)
    assert site.call("jobs").stdout.count("Completed") == 9


def test_v_shows_why_a_job_was_restarted_and_is_silent_otherwise(site):
    script = ["--no-python", "sh", "-c", "[ -e again ] || { touch again; kill -9 $$; }"]
    quiet = site.call("run", *script).stderr
    (site / "again").unlink()
    lines = site.call("run", "-v", *script).stderr.splitlines()
    decisions = ["opened an incident", "asked the budget", "closed an incident"]
    assert [sum(decision in line for line in lines) for decision in decisions] == [1, 1, 1]
    assert "INFO" not in quiet
    assert not any("DEBUG" in line for line in lines)


def test_the_log_variable_picks_crates_and_refuses_what_is_no_level(site):
    run = ["run", "--no-python", "true"]
    log = site.call(*run, env={"REMUSTER_LOG": "warn,remuster_core=debug"}).stderr
    assert "DEBUG remuster_core::" in log
    refused = site.call(*run, env={"REMUSTER_LOG": "loud"})
    assert (refused.returncode, "no log level" in refused.stderr) == (2, True)
