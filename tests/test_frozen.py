"""When one of remuster's own processes freezes, the job goes on or ends."""

import os
import signal

import pytest
from rig import PLACED, pick, state, until


def freeze(site, name):
    pids = until(lambda: site.processes(name))
    os.kill(pids[0], signal.SIGSTOP)
    until(lambda: state(pids[0]) == "T")
    return pids[0]


def test_a_frozen_controller_is_replaced_and_the_ranks_do_not_notice(site):
    job = site.start(site.script(PLACED))
    job.ready()
    frozen = freeze(site, "remuster controller")
    assert "controller has been frozen" in job.finish().stderr
    assert (state(frozen), pick(site.report(), "attempts", "incidents")) == (None, (1, []))


def test_a_frozen_agent_is_replaced_and_a_frozen_launcher_continued(site):
    # One test waits for both, since each takes a good part of a minute.
    job = site.start(site.script(PLACED))
    (rank,) = job.ready()
    freeze(site, "remuster agent")
    other = site.start("--no-python", "sh", "-c", "kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat)")
    other.wait()
    job.ready(attempt=1)
    assert not state(rank)
    job.finish()


@pytest.mark.parametrize("name", ["remuster controller", "remuster agent"])
def test_ctrl_c_ends_a_job_whose_helper_is_frozen(site, name):
    job = site.start(site.script(PLACED))
    job.ready()
    freeze(site, name)
    job.process.send_signal(signal.SIGINT)
    job.wait(130)
    assert (site.report()["phase"], site.processes()) == ("Aborted", [])


@pytest.mark.parametrize("name", ["remuster fork-server", "remuster standby"])
def test_a_frozen_fork_server_or_standby_is_replaced(site, name):
    site.install("library")
    job = site.start(site.script("import library\n", PLACED))
    (rank,) = job.ready()
    job.until(lambda: site.processes("remuster standby"))
    frozen = freeze(site, name)
    os.kill(rank, signal.SIGKILL)
    job.ready(attempt=1)
    job.finish()
    assert (state(frozen), site.starts()) == (None, ["cold", "warm"])
