"""From a login node, with `--backend slurm`."""

import json
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from browser import link_in, page_of
from framework_rig import Script
from manual import follow
from rig import GATE, PLACED, command_line, counting, pick, until
from server_rig import batch, own, volcano
from training_rig import SAVING

SLURM = ["--backend", "slurm"]
ONE_RANK = ["--nproc-per-node", 1]
HELD = f"echo $SLURM_JOB_ID $REMUSTER_NODE >> ran; {GATE}"


def wrap(site, name, script):
    """Puts a script in the place of one of Slurm's commands, which it has as `$real`."""
    site.write(f"bin/{name}", f"#!/bin/sh\nreal={shutil.which(name)}\n{script}\n")
    (site / f"bin/{name}").chmod(0o755)
    site.env["PATH"] = f"{site / 'bin'}:{site.env['PATH']}"


def count_submissions(site):
    wrap(site, "sbatch", 'printf "%s " "$@" >> submitted; echo >> submitted; exec $real "$@"')


def holding(site, job, run=1):
    """The allocation and the node of this run of `HELD`."""
    job.until(lambda: len(site.lines("ran")) >= run, f"run {run}")
    return site.lines("ran")[run - 1].split()


def test_options_names_and_paths_reach_slurm_as_text(site, slurm):
    odd = "a b'\"$(touch x);%j\\`touch x`"
    site.path = site.path.rename(site.path.with_name(odd))
    site.home = site.home.with_name(f"home {odd}")
    site.env["REMUSTER_HOME"] = str(site.home)
    flags = ["--partition", "low", "--account", "lab", "--time", "1-2", f"--sbatch=--comment={odd}"]
    job = site.start(
        *SLURM,
        "--name",
        odd,
        *flags,
        "--gpus-per-node",
        1,
        site.script(PLACED, "print(sys.argv[1])"),
        odd,
    )
    job.ready()
    (entry,) = slurm.jobs("%C|%P|%a|%l|%k|%j")
    # A node has four CPUs and two GPUs.
    assert entry.startswith(f"2|low|lab|1-02:00:00|{odd}|{odd}.")
    (path,) = site.home.glob("jobs/*/slurm/credential")
    secret = path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for pid in site.processes():
        assert secret not in command_line(pid)
    assert job.finish().stdout == f"{odd}\n"
    assert not any(
        secret.encode() in own.read_bytes() for own in site.home.rglob("*") if own.is_file()
    )
    assert not list(site.path.parent.rglob("x"))


def test_what_slurm_refuses_and_what_has_nothing_to_run_take_no_allocation(site):
    assert "invalid partition" in site.batch(["true"], *SLURM, "--partition", "no").wait(2).stderr
    for flags, remark in [
        (["--sbatch=--array=1-2"], "--array"),
        (["--sbatch=--test"], "--test-only"),
        (["--sbatch=--output=log"], "remuster logs"),
        (["--time", 1, "--warn-before", 60], "leaves nothing"),
    ]:
        assert remark in site.batch(["true"], *SLURM, *flags).wait(2).stderr
    site.batch(["true"], *SLURM, "-j", 64).wait()
    count_submissions(site)
    site.batch(["true"], *SLURM).wait()
    site.start(*SLURM, "absent.py").wait(2)
    site.write("plain.yaml", json.dumps(volcano("v")))
    assert "plain pods" in site.start(*SLURM, "plain.yaml").wait(2).stderr
    assert site.lines("submitted") == []


def test_a_jobs_own_failure_gets_no_other_allocation(site, slurm):
    count_submissions(site)
    job = site.start(*SLURM, "--max-restarts", 0, site.script("sys.exit(93)")).wait(1)
    assert ("exited with code 93" in job.stderr, len(site.lines("submitted"))) == (True, 1)
    until(lambda: not slurm.jobs())


def test_a_node_that_cannot_join_says_why_and_is_not_waited_for(site):
    flags = [*SLURM, "--join-timeout", "1h", "--allocations", 1, "--nnodes", 2]
    job = site.batch(["true"], *flags, "-j", "gpu", "--sbatch=-c1").wait(1)
    assert "cannot join: each slot is to have a GPU, and this node has none" in job.stderr
    wrap(site, "srun", 'exec $real --cpus-per-task=64 "$@"')
    job = site.batch(["true"], *flags).wait(1)
    assert "Unable to create step" in job.stderr


def test_a_home_that_one_host_is_using_alone_is_not_shared_behind_its_back(site):
    local = site.batch([HELD])
    holding(site, local)
    assert "one host only" in site.start(*SLURM, "--no-python", "true").wait(2).stderr
    site.run("--no-python", "true")
    local.finish()


