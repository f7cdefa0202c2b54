"""Signals reach the ranks as users expect, and nothing outlives the job."""

import signal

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
