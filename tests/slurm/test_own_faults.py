"""On Slurm: a job file's secrets, and a dispatcher that freezes."""

import json
import signal

import pytest
from rig import GATE, until
from server_rig import own, task

SLURM = ["--backend", "slurm"]
TOKEN = "hf_on_slurm_1234"


@pytest.mark.parametrize("is_followed", [True, False])
def test_a_job_files_secrets_leave_the_home_when_it_ends(site, is_followed):
    secret = {"env": [{"name": "HF_TOKEN", "value": TOKEN}]}
    command = f"echo $HF_TOKEN | tee -a ran; {GATE}"
    site.write("a.json", json.dumps(own("a", task(command=command, container=secret))))
    job = site.start(*SLURM, "a.json")
    job.until(lambda: site.lines("ran"))
    if is_followed:
        job.finish()
    else:
        job.process.kill()
        (site / "go").touch()
        until(lambda: list(site.home.glob("jobs/*/slurm/1.end")), "the job to end")
    assert site.holders(TOKEN) == []
    if not is_followed:
        assert "has ended unseen" in site.run(*SLURM, "a.json").stderr
    assert site.lines("ran") == [TOKEN]


def test_a_job_is_cancelled_though_its_dispatcher_is_stopped(site, slurm):
    job = site.start(*SLURM, "--name", "a", "--no-python", "sh", "-c", f"touch ran; {GATE}")
    job.marked("ran")
    job.process.send_signal(signal.SIGSTOP)
    assert site.call("cancel", "a").returncode == 0
    until(lambda: job.process.poll() is not None, "the dispatcher to end")
    assert site.report("a")["phase"] == "Terminated"


def test_a_suspended_job_keeps_its_secrets_until_it_ends(site, server):
    secret = {"env": [{"name": "HF_TOKEN", "value": TOKEN}]}
    command = f"echo $HF_TOKEN >> ran; {GATE}"
    server.start(*SLURM).submit(own("a", task(command=command, container=secret)))
    server.until(lambda: site.lines("ran"))
    server.call("suspend", "a")
    server.reach("a", "Aborted")
    server.call("resume", "a")
    server.release()
    server.wait("a")
    assert site.lines("ran") == [TOKEN] * 2
    server.until(lambda: site.holders(TOKEN) == [])