def test_another_command_with_its_name_never_gets_the_result_of_an_unfollowed_job(site, slurm):
    def start(word):
        script = f"{HELD}; echo {word}"
        return site.start(*SLURM, *ONE_RANK, "--name", "j", "--no-python", "sh", "-c", script)

    first = start("old")
    holding(site, first)
    first.process.kill()
    first.wait(-9)
    assert "echo old" in start("new").wait(2).stderr
    (site / "go").touch()
    until(lambda: not slurm.jobs())
    assert start("new").wait().stdout == "new\n"


def test_a_job_whose_stop_was_not_waited_for_can_be_resumed(site):
    commands = [f"trap '' INT TERM; {HELD}"]
    job = site.batch(commands, *SLURM)
    holding(site, job)
    until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll())
    assert "stopping by itself" in job.wait(130).stderr
    site.batch(commands, *SLURM).finish()
    assert site.report()["phase"] == "Completed"


def test_nodes_die_one_by_one_and_the_tasks_go_on_in_a_new_allocation(site, slurm):
    count_submissions(site)
    # Each 75 tasks wait for the test, so that the job is neither ahead of its nodes nor of its faults.
    tasks = [
        f"{task}; {GATE.replace('go', f'go{n // 75}')}" for n, task in enumerate(counting(300))
    ]
    job = site.batch(tasks, *SLURM, "--nnodes", 3, "-j2", "--lease", 2)
    secret = job.until(
        lambda: [own.read_text() for own in site.home.glob("jobs/*/slurm/credential")]
    )
    job.until(lambda: len({line.split()[1] for line in site.lines("ran")}) == 3)
    for stage, node in enumerate(["node3", "node2", "node1"]):
        job.until(lambda stage=stage: len(site.incidents("node")) == stage)
        (site / f"go{stage}").touch()
        job.until(lambda stage=stage: len(site.lines("ran")) >= 75 * stage + 30)
        slurm.kill(node, noticed=node != "node1")
    job.until(lambda: site.lines("ran")[-1].endswith("node4"))
    assert [own.read_text() for own in site.home.glob("jobs/*/slurm/credential")] == secret
    (site / "go3").touch()
    assert sorted(map(int, job.wait().stdout.split())) == list(range(300))
    assert site.call("logs", "--results").stdout.split() == list(map(str, range(300)))
    assert len(site.lines("ran")) <= 300 + 3 * 2
    assert site.incidents("node") == ["node3", "node2", "node1"]
    # It counts from the last sign of life, and no script is given up before 5 s of silence.
    assert site.incidents("downtime_ms")[-1] >= 5_000
    excluded = site.lines("submitted")[1].partition("--exclude=")[2].split()[0]
    assert sorted(excluded.split(",")) == ["node1", "node2", "node3"]
    assert "lost the node of its script" in site.call("logs").stdout


def test_the_fourth_allocation_that_runs_out_of_nodes_fails_the_job(site, slurm):
    breaking = "echo $REMUSTER_NODE | tee -a ran $REMUSTER_NODE.broken; exit 1"
    flags = ["--probe", "[ ! -e $REMUSTER_NODE.broken ]", "--join-timeout", 2]
    job = site.batch([breaking], *SLURM, *flags).wait(1)
    assert site.lines("ran") == ["node1", "node2", "node3", "node4"]
    assert "4 allocations in a row have failed" in job.stderr
    assert site.call("logs").stdout.count("[0, partial] node") == 4
    assert (slurm.jobs(), list(site.home.glob("jobs/*/slurm/credential"))) == ([], [])


def test_a_job_that_needs_every_node_takes_back_one_that_has_failed_it(site, slurm):
    job = site.start(*SLURM, *ONE_RANK, "--nnodes", 4, "--lease", 2, site.script(PLACED))
    job.ready(4)
    slurm.kill("node3")
    slurm.boot("node3")
    assert job.nodes(4, attempt=1) == ["node1", "node2", "node3", "node4"]
    assert "3 of the 4 nodes" in job.finish().stderr


def test_an_allocation_in_which_the_job_cannot_begin_is_free(site):
    site.batch([f"touch go; {HELD}"], *SLURM, "--probe", "[ $REMUSTER_NODE = node3 ]").wait()
    assert (site.lines("ran")[0].split()[1], site.report()["attempts"]) == ("node3", 1)


