"""How a task is run: its shell, the processes that it leaves, and its limit on open files."""

import json
import os
import resource
import signal
import subprocess

import pytest
from rig import GATE, state, until
from server_rig import batch

BASH_LINES = [
    "sh -c 'sleep 0.1; echo out; echo err >&2' &> both; cat both",
    "echo {1..3} x{a,b} $'a\\tb'",
    "[[ abc == a* ]] && echo matches; true",
    "[ a == a ] && echo equal; true",
    "echo 'V=sourced' > v.sh; source v.sh; echo $V",
    "v=abc; echo ${v/b/x} ${v^^} | cat",
    "((2 > 3)) || echo less",
    "a=(x y); echo ${a[1]}; cat <(echo p) <<< ignored",
    "echo -e 'a\\nb'; echo ${RANDOM:+random}",
    "set -o pipefail; false | true; echo $?",
    "echo text > f; x=$(<f); echo $x `<f`",
    "echo PREFIX=~/x",
    "exported",
]
# Each leaves a process that the shell does not wait for.
LEAVERS = {
    "in its group": "sh late.sh & true",
    "with no pipe": "sh late.sh >/dev/null 2>&1 & true",
    "in another session": "setsid -f sh late.sh >/dev/null 2>&1",
    "with no trace": "setsid -f env -i /bin/sh late.sh >/dev/null 2>&1",
    "through a chain": "(sleep 0.05; (sleep 0.05; setsid -f sh late.sh) &) >/dev/null 2>&1 & true",
}


