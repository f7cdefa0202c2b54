"""In an allocation that the user has obtained."""

import json
import os
import signal
import sys

import pytest
from framework_rig import Script
from rig import GATE, PLACED, REMUSTER, SWEPT, counting, parent, pick, state, until
from server_rig import own
from training_rig import DIE

WHERE = 'print(RANK, *map(os.environ.get, ["WORLD_SIZE", "REMUSTER_NODE", "CUDA_VISIBLE_DEVICES"]))'
SRUN = ["srun", "--no-kill", "--kill-on-bad-exit=0"]
SALLOC = ["salloc", "--no-kill"]


def sbatch(site, *options):
    """A prefix that runs its command in a batch script, and exits as that does."""
    site.write("script", '#!/bin/sh\n"$@" > out 2> err\necho $? > code\n')
    return ["sbatch", "--no-kill", "--output=/dev/null", *options, "script"]


def code(site):
    return int(until(lambda: site.lines("code"), "the script's end")[0])


@pytest.mark.parametrize("way", ["sbatch", "salloc", "srun", "srun with more tasks"])
def test_nodes_and_gpus_are_found_and_extra_nodes_are_spares(site, way):
    size = ["-N3", "--gpus-per-node=2"]
    prefix = {"sbatch": sbatch(site, *size), "salloc": [*SALLOC, *size], "srun": [*SRUN, *size]}
    prefix = prefix.get(way, [*SRUN, *size, "--ntasks-per-node=2"])
    job = site.start("--nnodes", 2, site.script(WHERE), prefix=prefix).wait()
    lines = site.lines("out") if way == "sbatch" and code(site) == 0 else job.stdout.splitlines()
    assert sorted(lines) == [f"{rank} 4 node{rank // 2 + 1} 0,1" for rank in range(4)]
    assert (site.report()["phase"], list(site.home.glob("jobs/*/slurm/credential"))) == (
        "Completed",
        [],
    )


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        (["--gpus=3"], ["0,1", "0,1", "0"]),
        (["--ntasks-per-node=2", "--gpus-per-task=1"], ["0,1"] * 4),
        (["--exclusive"], ["0,1"] * 4),
    ],
)
def test_each_gpu_has_a_rank_however_it_was_asked_for(site, options, gpus):
    job = site.start(site.script(WHERE), prefix=[*SALLOC, "-N2", *options]).wait()
    assert [line.split()[3] for line in sorted(job.stdout.splitlines())] == gpus


def test_ranks_have_the_variables_of_a_step_on_all_nodes(site):
    show = "echo $SLURM_NODEID $SLURM_NNODES $SLURM_JOB_NUM_NODES $SLURM_CPUS_PER_TASK"
    job = site.start("--no-python", "sh", "-c", show, prefix=[*SALLOC, "-N2", "-c2"]).wait()
    assert sorted(job.stdout.splitlines()) == ["0 2 2 2", "1 2 2 2"]


def test_a_user_signal_reaches_the_ranks_of_all_nodes_that_handle_it(site):
    handler = "RANK and signal.signal(signal.SIGUSR2, lambda *_: mark('heard'))\n"
    site.write("script", '#!/bin/sh\nexec "$@" > out 2> err\n')
    prefix = ["sbatch", "--parsable", "--output=/dev/null", "-N2", "script"]
    job = site.start(site.script(handler, PLACED), prefix=prefix).wait()
    until(lambda: all((site / f"ready-0-{rank}").exists() for rank in range(2)))
    site.call("--batch", "--signal=USR2", job.stdout.strip(), program="scancel")
    until((site / "heard").exists)
    (site / "go").touch()
    until(lambda: site.report()["phase"] == "Completed")
    assert site.report()["incidents"] == []