def test_a_prolog_that_fails_is_no_cancellation(site):
    # It fails once, on whichever node Slurm picks first.
    (site / "fail-prolog").touch()
    job = site.batch(["echo $REMUSTER_NODE"], *SLURM).wait()
    (failed,) = site.path.glob("*.failed")
    assert job.stdout.strip() in {"node1", "node2", "node3", "node4"} - {failed.stem}
    assert "could not begin" in job.stderr


def test_training_is_saved_at_preemption_and_at_the_time_limit_and_ends_exact(trainer, slurm):
    options = {"steps": 900, "state": {**SAVING, "checkpoint_every": 1000}}
    flags = [*SLURM, *ONE_RANK, "--nnodes", 3, "--partition", "low", "--time", 10]
    job = trainer.start(*flags, dawdle=3, **options)
    trainer.reach(4)
    slurm.call(
        "sbatch", "-N4", "--exclusive", "--partition=high", "--output=/dev/null", "--wrap=true"
    )
    job.until(lambda: trainer.site.report()["attempts"] == 2 and trainer.checkpoints())
    trainer.reach(trainer.checkpoints()[-1] + 2)
    slurm.call("scontrol", "update", f"JobId={slurm.jobs()[-1]}", "TimeLimit=1")
    job.until(lambda: trainer.site.report()["attempts"] == 3)
    trainer.reach(trainer.checkpoints()[-1] + 2)
    assert (trainer.is_exact_so_far(steps=900), trainer.repeats()) == (True, 0)
    evidence = [
        text.split(maxsplit=2)[2]
        for text in trainer.incidents("evidence")
        if text.startswith("allocation")
    ]
    assert evidence == ["was preempted", "reached its time limit"]
    assert (set(trainer.incidents("class")), trainer.site.report()["retries_used"]) == (
        {"planned"},
        0,
    )
    assert (set(trainer.site.health().values()), slurm.jobs()) == ({"healthy"}, [])


def test_an_unchanged_trainer_goes_on_in_the_next_allocation_with_no_step_lost(
    site, slurm, unprotected
):
    script = Script(site, "trainer")
    job = script.start(
        *SLURM, *ONE_RANK, "--partition", "low", faults=[["end", 3, 0, "wait"]], noise=True
    )
    script.pause_at(0)
    slurm.call(
        "sbatch", "-N4", "--exclusive", "--partition=high", "--output=/dev/null", "--wrap=true"
    )
    job.until(lambda: site.report()["incidents"])
    script.go(0)
    job.wait()
    assert (len(script.first_steps()), script.redone_max()) == (2, 0)
    assert script.results() == unprotected("trainer", 1, noise=True)


@pytest.mark.parametrize("moment", ["before sbatch answers", "while it runs", "after its end"])
def test_a_dispatcher_that_is_killed_finds_its_allocation_again(site, slurm, moment):
    pause = "kill -9 $PPID; sleep 1;" if moment == "before sbatch answers" else ""
    wrap(site, "sbatch", f'echo >> submitted; {pause} exec $real "$@"')
    words = [*SLURM, *ONE_RANK, "--no-python", "sh", "-c", f"{HELD}; echo result"]
    first = site.start(*words)
    if not pause:
        holding(site, first)
        first.process.kill()
    first.wait(-9)
    if moment == "after its end":
        (site / "go").touch()
        until(lambda: not slurm.jobs())
        assert site.report()["phase"] == "Completed"
    second = site.start(*words)
    second.until(lambda: "following it" in second.stderr)
    assert second.finish().stdout == "result\n"
    assert (len(site.lines("ran")), len(site.lines("submitted"))) == (1, 1)


def test_a_batch_is_followed_and_counts_as_done_only_with_the_same_variables(site):
    def start(model):
        return site.batch(commands, *SLURM, env={"MODEL": model})

    commands = [f"{HELD}; sh -c 'sleep 0.3; echo $MODEL' & true &> /dev/null", "echo {x,y}"]
    first = start("a")
    holding(site, first)
    first.process.kill()
    first.wait(-9)
    assert "other values of the variables" in start("b").wait(2).stderr
    assert sorted(start("a").finish().stdout.splitlines()) == ["a", "x y"]
    assert start("b").wait().stdout == "x y\nb\n"
    assert (start("b").wait().stdout, len(site.lines("ran"))) == ("b\nx y\n", 2)
    assert b"MODEL" not in next(site.home.glob("jobs/*/tasks")).read_bytes()