def limited(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_lines_in_the_syntax_of_bash_do_what_they_do_in_bash(site):
    env = {"BASH_FUNC_exported%%": "() { echo function\n}"}
    expected = [site.call("-c", line, program="bash", env=env).stdout for line in BASH_LINES]
    assert all(expected)
    assert site.batch(BASH_LINES, "-j1", env=env).wait().stdout == "".join(expected)


def test_a_line_that_may_be_for_sh_has_the_echo_of_sh(site):
    lines = [f'{start}; echo "a\\tb"' for start in ("true", ". /dev/null", "eval : $HOSTNAME")]
    expected = [site.call("-c", line, program="/bin/sh").stdout for line in lines]
    assert site.batch(lines, "-j1").wait().stdout == "".join(expected)


def test_a_probe_and_a_job_file_can_use_bash_too(site):
    failed = site.batch(["touch x"], "--probe", "false &> /dev/null").wait(1)
    assert ("the probe" in failed.stderr, (site / "x").exists()) == (True, False)
    site.write("job.yaml", json.dumps(batch("c", {"command": "true\necho {a,b}$REMUSTER_SLOT"})))
    assert site.run("job.yaml").stdout[::3] == "ab"


def test_a_line_that_ends_in_the_background_has_that_result(site):
    site.batch(["sh -c 'sleep 0.1; exit 3' &", "echo made &"], "-k").wait(1)
    assert site.incidents("task", "exit_code") == [(0, 3)]
    assert site.call("logs", "--results").stdout == "made\n"


@pytest.mark.parametrize("how", LEAVERS)
def test_a_task_ends_when_all_its_processes_have(site, how):
    site.write("late.sh", "sleep 0.5; echo late >> ran")
    site.batch([LEAVERS[how], "echo next >> ran"], "-j1").wait()
    assert (site.lines("ran"), site.processes()) == (["late", "next"], [])


def test_what_a_task_leaves_is_its_output_is_named_and_holds_up_no_other_slot(site):
    leaver = f"setsid -f sh -c 'touch left; {GATE}; echo late'; echo early"
    others = ["until [ -e left ]; do sleep 0.02; done", "echo other"]
    job = site.batch([leaver, *others], "-j2")
    job.until(lambda: "task 0 has exited; waiting for `sh`" in job.stderr)
    job.until(lambda: job.stdout == "other\n")
    assert job.finish().stdout == "other\nearly\nlate\n"


def test_a_task_whose_shell_has_exited_0_is_not_done_if_the_rest_is_stopped(site):
    commands = [f"echo $$ >> ran; sh -c '{GATE}; echo made' & true"]
    job = site.batch(commands)
    job.until(lambda: site.lines("ran") and state(int(site.lines("ran")[0])) is None)
    job.process.send_signal(signal.SIGINT)
    job.wait(130)
    assert (site.report()["tasks"]["succeeded"], site.processes()) == (0, [])
    assert site.batch(commands).finish().stdout == "made\n"


def test_what_a_failed_try_leaves_has_gone_before_the_next(site):
    first = "setsid -f sh -c 'echo $$ > pid; exec sleep 600'; exit 111"
    site.batch([f"[ $REMUSTER_TASK_TRY = 1 ] || {{ {first}; }}; ! kill -0 $(cat pid)"]).wait()
    assert site.incidents("exit_code") == [111]


def test_a_failed_task_does_not_wait_for_a_process_that_may_be_anothers(site):
    job = site.batch(["setsid -f env -i /bin/sleep 600; exit 3"]).wait(1)
    assert "task 0 no longer waits for `sleep`" in job.stderr
    assert (site.incidents("exit_code"), site.processes()) == ([3], [])


def test_slots_can_outnumber_the_users_descriptors_and_tasks_have_that_limit(site):
    task = "ulimit -Sn >> ran; flock -s lock true"
    longest = f"{task} #".ljust(2**17 - 1, "x")
    commands = [*[task] * 48, f"{task} &> /dev/null", longest]
    job = site.batch(commands, "-j50", preexec_fn=limited(64, 4096), prefix=["flock", "-o", "lock"])
    job.until(lambda: len(site.lines("ran")) == 50)
    job.process.kill()
    until(lambda: site.report()["phase"] == "Completed")
    assert (set(site.lines("ran")), site.incidents("task")) == ({"64"}, [])


def test_too_few_descriptors_are_named_and_cost_only_slots(site):
    job = site.batch(["sleep 0.05"] * 60, "-j50", preexec_fn=limited(64, 64)).wait()
    assert "of its 50 slots, because it may have only 64 file descriptors" in job.stderr
    assert (site.incidents("task"), set(site.health().values())) == ([], {"healthy"})


def test_a_task_that_cannot_start_for_lack_of_descriptors_blames_no_node(site):
    job = site.batch([f"echo task-$((6*7)); {GATE}", "touch x"], "-j1", stdout=subprocess.DEVNULL)
    # Its output is logged only once the agent has closed what it has opened for the task.
    job.until(lambda: site.holders("task-42"))
    (agent,) = site.processes("remuster agent")
    # The task's pipes close when it ends, and the next takes more than that to start.
    used = {int(name) for name in os.listdir(f"/proc/{agent}/fd")}
    resource.prlimit(agent, resource.RLIMIT_NOFILE, (len(used), len(used)))
    (site / "go").touch()
    assert "run out of file descriptors" in job.wait(1).stderr
    assert (site.incidents("task"), set(site.health().values())) == ([], {"healthy"})


def test_a_servers_tasks_run_alike_and_their_damaged_output_is_refused(server):
    site = server.site
    line = "echo {a,b} $(ulimit -Sn); setsid -f sh -c 'sleep 0.3; echo late'"
    server.start(preexec_fn=limited(200, 4096)).submit(batch("b", {"command": line}))
    server.wait("b")
    words = ["logs", "--server", server.url, "b", "--results"]
    assert server.call(*words).stdout == "a b 200\nlate\n"
    (segment,) = site.home.glob("jobs/*/logs/*tasks*/*.log")
    segment.write_bytes(segment.read_bytes().replace(b"late", b"lost"))
    refused = server.call(*words, code=1)
    assert (refused.stdout, "damaged" in refused.stderr) == ("", True)


@pytest.mark.parametrize("recovery", [True, False])
@pytest.mark.parametrize("ending", ["&> log", "&"])
def test_a_job_files_command_is_done_only_when_its_work_is(site, ending, recovery):
    tasks = [{"name": "a", "command": f"sh -c 'sleep 0.5; touch made' {ending}"}]
    head = {"apiVersion": "remuster.dev/v1alpha1", "kind": "Job", "metadata": {"name": "j"}}
    site.write("j.yaml", json.dumps({**head, "spec": {"recovery": recovery, "tasks": tasks}}))
    site.start("j.yaml").wait()
    assert (site / "made").exists()