def test_a_rank_that_exits_0_of_a_signal_to_the_whole_job_has_not_completed(site):
    site.start("--no-python", "sh", "-c", SWEPT, prefix=[*SRUN, "-N1"]).wait(143)
    assert site.report()["phase"] == "Aborted"
    # Here the agent finds the signal and the exit at once.
    script = site.script("signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n", PLACED)
    job = site.start("--no-python", "python", script, prefix=[*SRUN, "-N1"])
    job.ready()
    (rank,) = site.processes("python")
    agent = parent(rank)
    os.kill(agent, signal.SIGSTOP)
    until(lambda: state(agent) == "T")
    os.kill(rank, signal.SIGTERM)
    until(lambda: not state(rank))
    os.kill(agent, signal.SIGTERM)
    os.kill(agent, signal.SIGCONT)
    job.wait(143)


def test_input_is_left_to_the_caller_unless_it_holds_the_commands(site):
    loop = 'seq 2 | while read -r n; do "$0" batch <(echo "echo $n"); done'
    job = site.start(prefix=[*SALLOC, "-N2", "bash", "-c", loop]).wait()
    assert job.stdout == "1\n2\n"


def test_tasks_share_one_step_on_each_node_and_stdin_is_read_once(site, slurm):
    task = f"echo $REMUSTER_NODE $SLURM_STEP_ID >> ran; {GATE}\n"
    (site / "in").write_text(task * 30)
    with open(site / "in") as stdin:
        job = site.start("-j2", "-", verb="batch", prefix=[*SALLOC, "-N3"], stdin=stdin)
    job.until(lambda: len(site.lines("ran")) == 6)
    job.finish()
    assert (len(site.lines("ran")), len(set(site.lines("ran")))) == (30, 3)


def test_commands_follow_each_other_in_one_step_and_others_keep_to_their_node(site):
    site.write("one", "echo one\n")
    site.script(WHERE)
    script = '"$0" batch one && "$0" batch one && "$0" run --standalone train.py'
    job = site.start(prefix=[*SRUN, "-N2", "sh", "-c", script]).wait()
    assert [line[:3] for line in sorted(job.stdout.splitlines())] == ["0 1", "0 1", "one", "one"]
    site.batch(["remuster run train.py"], prefix=[*SALLOC, "-N2"]).wait()
    assert site.jobs[-1].stdout.startswith("0 1 ")


def test_further_tasks_on_a_node_wait_for_the_job_and_exit_as_it_does(site):
    site.write("one", "sleep 1; touch made; exit 3\n")
    script = '"$0" batch one; echo $? $(ls made)'
    job = site.start(prefix=[*SRUN, "-N2", "--ntasks-per-node=2", "sh", "-c", script]).wait()
    assert job.stdout.splitlines() == ["1 made"] * 4


def test_mistakes_are_told_once_and_end_every_task(site):
    job = site.start("absent.py", prefix=[*SRUN, "-N3"]).wait(2)
    assert job.stderr.count("absent.py") == 1
    job = site.start("--nnodes", 3, site.script(""), prefix=[*SALLOC, "-N2"]).wait(2)
    assert "this allocation has 2" in job.stderr
    site.write("t0", "true"), site.write("t1", "touch x")
    job = site.start(prefix=[*SRUN, "-N2", "sh", "-c", '"$0" batch t$SLURM_PROCID']).wait(2)
    assert "--backend local" in job.stderr
    shards = 'echo echo $SLURM_PROCID | "$0" batch -'
    assert "different work" in site.start(prefix=[*SRUN, "-N2", "sh", "-c", shards]).wait(2).stderr
    bound = [*SRUN, "-N2", "--ntasks-per-node=2", "--gpus-per-task=1"]
    assert "1 of the 2 GPUs" in site.start("train.py", prefix=bound).wait(2).stderr


def test_a_job_file_gives_each_node_a_replica(site):
    site.script(
        'print(RANK, sys.argv[1], os.environ["REMUSTER_TASK"], os.environ["REMUSTER_NODE"])'
    )
    word = [{"name": "WORD", "value": "hello"}]
    tasks = [
        {"name": "a", "command": ["python", "train.py", "$(WORD)"], "env": word},
        {"name": "b", "command": ["sh", "-c", "torchrun --nproc-per-node 2 train.py x"]},
    ]
    site.write("job.yaml", json.dumps(own("j", *tasks)))
    job = site.start("job.yaml", prefix=[*SRUN, "-N2"]).wait()
    # The first task may have run before the second's torchrun made the job larger.
    assert set(job.stdout.splitlines()) == {"0 hello a node1", "1 x b node2", "2 x b node2"}