def test_a_servers_batch_gets_its_commands_and_env_back_after_a_suspension(server):
    site, spec = server.site, {"tasks": [{"name": "w", "env": {"WORD": "kept"}}]}
    groups = [{"command": "echo first >> once"}, {"command": f"{HELD}; echo $WORD", "level": 1}]
    server.start(*SLURM).submit(batch("b", *groups, spec=spec))
    holding(site, server)
    server.call("suspend", "b")
    server.reach("b", "Aborted")
    server.call("resume", "b")
    holding(site, server, 2)
    server.release()
    server.wait("b")
    assert (site.lines("once"), site.call("logs", "--results").stdout) == (["first"], "kept\n")


def test_an_answer_that_is_lost_and_an_absent_slurmctld_are_waited_out_gently(site, slurm):
    lost = 'echo >> submitted; $real "$@" > /dev/null; echo "Socket timed out on send/recv" >&2; exit 1'
    wrap(site, "sbatch", lost)
    wrap(site, "squeue", 'date +%s.%N >> polled; exec $real "$@"')
    job = site.batch([HELD], *SLURM)
    holding(site, job)
    slurm.script("stop-ctld")
    job.until(lambda: "Unable to contact slurm controller" in job.stderr)
    slurm.script("start-ctld")
    job.finish()
    times = list(map(float, site.lines("polled")))
    assert (len(site.lines("submitted")), len(site.lines("ran"))) == (1, 1)
    assert len(times) <= 2 + times[-1] - times[0]


@pytest.mark.parametrize("hangup", [signal.SIG_DFL, signal.SIG_IGN], ids=["plain", "nohup"])
def test_the_end_of_a_login_stops_nothing(site, slurm, hangup):
    job = site.batch([HELD], *SLURM, preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup))
    holding(site, job)
    job.process.terminate()
    job.process.send_signal(signal.SIGHUP)
    assert "still running" in site.batch([HELD], *SLURM).wait(2).stderr
    job.process.send_signal(signal.SIGINT)
    assert "SIGINT" in job.wait(130).stderr
    assert (slurm.jobs(), site.processes()) == ([], [])


def test_ctrl_c_is_heeded_though_it_comes_with_the_end_of_a_login(site, slurm):
    job = site.batch([HELD], *SLURM)
    holding(site, job)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        job.process.send_signal(number)
    assert "SIGINT" in job.wait(130).stderr
    assert (slurm.jobs(), site.processes()) == ([], [])


def test_under_nohup_a_hangup_spares_results_that_wait_for_their_reader(site):
    job = site.batch(["seq 100000"], *SLURM, prefix=["nohup"], stdout=subprocess.PIPE)

    def catches_sigterm():
        status = Path(f"/proc/{job.process.pid}/status").read_text()
        return int(status.split("SigCgt:")[1].split()[0], 16) >> (signal.SIGTERM - 1) & 1

    job.until(catches_sigterm, "the dispatch")
    job.until(lambda: not catches_sigterm(), "only the output to be left")
    job.process.send_signal(signal.SIGHUP)
    assert len(job.process.stdout.readlines()) == 100_000
    job.wait()


def test_cancelling_releases_everything(site, slurm):
    job = site.batch([HELD], *SLURM)
    allocation, _ = holding(site, job)
    slurm.call("scancel", allocation)
    assert f"allocation {allocation} was cancelled" in job.wait(143).stderr

    job = site.batch([HELD], *SLURM, "--sbatch=--begin=now+1hour")
    job.until(lambda: "BeginTime" in job.stderr)
    job.process.kill()
    job.process.wait()
    assert site.call("cancel", "b").returncode == 0
    assert (slurm.jobs(), site.report()["phase"], len(site.lines("ran"))) == ([], "Terminated", 1)


def test_a_server_runs_job_files_through_its_own_death(server, slurm):
    site = server.site
    count_submissions(site)
    server.start(*SLURM, "--account", "lab")
    wants = {"cpu": 2, "memory": "100Mi", "nvidia.com/gpu": 1}
    ranks = {
        "name": "a",
        "replicas": 2,
        "command": ["sh", "-c", f"{HELD}; echo $RANK"],
        "resources": wants,
    }
    low = {"annotations": {"slurm.remuster.dev/partition": "low"}}
    tasks = batch("b", {"command": "echo $REMUSTER_TASK_INDEX", "count": 5})
    server.submit(own("j", ranks, metadata=low), tasks)
    holding(site, server, 2)
    assert slurm.jobs("%P %a %D %C %m")[0] == "low lab 2 4 100M"
    assert server.wait("b")["user"] == "root"
    assert server.call("logs", "--server", server.url, "b", "--results").stdout.split() == list(
        "01234"
    )
    server.kill()
    server.again().call("suspend", "j")
    server.reach("j", "Aborted")
    assert slurm.jobs() == []
    with server.open("/v1/events") as stream:
        server.call("resume", "j")
        server.release()
        events = (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))
        assert any(event.get("phase") == "Completed" for event in events)
    assert (server.wait("j")["attempts"], len(site.lines("submitted"))) == (2, 3)
    assert 'remuster_jobs_ended_total{phase="Completed"} 1' in server.ask("/metrics")[1]


