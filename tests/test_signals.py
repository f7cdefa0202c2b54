"""Signals reach the ranks as users expect, and nothing outlives the job."""

import signal
from pathlib import Path

import pytest
from rig import pick, signal_all, state, until

# Leaves a child in the rank's group and a daemon outside it. Neither heeds SIGTERM.
LITTER = """
    os.system("trap '' TERM; sleep 600 & setsid sleep 600 &")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_an_ending_signal_is_passed_on_and_the_handler_gets_its_time(site, number):
    site.script(f"""
        def save(number, _frame):
            time.sleep(1)
            mark(f"saved-{{RANK}}", number)
            sys.exit(0)
        signal.signal({int(number)}, save)
        ready()
        time.sleep(600)
    """)
    job = site.start(
        "--nproc-per-node", 2, "train.py", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    job.ready(2)
    job.process.send_signal(number)
    job.wait(128 + number)
    assert [job.marked(f"saved-{rank}") for rank in range(2)] == [str(int(number))] * 2
    assert pick(site.report(), "phase", "retries_used", "incidents") == ("Aborted", 0, [])


def test_a_signal_to_every_process_as_slurm_sends_it_charges_nothing(site):
    job = site.start("--nproc-per-node", 2, site.script("ready(); time.sleep(600)"))
    pids = job.ready(2)
    signal_all([*pids, *(set(site.processes()) - set(pids))], signal.SIGTERM)
    job.wait(143)
    assert pick(site.report(), "phase", "attempts", "incidents") == ("Aborted", 1, [])


def test_a_rank_can_save_while_its_data_loader_lives(site):
    site.script("""
        import torch
        def save(*_):
            time.sleep(1)
            mark("saved", next(batches).item())
            sys.exit(0)
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        next(batches)
        signal.signal(signal.SIGTERM, save)
        ready()
        time.sleep(600)
    """)
    job = site.start("train.py")
    job.ready()
    job.process.terminate()
    assert job.wait(143).marked("saved") == "1"
    assert not site.processes()


def test_a_second_ctrl_c_skips_the_grace_period(site):
    site.script("signal.signal(signal.SIGINT, lambda *_: mark('heard')); ready(); time.sleep(600)")
    job = site.start("--shutdown-timeout", "1h", "train.py")
    job.ready()
    job.process.send_signal(signal.SIGINT)
    job.marked("heard")
    job.process.send_signal(signal.SIGINT)
    job.wait(130)


def test_a_user_signal_is_passed_on_and_the_job_goes_on(site):
    site.script(
        "signal.signal(signal.SIGUSR1, lambda *_: mark('heard')); ready(); wait_for('heard')"
    )
    for flags, code in (
        ([], 0),
        (["--signals-to-handle", "SIGTERM,SIGUSR1"], 128 + signal.SIGUSR1),
    ):
        job = site.start(*flags, "train.py")
        job.ready()
        job.process.send_signal(signal.SIGUSR1)
        job.wait(code)
        for name in ("heard", "ready-0-0"):
            (site / name).unlink()


def test_under_nohup_a_hangup_is_ignored(site):
    site.script(
        "signal.signal(signal.SIGUSR1, lambda *_: mark('heard')); ready(); wait_for('heard')"
    )
    job = site.start("train.py", prefix=["nohup"])
    job.ready()
    signal_all(site.processes(), signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    job.wait()
    assert site.report()["attempts"] == 1


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(1)", 1)])
def test_no_descendant_outlives_the_job(site, ending, code):
    site.run(
        "--max-restarts", 0, "--shutdown-timeout", "200ms", site.script(LITTER, ending), code=code
    )
    assert not site.processes()
    assert not list(site.path.parent.glob("remuster-*"))


def test_no_descendant_outlives_a_killed_launcher(site):
    site.install("library")
    job = site.start(
        "--shutdown-timeout", "1h", site.script(LITTER, "import library; ready(); time.sleep(600)")
    )
    job.until(lambda: site.processes("remuster standby"))
    job.process.kill()
    until(lambda: not site.processes(), "all processes to end")
    assert pick(site.report(), "phase", "reason") == ("Aborted", "stopped by SIGKILL")


def test_a_job_whose_processes_were_all_killed_is_not_shown_as_running(site):
    job = site.start("--name", "once", site.script("ready(); time.sleep(600)"))
    (rank,) = job.ready()
    own = [job.process.pid, *site.processes("remuster ")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(own, number)
    until(lambda: not any(map(state, [rank, *own])))
    assert site.report()["phase"] == "Aborted"
    assert site.call("logs", "--follow").returncode == 0
    site.run("--name", "once", "--no-python", "true")


def test_a_user_signal_kills_no_rank_that_has_no_handler(site):
    site.script("""
        if RANK == 1:
            signal.signal(signal.SIGUSR1, lambda *_: mark("heard"))
        ready()
        wait_for("go")
    """)
    job = site.start("--nproc-per-node", 2, "train.py")
    job.ready(2)
    job.process.send_signal(signal.SIGUSR1)
    job.marked("heard")
    job.process.send_signal(signal.SIGUSR2)
    job.until(lambda: "no rank has a handler for SIGUSR2" in job.stderr)
    job.finish()
    assert site.report()["incidents"] == []


# Rank 0 writes a checkpoint of two files, the first of which takes until `go`, and renames it.
SAVES = """
    import torch
    class Slow:
        def __reduce__(self):
            ready()
            wait_for("go")
            return (int, (7,))
    if RANK == 0:
        os.mkdir("draft")
        torch.save(Slow(), "draft/model.pt")
        torch.save(8, "draft/optimizer.pt")
        os.rename("draft", "checkpoint")
    ready()
    time.sleep(600)