def test_training_keeps_its_ladder_and_its_allocation_through_the_loss_of_a_node(trainer, slurm):
    flags = ["--nnodes", 3, "--lease", 3]
    long = {"steps": 900}
    faults = [[2, 0, 2, "top", DIE]]
    job = trainer.start(*flags, prefix=[*SALLOC, "-N4"], dawdle=3, faults=faults, **long)
    trainer.reach(4)
    slurm.kill("node2", noticed=True)
    trainer.reach(0, rank=1, node="node4")
    trainer.recovered(2)
    assert trainer.incidents("node", "strategy") == [
        ("node3", "recover-in-place"),
        ("node2", "recover"),
    ]
    assert slurm.jobs("%T %N") == ["RUNNING node[1,3-4]"]
    (relay,) = job.children(job.process.args[3])
    step = trainer.lines()[-1]["step"] + 3
    trainer.reach(step)
    os.kill(relay, signal.SIGINT)
    job.wait(130)
    assert trainer.is_exact_so_far(**long)


def test_sharded_state_comes_from_its_replica_after_the_loss_of_a_node(site, slurm, unprotected):
    loop, options = Script(site, "loop"), {"layouts": ["fsdp"]}
    flags, faults = ["--nnodes", 2, "--lease", 5], [["end", 15, 0, "wait"]]
    job = loop.start(*flags, prefix=[*SALLOC, "-N3"], faults=faults, **options)
    loop.pause_at(0)
    slurm.kill("node2", noticed=True)
    job.wait()
    assert (loop.origins(), loop.redone_max() <= 2) == (["replica"], True)
    assert loop.results() == unprotected("loop", 2, **options)


def test_exit_codes_tell_an_outside_dispatcher_what_other_nodes_would_do(site, slurm):
    site.batch(["true"], "--probe", "false", prefix=[*SRUN, "-N2"]).wait(75)
    site.batch(["exit 93"], prefix=[*SRUN, "-N2"]).wait(1)
    breaking = "touch $REMUSTER_NODE.broken; exit 1"
    flags = ["--probe", "[ ! -e $REMUSTER_NODE.broken ]", "--join-timeout", 3]
    site.batch([breaking], *flags, prefix=[*SRUN, "-N1"]).wait(93)
    assert pick(site.report()["tasks"], "failed", "partial") == (0, True)


def test_a_batch_outlives_the_controllers_node_under_salloc(site, slurm):
    # Both nodes must get a task, since the loss of one that has had none is no incident.
    meet = "touch $REMUSTER_NODE; until [ -e node1 -a -e node2 ]; do sleep 0.02; done"
    commands = [meet, meet, *counting(20), f"echo held >> ran; {GATE}"]
    job = site.batch(commands, "-j1", "--lease", 3, prefix=[*SALLOC, "-N2"])
    job.until(lambda: "held" in site.lines("ran") and site.report()["tasks"]["succeeded"] == 22)
    slurm.kill("node1", noticed=True)
    job.until(lambda: site.incidents("node") == ["node1"])
    job.finish()
    assert (site.report()["tasks"]["succeeded"], len(site.lines("ran")) <= 22) == (23, True)


USUAL = ["--rdzv_backend", "c10d", "--rdzv_endpoint", "node1:29500", "--rdzv_id", 7]