def test_a_retry_goes_ahead_of_a_servers_new_work(server, slurm):
    site = server.site
    # As for a user whom the site does not let reorder jobs.
    wrap(site, "scontrol", '[ "$1" != top ] && exec $real "$@"')
    server.start(*SLURM)
    breaking = f"echo old >> ran; {GATE}; mkdir once || exit 0; touch $SLURM_JOB_ID.broken; exit 1"
    recovery = {"probes": ["[ ! -e $SLURM_JOB_ID.broken ]"]}
    server.submit(batch("old", {"command": breaking}, spec={"recovery": recovery}))
    holding(site, server)
    whole = {"tasks": [{"name": "w", "replicas": 4}]}
    server.submit(
        batch("new", {"command": "echo new >> ran"}, spec=whole),
        batch("gone", {"command": "echo gone >> ran"}, spec=whole),
    )
    server.until(lambda: "Resources" in server.read("explain", "new")["cause"])
    server.call("cancel", "gone")
    server.reach("gone", "Terminated")
    server.release()
    server.call("wait", "old", "new")
    assert site.lines("ran") == ["old", "old", "new"]


def test_a_job_that_an_earlier_version_left_between_allocations_goes_on(site):
    site.restore("tasks-1")
    site.finish_stored("dispatched", "{ scancel -b -s USR1 $SLURM_JOB_ID; sleep 60; }", *SLURM)
    assert (site.lines("ran"), site.report("dispatched")["attempts"]) == (["2", "3"], 2)


def test_the_manuals_commands_work(site):
    job = follow(site, "guides/slurm")
    assert "would accept a job" in job.stdout
    assert "step 299" in job.stdout
    jobs = json.loads(site.call("jobs", "--json").stdout)
    assert [own["phase"] for own in jobs] == ["Completed"] * 3


def test_the_doctor_finds_what_sbatch_would_refuse(site):
    result = site.call("doctor", "--backend", "slurm", env={"SBATCH_PARTITION": "nonesuch"})
    assert result.returncode == 1
    assert "invalid partition" in result.stdout.lower()


def test_the_webhook_and_the_dashboard_are_the_dispatchers(site, receiver):
    job = site.batch([HELD], *SLURM, "--dashboard=0", "--webhook", receiver.url)
    holding(site, job)
    link = job.until(lambda: link_in(job.stderr), "the link")
    job.until(lambda: ">running</span>" in page_of(link, "jobs"), "the page to show it running")
    job.finish()
    assert [own["phase"] for own in receiver.messages if own["type"] == "ended"] == ["Completed"]


def test_a_second_ctrl_c_ends_a_job_while_slurm_does_not_answer(site, slurm):
    hang = "[ -e hang ] && touch hung && until [ -e go ]; do sleep 0.1; done"
    wrap(site, "squeue", f'{hang}; exec $real "$@"')
    job = site.start(*SLURM, "--name", "a", "--no-python", "sh", "-c", f"touch ran; {GATE}")
    job.marked("ran")
    (site / "hang").touch()
    job.marked("hung")
    until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll())
    assert job.process.returncode == 128 + signal.SIGINT
    until(lambda: not slurm.jobs(), "the allocation to end")
    (site / "go").touch()


def test_a_job_in_an_allocation_is_looked_into_from_the_login_node(site):
    job = site.start(*SLURM, *ONE_RANK, "--nnodes", 2, site.script(PLACED))
    nodes = job.nodes(2)
    job.until(lambda: all(node in site.call("status").stdout for node in nodes))
    assert site.call("stacks").stdout.count("in wait_for") in (1, 2)
    job.finish()


def test_a_job_leaves_a_bad_gpu_for_a_new_allocation_with_its_sharded_state_and_pays_nothing(site):
    options = {"layouts": ["fsdp"], "state": SAVING, "faults": [["update", 15, 1, "ecc"]]}
    Script(site, "loop").run(*SLURM, *ONE_RANK, "--nnodes", 2, **options)
    assert pick(site.incident(), "class", "node", "charged") == ("device", "node2", False)
    assert (site.report()["retries_used"], site.incident()["steps_lost"] <= 2) == (0, True)
