"""Faults, their diagnosis, and the retry budget."""

import os
import signal

import pytest
from rig import DDP, ROOT, SEIZE, TRACEABLE, has_learned, pick, state


def test_an_unmodified_script_survives_a_kill_and_a_freeze(site):
    example = ROOT / "examples/train.py"
    job = site.start("--name", "words", "--nproc-per-node", 2, "--hang-timeout", "3s", example)
    for after, rank, fault in (("step 99", 1, signal.SIGKILL), ("step 199", 0, signal.SIGSTOP)):
        job.until(lambda after=after: after in job.stdout)
        os.kill(site.report()["ranks"][rank]["pid"], fault)
    job.wait()

    assert has_learned(job)
    report = site.report("words")
    assert pick(report, "phase", "attempts", "retries_used") == ("Completed", 3, 2)
    fields = ("kind", "class", "rank", "victims", "action", "charged")
    assert [pick(incident, *fields) for incident in report["incidents"]] == [
        ("signal", "transient", 1, [0], "restart", True),
        ("hang", "transient", 0, [1], "restart", True),
    ]
    assert report["incidents"][1]["downtime_ms"] >= 3000
    assert all(0 <= incident["steps_lost"] <= 100 for incident in report["incidents"])
    assert site.starts() == ["cold", "warm", "warm"]
    assert not site.processes()


def test_the_culprit_is_named_with_its_traceback_though_its_victims_exit_first(site):
    site.script(
        DDP,
        """
        def load_batch():
            raise ValueError("batch 7 is empty")
        step()
        if RANK == 1:
            try:
                load_batch()
            finally:
                import atexit
                atexit.register(lambda: (dist.destroy_process_group(), os.closerange(3, 999), time.sleep(600)))
        step()
        """,
    )
    job = site.run("--nproc-per-node", 2, "--max-restarts", 0, "train.py", code=1)
    incident = site.incident()
    assert pick(incident, "kind", "class", "rank", "victims") == ("exit", "user", 1, [0])
    assert incident["evidence"] == "ValueError: batch 7 is empty"
    summary = job.stderr.rpartition("remuster: ")[2]
    assert "rank 1: ValueError: batch 7 is empty" in summary
    assert "in load_batch" in summary
    assert len(summary.splitlines()) < 25


def test_a_rank_that_leaves_its_peers_is_no_success(site):
    site.script(DDP, "step()\nos._exit(0) if RANK == 1 else step()")
    site.run("--nproc-per-node", 2, "--max-restarts", 0, "train.py", code=1)
    assert pick(site.incident(), "rank", "evidence") == (
        1,
        "exited with code 0 while its peers still needed it",
    )


@pytest.mark.parametrize(
    ("ending", "evidence"),
    [
        ("logging.exception('handled', exc_info=error); os.abort()", "killed by SIGABRT"),
        ("sys.excepthook = lambda *_: print('oh dear'); raise error", "KeyError: 'shard'"),
        (
            "threading.Thread(target=time.sleep, args=(600,)).start(); raise error",
            "did not exit after KeyError: 'shard'",
        ),
    ],
)
def test_the_evidence_is_the_error_that_ended_the_script(site, ending, evidence):
    site.script(f"""
        import logging, threading
        pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"]).touch()
        RANK and sys.exit()
        time.sleep(0.3)
        try:
            raise KeyError("shard")
        except KeyError as error:
            {ending}
    """)
    site.run("--nproc-per-node", 2, "--max-restarts", 0, "--hang-timeout", "2s", "train.py", code=1)
    assert site.incident()["evidence"] == evidence


def test_a_crash_shows_where_it_happened(site):
    site.script("""
        import ctypes
        def bad_kernel():
            ctypes.string_at(0)
        bad_kernel()
    """)
    site.run("--max-restarts", 0, "train.py", code=1)
    assert site.incident()["evidence"] == "killed by SIGSEGV"
    assert "in bad_kernel" in site.incident()["detail"]


@pytest.mark.parametrize(
    ("flags", "fault", "attempts"),
    [
        ([], "die()", 4),
        ([], "sys.exit(3)", 4),
        ([], "import no_such_module", 2),
        (["--max-restarts", 0], "die()", 1),
        (["--max-restarts", 3], "import no_such_module", 4),
    ],
)
def test_the_budget(site, flags, fault, attempts):
    job = site.run(*flags, site.script(f"print('started')\n{fault}"), code=1)
    assert job.stdout.count("started") == attempts
    assert pick(site.report(), "phase", "attempts", "retries_used") == (
        "Failed",
        attempts,
        attempts - 1,
    )


def test_sustained_progress_refills_the_default_budget(site):
    site.script("""
        for _ in range(30):
            pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"]).touch()
            time.sleep(0.02)
        ATTEMPT < 5 and die()
    """)
    site.run("--refill-after", "100ms", "train.py")
    assert site.report()["retries_used"] == 5