@pytest.mark.parametrize("way", ["script", "usual", "dispatcher"])
def test_the_job_keeps_its_allocation_when_the_scripts_node_dies_and_then_ends_it(site, slurm, way):
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--lease", 4, site.script(PLACED)]
    if way == "dispatcher":
        job = site.start("--backend", "slurm", "--spares", 1, *flags)
    else:
        prefix = [*sbatch(site, "-N3"), *(SRUN if way == "usual" else [])]
        job = site.start(*(USUAL if way == "usual" else []), *flags, prefix=prefix)

    def nodes(attempt):
        until(lambda: all((site / f"ready-{attempt}-{rank}").exists() for rank in (0, 1)))
        return [(site / f"node-{attempt}-{rank}").read_text() for rank in (0, 1)]

    assert nodes(0) == ["node1", "node2"]
    before = slurm.jobs()
    slurm.kill("node1", noticed=way == "usual")
    assert (nodes(1), slurm.jobs()) == (["node3", "node2"], before)
    (site / "go").touch()
    job.wait()
    until(lambda: not slurm.jobs(), "the allocation to end")
    assert (site.report()["phase"], site.incidents("node")) == ("Completed", ["node1"])


@pytest.mark.parametrize("lost", ["the script's node", "it, beside another step", "none"])
def test_an_allocation_is_ended_by_a_controller_that_was_never_on_the_scripts_node(
    site, slurm, lost
):
    late = '[ $SLURM_NODEID != 0 ] || until [ -e ready-0-1 ]; do sleep 0.05; done; exec "$@"'
    other = "srun --overlap --no-kill -N1 -w node3 sh -c 'touch other; sleep 1000' & "
    script = f'{other * ("another" in lost)}"$@"; touch went-on'
    prefix = [*sbatch(site, "-N3"), "sh", "-c", script, "sh", *SRUN, "--overlap"]
    flags = ["--nnodes", 2, "--nproc-per-node", 1, site.script(PLACED)]
    site.start(*USUAL, *flags, prefix=[*prefix, "sh", "-c", late, "sh"]).wait()
    until(lambda: "node1 has joined" in "".join(site.lines("err")))
    if lost != "none":
        until(lambda: "another" not in lost or (site / "other").exists())
        slurm.kill("node1", noticed=True)
    (site / "go").touch()
    if "another" in lost:
        until(lambda: not site.processes(("remuster", REMUSTER)), "the job to end")
        assert slurm.jobs("%T") == ["RUNNING"]
    else:
        until(lambda: not slurm.jobs(), "the allocation to end")
    assert (site.report()["phase"], (site / "went-on").exists()) == ("Completed", lost == "none")


def test_the_usual_script_ends_at_once_when_it_lacks_a_node_and_needs_no_command_of_slurms(
    site, slurm
):
    bare = ["env", f"PATH={os.path.dirname(sys.executable)}"]
    flags = ["--nnodes", 3, "--lease", 2, site.script(PLACED)]
    job = site.start(*USUAL, *flags, prefix=[*SRUN, "-N3", *bare])
    assert job.nodes(3) == ["node1", "node2", "node3"]
    slurm.kill("node3", noticed=True)
    job.wait(93)
    assert (
        site.start(site.script(WHERE), prefix=[*SRUN, "-N2", *bare]).wait().stdout.count("node")
        == 2
    )


def test_all_nodes_are_in_one_step_which_takes_the_users_options(site):
    show = "echo $SLURM_STEP_ID $SLURM_JOB_NAME $WORD"
    flags = ["--srun=--export=ALL,WORD=hello", "--no-python", "sh", "-c", show]
    lines = site.start(*flags, prefix=[*SALLOC, "-N3"]).wait().stdout.splitlines()
    assert (len(lines), len(set(lines)), lines[0].endswith("hello")) == (3, 1, True)


def test_a_node_that_is_dead_before_the_start_holds_up_no_other(site, slurm):
    script = f'touch begun; {GATE}; exec "$@"'
    flags = ["--nnodes", 2, site.script(WHERE)]
    job = site.start(*flags, prefix=[*SALLOC, "-N3", "sh", "-c", script, "sh"])
    job.marked("begun")
    slurm.kill("node2")
    assert sorted(line.split()[2] for line in job.finish().stdout.splitlines()) == [
        "node1",
        "node3",
    ]
