"""What is a hang, and what only looks like one.

Here a script's sleep is the behaviour under test: it must outlast the deadline.
"""

import signal
import subprocess

import pytest
from rig import DDP, INTERRUPT, SEIZE, TRACEABLE, pick, signal_all, state

pytestmark = pytest.mark.usefixtures("preloading")

BEAT = """
    def beat(times):
        for _ in range(times):
            pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"]).touch()
            time.sleep(0.05)
"""
BEAT_ON = "beat(5); ready()\nwhile not os.path.exists('go'): beat(1)\nbeat(40)"
ONCE = ("--max-restarts", 0, "--hang-timeout", "1s")


def test_the_rank_that_the_others_wait_for_is_named_with_its_stack(site):
    site.script(
        DDP,
        """
        def fetch_batch():
            time.sleep(600)
        step(); step()
        if RANK == 1:
            fetch_batch()
        step()
        """,
    )
    job = site.run(
        "--nproc-per-node", 3, "--max-restarts", 0, "--hang-timeout", "3s", "train.py", code=1
    )
    assert pick(site.incident(), "kind", "rank", "victims") == ("hang", 1, [0, 2])
    assert site.incident()["detail"].endswith("in fetch_batch")
    assert "in fetch_batch" in job.stderr


def test_a_collective_that_times_out_is_blamed_on_the_silent_rank(site):
    site.script("""
        import datetime, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        time.sleep(600) if RANK == 0 else dist.barrier(group)
    """)
    site.run("--nproc-per-node", 2, "--max-restarts", 0, "train.py", code=1)
    assert pick(site.incident(), "kind", "rank", "victims") == ("hang", 0, [1])


def test_slow_start_up_and_a_long_final_save_are_no_hangs(site):
    site.script(
        "print('starting'); time.sleep(4)\n",
        DDP,
        """
        step(); step()
        dist.destroy_process_group()
        if RANK == 0:
            time.sleep(8)
            mark("saved")
        """,
    )
    site.run("--nproc-per-node", 2, "--max-restarts", 0, "--hang-timeout", "3s", "train.py")
    assert (site / "saved").exists()


def test_a_long_pause_is_no_hang_by_default_and_a_compiled_optimizer_counts(site):
    site.script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.sum().backward()
        for _ in range(200):
            optimizer.step()
        time.sleep(3)
        compiled = torch.compile(optimizer.step, backend="eager")
        for _ in range(5):
            compiled()
    """)
    job = site.run("--max-restarts", 0, "train.py")
    assert site.report()["attempt_history"][0]["steps"] == 205
    assert "Warning" not in job.stderr


def test_a_loop_with_no_optimizer_is_watched_by_its_output(site):
    site.script("""
        import torch
        for number in range(3):
            print(f"batch {number}")
        time.sleep(600)
    """)
    site.run(*ONCE, "train.py", code=1)
    assert site.incident()["kind"] == "hang"


def test_another_language_reports_by_output(site):
    loop = 'for i in $(seq 30); do echo "$i"; sleep 0.1; done; [ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || sleep 600'
    job = site.run("--hang-timeout", "2s", "--no-python", "sh", "-c", loop)
    assert job.stdout.split().count("30") == 2
    assert site.incident()["kind"] == "hang"


def test_a_heartbeat_that_stops_names_its_rank(site):
    loop = 'while touch "$REMUSTER_HEARTBEAT_FILE"; do [ "$RANK" = 1 ] && sleep 600; echo busy; sleep 0.05; done'
    site.run("--nproc-per-node", 3, *ONCE, "--no-python", "sh", "-c", loop, code=1)
    assert pick(site.incident(), "kind", "rank") == ("hang", 1)


def test_start_up_has_a_deadline_of_its_own(site):
    site.run("--max-restarts", 0, "--startup-timeout", "500ms", "--no-python", "sleep", 600, code=1)
    assert site.incident()["evidence"].startswith("no first progress")


def test_frozen_and_hung_ranks_do_not_get_the_grace_period(site):
    site.script(
        BEAT,
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        beat(3)
        if ATTEMPT < 2:
            time.sleep(600) if ATTEMPT else os.kill(os.getpid(), signal.SIGSTOP)
        """,
    )
    site.run("--hang-timeout", "1s", "--shutdown-timeout", "1h", "train.py")
    assert ["frozen" in incident["evidence"] for incident in site.report()["incidents"]] == [
        True,
        False,
    ]


def outlast_the_deadline(site):
    """Returns once a job with the same deadline, started now, has been found hung twice."""
    silent = ("--no-python", "sh", "-c", "echo; sleep 600")
    # A controller that has been stopped may hold the lock of the other home's database.
    env = {"REMUSTER_HOME": str(site / "clock")}
    site.run("--max-restarts", 1, "--hang-timeout", "1s", *silent, code=1, env=env)


def test_ctrl_z_stops_the_ranks_and_is_no_hang(site):
    job = site.start("--nproc-per-node", 2, *ONCE, site.script(BEAT, BEAT_ON))
    pids = [job.process.pid, *job.ready(2)]
    job.process.send_signal(signal.SIGTSTP)
    job.until(lambda: {state(pid) for pid in pids} == {"T"})
    outlast_the_deadline(site)
    job.process.send_signal(signal.SIGCONT)
    job.finish()


def test_suspending_every_process_as_slurm_does_is_no_hang(site):
    job = site.start("--nproc-per-node", 2, *ONCE, site.script(BEAT, BEAT_ON))
    job.ready(2)
    pids = site.processes()
    signal_all(pids, signal.SIGSTOP)
    outlast_the_deadline(site)
    signal_all(pids, signal.SIGCONT)
    job.finish()


def test_a_breakpoint_is_no_hang(site):
    site.script(BEAT, "beat(5)\nbreakpoint()\nbeat(5)")
    job = site.start(*ONCE, "train.py", stdin=subprocess.PIPE)
    job.until(lambda: "(Pdb)" in job.stdout)
    outlast_the_deadline(site)
    job.process.communicate(b"continue\n")
    job.wait()


def test_a_native_debugger_is_no_hang(site):
    site.script(
        BEAT,
        TRACEABLE,
        BEAT_ON,
    )
    job = site.start(*ONCE, "train.py")
    (pid,) = job.ready()
    debugger = site.trace(pid, SEIZE, INTERRUPT)
    job.until(lambda: state(pid) == "t")
    outlast_the_deadline(site)
    debugger.kill()
    job.finish()