def test_a_crash_loop_backs_off_after_its_first_restart(site):
    site.run("--no-python", "false", code=1)
    notices = [line for line in site.call("logs").stdout.splitlines() if "restarting" in line]
    assert [line.split("restarting")[1].split("(")[0].strip() for line in notices] == [
        "",
        "in 250 ms",
        "in 500 ms",
    ]
    attempts = site.report()["attempt_history"]
    assert attempts[3]["started_at_ms"] - attempts[2]["ended_at_ms"] >= 500


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_site_can_override_the_signature_table(site, encoding):
    rows = "signatures:\r\n  - regex: out of m.mory\r\n    class: transient\r\n    hint: it is the café's GPU\r\n"
    site.script("raise RuntimeError('CUDA out of memory')")
    site.run("--max-restarts", 0, "train.py", code=1)
    assert site.incident()["class"] == "user"
    (site.home / "signatures.yaml").write_bytes(rows.encode(encoding))
    site.run("--max-restarts", 0, "train.py", code=1)
    assert pick(site.incident(), "class", "hint") == ("transient", "it is the café's GPU")


@pytest.fixture
def small_cgroup(memory_cgroup):
    return memory_cgroup("100M")


@pytest.mark.parametrize(
    "namespace", [[], ["unshare", "--pid", "--fork", "--mount-proc"]], ids=["host", "container"]
)
def test_a_kill_for_memory_is_told_from_a_plain_kill(small_cgroup, site, namespace):
    if namespace and site.call(*namespace[1:], "true", program=namespace[0]).returncode:
        pytest.skip("cannot make a pid namespace")
    site.script("""
        hoard = []
        while ATTEMPT == 0:
            hoard.append(b"x" * 10_000_000)
        ATTEMPT == 1 and die()
    """)
    enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', small_cgroup / "cgroup.procs", *namespace]
    site.run("train.py", prefix=enter)
    memory, plain = site.report()["incidents"]
    assert pick(memory, "kind", "class") == ("oom", "user")
    assert "oom_kill rose" in memory["evidence"] or "Killed process" in memory["evidence"]
    assert pick(plain, "kind", "evidence") == ("signal", "killed by SIGKILL")


def test_old_trainers_under_a_shell_are_gone_before_new_ones_start(site):
    site.script("""
        if ATTEMPT == 0:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), mark("saved"), sys.exit()))
            ready()
            time.sleep(600)
        assert os.path.exists("saved")
        for rank in range(2):
            assert not os.path.exists("/proc/" + open(f"ready-0-{rank}").read())
    """)
    job = site.start(
        "--nproc-per-node",
        2,
        "--max-restarts",
        1,
        "--no-python",
        "sh",
        "-c",
        "python train.py || exit",
    )
    os.kill(job.ready(2)[0], signal.SIGKILL)
    job.wait()
    assert site.incident()["evidence"] == "exited with code 137 (SIGKILL)"


def test_a_rank_that_cannot_be_reaped_ends_the_job_and_is_reported(site):
    # The kernel tells only the tracer of a traced process's death, and this one never listens.
    site.script(TRACEABLE, "ready(); time.sleep(600)")
    job = site.start(
        "--nproc-per-node", 2, "--shutdown-timeout", "100ms", "--kill-timeout", "500ms", "train.py"
    )
    other, stuck = job.ready(2)
    site.trace(stuck, SEIZE)
    os.kill(other, signal.SIGKILL)
    job.wait(1)
    assert f"pid {stuck} outlived SIGKILL" in job.stderr
    assert pick(site.report(), "attempts", "retries_used", "unreaped_pids") == (1, 0, [stuck])


def test_the_ranks_do_not_notice_the_death_of_the_controller(site):
    job = site.start("--nproc-per-node", 2, site.script("ready(); wait_for('go')"))
    os.kill(job.ready(2)[0], signal.SIGKILL)
    pids = job.ready(2, attempt=1)
    (controller,) = site.processes("remuster controller")
    os.kill(controller, signal.SIGKILL)
    job.until(lambda: set(site.processes("remuster controller")) - {controller})
    assert all(map(state, pids))
    os.kill(pids[1], signal.SIGKILL)
    job.ready(2, attempt=2)
    (site / "go").touch()
    job.wait()
    assert [incident["rank"] for incident in site.report()["incidents"]] == [0, 1]
    assert site.report()["retries_used"] == 2


def test_the_death_of_the_agent_costs_the_job_no_retry(site):
    job = site.start(
        site.script(
            "ATTEMPT or os.system('setsid sleep 600 &'); ready(); ATTEMPT or time.sleep(600)"
        )
    )
    job.ready()
    job.until(lambda: site.report()["ranks"])
    os.kill(*site.processes("remuster agent"), signal.SIGKILL)
    job.wait()
    assert pick(site.incident(), "kind", "charged") == ("node", False)
    assert not site.processes()


def test_the_goodput_of_a_job_that_has_stopped_beating_falls(site):
    beat = 'until [ -e stuck ]; do touch "$REMUSTER_HEARTBEAT_FILE" begun; sleep 0.1; done'
    job = site.start("--no-python", "sh", "-c", f"{beat}; exec sleep 600")
    job.marked("begun")
    job.until(lambda: (site.report()["goodput"] or {}).get("kept_ms", 0) > 1000, "work to count")
    (site / "stuck").touch()
    job.until(lambda: (site.report()["goodput"] or {}).get("down_ms"), "the stall to count")
    before = site.report()["goodput"]
    job.until(lambda: site.report()["goodput"]["wall_ms"] > before["wall_ms"])
    after = site.report()["goodput"]
    assert (after["kept_ms"], after["share"] < before["share"]) == (before["kept_ms"], True)