"""


@pytest.mark.usefixtures("preloading")
@pytest.mark.parametrize(
    ("stopped_by", "code"), [("a peer", 1), ("the launcher", 143), ("all", 143)]
)
def test_a_rank_finishes_the_checkpoint_that_it_is_writing(site, stopped_by, code):
    job = site.start("--nproc-per-node", 3, "--max-restarts", 0, site.script(SAVES))
    writer, peer, idle = job.ready(3)
    if stopped_by == "a peer":
        signal_all([peer], signal.SIGKILL)
    else:
        signal_all([job.process.pid, *([writer] * (stopped_by == "all"))], signal.SIGTERM)
    until(lambda: not state(idle))
    (site / "go").touch()
    job.wait(code)
    assert sorted(path.name for path in (site / "checkpoint").iterdir()) == [
        "model.pt",
        "optimizer.pt",
    ]


@pytest.mark.usefixtures("preloading")
def test_a_checkpoint_gets_no_more_than_the_grace_period(site):
    job = site.start("--shutdown-timeout", "500ms", site.script(SAVES))
    job.ready()
    job.process.terminate()
    job.wait(143)


@pytest.mark.usefixtures("preloading")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_helpers_remove_the_shared_memory_of_a_rank_that_is_gone(site, number):
    site.script("""
        import torch
        from multiprocessing import shared_memory
        torch.multiprocessing.set_sharing_strategy("file_system")
        tensor, block = torch.ones(9).share_memory_(), shared_memory.SharedMemory(create=True, size=9)
        name = tensor.untyped_storage()._share_filename_cpu_()[1].decode()
        mark("files", f"/dev/shm{name} /dev/shm/{block.name}")
        ready()
        time.sleep(600)
    """)
    job = site.start("--max-restarts", 0, "--hang-timeout", "1s", "train.py")
    (rank,) = job.ready()
    files = [Path(name) for name in job.marked("files").split()]
    assert all(file.exists() for file in files)
    signal_all([rank], number)
    job.wait(1)
    assert not any(file.exists() for file in files)
