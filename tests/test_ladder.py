"""The strategies on one machine: each loses no step, and changes no bit."""

import os
import signal
import sys

import pytest
from rig import ROOT, parent, pick
from training_rig import DIE, SAVING, install

THREE = ("--nproc-per-node", 3)
TRANSIENT = "raise remuster.TransientError('the link flapped')"
PLACES = ["top", "forward", "backward", "update"]


def test_a_dead_rank_is_replaced_wherever_in_a_step_it_dies(trainer):
    faults = [[n % 3, n, 3 + 3 * n, place, DIE] for n, place in enumerate(PLACES)]
    faults.append([0, 4, None, "end", DIE])
    # As by default, the survivors have started cold and the newcomers warm.
    del trainer.site.env["REMUSTER_PRELOAD"]
    trainer.start(*THREE, faults=faults).wait()
    assert trainer.is_exact()
    rows = trainer.incidents("rank", "action", "strategy", "steps_lost", "inexact")
    assert rows == [(fault[0], "resume", "recover-in-place", 0, []) for fault in faults]
    assert (trainer.repeats(), len(trainer.pids(1)), trainer.site.report()["attempts"]) == (0, 2, 1)
    phases, downtime = trainer.incidents("phases_ms", "downtime_ms")[0]
    assert list(phases) == ["detect", "stop", "start", "connect", "restore", "step"]
    assert sum(phases.values()) == downtime
    assert "resumed by recover-in-place" in trainer.site.call("report").stdout
    assert "Traceback" not in trainer.job.stderr


def test_a_passing_error_is_retried_once_and_then_its_rank_is_replaced(trainer):
    faults = [
        [1, 0, 4, "forward", TRANSIENT],
        [2, 1, 8, "update", "raise torch.OutOfMemoryError('CUDA out of memory')"],
        [0, 2, 12, "top", TRANSIENT],
        [0, 3, 12, "top", TRANSIENT],
        [1, 4, 16, "backward", "1 / 0"],
    ]
    trainer.start(*THREE, faults=faults).wait()
    assert trainer.is_exact()
    assert trainer.incidents("strategy") == ["retry"] * 3 + ["recover-in-place"] * 2
    assert [len(trainer.pids(rank)) for rank in range(3)] == [2, 2, 1]
    assert "ZeroDivisionError" in trainer.incidents("detail")[-1]


@pytest.mark.parametrize("in_process", [True, False])
def test_no_garbage_from_an_asynchronous_collective_is_ever_trained_on(trainer, in_process):
    """On the stand-in for NCCL, a survivor spins until it is aborted, and its buffers then hold garbage."""
    faults = [[1, 0, 4, "forward", DIE], [2, 1, 8, "forward", TRANSIENT], [0, 2, 12, "update", DIE]]
    options = {"stand_in": True, "steps": 16}
    trainer.start(*THREE, faults=faults, recoverable={"in_process": in_process}, **options).wait()
    assert trainer.is_exact(**options)
    assert trainer.incidents("rank") == [1, 2, 0]
    live = ["recover-in-place", "retry", "recover-in-place"]
    assert (trainer.incidents("strategy") == live) == in_process


def test_an_abort_from_another_thread_never_crashes_a_rank_in_mid_collective(site):
    install(site)
    site.env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    site.env |= {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0", "OMP_NUM_THREADS": "1"}
    script = """
        import contextlib, gc, threading, torch, stand_in
        from remuster._training.group import Group
        from remuster._training.link import Orders
        gc.freeze()
        for number in range(500):
            group = Group(Orders(), stand_in.NAME, None)
            group.form(True, [])
            threading.Timer(number % 20 / 10_000, group.abort).start()
            with contextlib.suppress(RuntimeError, KeyError, ValueError):
                while not group.aborted:
                    torch.distributed.all_reduce(torch.ones(8))
            group.close()
        # The stand-in's abandoned threads would not survive the interpreter's shutdown.
        os._exit(0)
    """
    done = site.call(site.script(script), program=sys.executable)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_collective_that_times_out_is_retried(trainer):
    slow = "import datetime; dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))"
    faults = [[0, 0, 5, "top", slow], [1, 0, 5, "forward", "time.sleep(1)"]]
    trainer.start(*THREE, faults=faults).wait()
    assert trainer.is_exact()
    assert trainer.incidents("rank", "strategy") == [(None, "retry")]


def test_survivors_are_freed_from_a_collective_with_a_hung_rank(trainer):
    faults = [[0, 0, 5, "forward", "die(signal.SIGSTOP)"], [2, 1, 9, "top", "time.sleep(600)"]]
    trainer.start(*THREE, "--hang-timeout", 3, faults=faults).wait()
    assert trainer.is_exact()
    rows = trainer.incidents("kind", "rank", "strategy")
    assert rows == [("hang", 0, "recover-in-place"), ("hang", 2, "recover-in-place")]
    assert len(trainer.pids(1)) == 1


def test_a_survivor_that_does_not_stop_is_replaced_too(trainer):
    faults = [
        [0, 0, 5, "top", "wait_for('never')"],
        [1, 0, 5, "top", f"wait_for('awaiting-never'); {DIE}"],
    ]
    trainer.start(*THREE, faults=faults).wait()
    assert (trainer.is_exact(), trainer.incidents("strategy")) == (True, ["recover-in-place"])
    assert [len(trainer.pids(rank)) for rank in range(3)] == [2, 2, 1]


def test_faults_during_a_recovery_are_recovered_too(trainer):
    faults = [
        [2, 0, 5, "top", DIE],
        [2, 1, None, "start", DIE],
        [0, 2, None, "load", DIE],
        [2, 3, None, "enter", DIE],
        [0, 4, 9, "top", DIE],
        [2, 4, 9, "top", DIE],
    ]
    trainer.start(*THREE, faults=faults).wait()
    assert trainer.is_exact()
    assert (len(trainer.pids(1)), trainer.repeats()) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3, "workers": 1},
        {"inside": True, "reduce": True},
        {"loops": [6, 12, 18]},
    ],
    ids=["accumulation-and-workers", "built-inside", "nested-loops"],
)
@pytest.mark.usefixtures("without_snapshots")
def test_other_shapes_of_loop_are_exact_from_a_peer_and_from_a_checkpoint(trainer, options):
    faults = [
        [1, 0, 4, "backward", DIE],
        [2, 1, 6, "between", DIE] if "loops" in options else [2, 1, 5, "update", DIE],
        [0, 2, 12, "top", DIE],
        [None, 3, 16, "top", f"dist.barrier(); {DIE}"],
    ]
    state = {**SAVING, "checkpoint_every": 6}
    trainer.start(*THREE, faults=faults, state=state, **options).wait()
    assert trainer.is_exact(**options)
    assert trainer.incidents("strategy")[:3] == ["recover-in-place"] * 3
    assert trainer.incidents("strategy")[-1] == "exit"
    assert trainer.incidents("steps_lost")[0] == (1 if "accumulate" in options else 0)


def test_without_undo_a_rank_that_dies_after_its_update_is_said_to_be_in_doubt(trainer):
    faults = [[1, 0, 4, "forward", DIE], [2, 1, 8, "update", f"time.sleep(1); {DIE}"]]
    faults.append([0, 2, 12, "update", f"time.sleep(1); {TRANSIENT}"])
    trainer.start(*THREE, faults=faults, state={"undo": False}).wait()
    first, second, _ = trainer.incidents("inexact")
    assert (first, "rank 2 are as after its forward pass in step 8" in second[0]) == ([], True)
    assert "not exact" in trainer.job.stderr
    # The weights are exact all the same; only the rank's own sum of losses is a peer's.
    assert [r[:2] for r in trainer.results()] == [r[:2] for r in trainer.expected()]


def test_a_plain_ddp_wrapper_recovers_but_is_said_not_to_be_exact(trainer):
    trainer.start(*THREE, faults=[[1, 0, 4, "forward", DIE]], plain=True).wait()
    ((strategy, (note,)),) = trainer.incidents("strategy", "inexact")
    assert (strategy, "remuster.ddp" in note) == ("recover-in-place", True)


@pytest.mark.parametrize(("strategies", "lost"), [("dump", 0), ("exit", 5)])
def test_the_strategies_can_be_limited(trainer, strategies, lost):
    # The checkpoint of step 10 is written in the background.
    written = "\nwhile not os.path.exists('ckpt/step-000000010'): time.sleep(0.01)\n"
    faults = [
        [0, 0, 15, "top", f"dist.barrier(){written}{DIE}"],
        [None, 0, 15, "top", "dist.barrier()"],
    ]
    trainer.start(
        *THREE, "--strategies", strategies, "--snapshots", "off", faults=faults, state=SAVING
    ).wait()
    assert trainer.is_exact()
    assert trainer.incidents("action", "strategy", "steps_lost") == [("restart", strategies, lost)]
    assert trainer.repeats() == lost


def test_a_job_that_must_fail_saves_first_and_its_next_run_goes_on(trainer):
    faults = [[1, None, 7, "forward", "raise ValueError('bad batch')"]]
    job = trainer.start(*THREE, "--max-restarts", 1, faults=faults, state=SAVING).wait(1)
    assert trainer.incidents("action", "strategy") == [
        ("resume", "recover-in-place"),
        ("fail", "dump"),
    ]
    assert ("ValueError: bad batch" in job.stderr.splitlines()[-2], trainer.checkpoints()) == (
        True,
        [7],
    )
    assert "resuming at step 7" in trainer.start(*THREE, state=SAVING).wait().stderr
    assert trainer.is_exact()


@pytest.mark.parametrize("target", ["launcher", "everything"])
def test_on_sigterm_all_stop_at_one_boundary_though_one_is_slow(trainer, target):
    job = trainer.start(*THREE, faults=[[1, 0, 7, "forward", "wait_for('on')"]], state=SAVING)
    job.marked("awaiting-on")
    ranks = [trainer.pids(rank)[0] for rank in range(3)]
    for pid in [*ranks, parent(ranks[0])] * (target == "everything") + [job.process.pid]:
        os.kill(pid, signal.SIGTERM)
    job.until(lambda: trainer.site.report()["phase"] == "Aborting")
    (trainer.site / "on").touch()
    job.wait(143)
    (saved,) = trainer.checkpoints()
    last = {line["rank"]: line["step"] for line in trainer.lines()}
    assert (saved >= 8, last) == (True, dict.fromkeys(range(3), saved - 1))
    assert trainer.incidents("kind", "strategy", "charged", "steps_lost") == [
        ("preempted", "dump", False, 0)
    ]
    assert (set(trainer.site.health().values()), trainer.site.processes()) == ({"healthy"}, [])
    trainer.start(*THREE, state=SAVING).wait()
    assert (trainer.is_exact(), trainer.repeats()) == (True, 0)


def test_on_sigterm_a_rank_that_never_reaches_the_boundary_does_not_prevent_the_dump(trainer):
    faults = [[1, 0, 7, "forward", "wait_for('never')"]]
    job = trainer.start(*THREE, "--shutdown-timeout", 20, faults=faults, state=SAVING)
    job.marked("awaiting-never")
    job.process.terminate()
    job.wait(143)
    assert trainer.checkpoints() == [7]


def test_sigterm_to_one_rank_saves_and_restarts_for_nothing(trainer):
    faults = [[1, 0, 7, "forward", "die(signal.SIGTERM); wait_for_pause()"]]
    trainer.start(*THREE, faults=faults, state=SAVING).wait()
    assert trainer.incidents("kind", "strategy", "charged") == [("preempted", "dump", False)]
    assert (trainer.is_exact(), trainer.repeats()) == (True, 0)


@pytest.mark.usefixtures("without_snapshots")
def test_a_copy_that_is_too_slow_gives_way_to_a_checkpoint(trainer):
    faults = [[2, 0, 7, "top", DIE], [2, 1, None, "load", "time.sleep(600)"]]
    flags = ("--recovery-timeout", 8, "--hang-timeout", 2)
    trainer.start(*THREE, *flags, faults=faults, state=SAVING).wait()
    incident = trainer.site.incident()
    assert incident["tried"] == [
        {"strategy": "recover-in-place", "error": "it took more than 8.0 s"}
    ]
    assert pick(incident, "strategy", "steps_lost") == ("dump", 0)
    assert incident["phases_ms"]["restore"] > 0
    assert "save" in incident["phases_ms"]
    assert trainer.is_exact()


@pytest.mark.parametrize("state", [{**SAVING, "checkpoint_every": 1}, {}], ids=["saved", "unsaved"])
@pytest.mark.usefixtures("without_snapshots")
def test_when_the_only_peer_dies_during_the_copy_no_weights_are_made_up(trainer, state):
    faults = [[1, 0, 15, "top", DIE], [0, 1, None, "send", DIE]]
    # A checkpoint is skipped while the one before it is being written.
    faults += [[0, 0, step, "top", "state._saver.wait()"] for step in (12, 14)]
    job = trainer.start("--nproc-per-node", 2, faults=faults, state=state, reseed=len(state)).wait()
    assert trainer.is_exact(2)
    strategy, lost = trainer.incidents("strategy", "steps_lost")[-1]
    assert strategy == "exit"
    assert ("begins again at step 0" in job.stderr, lost >= 14) == (not state, not state)


def test_a_controller_that_dies_in_the_middle_of_a_recovery_carries_it_on(trainer):
    faults = [[1, 0, 5, "top", DIE], [1, 1, None, "start", "wait_for('on')"]]
    job = trainer.start(*THREE, faults=faults)
    job.marked("awaiting-on")
    os.kill(*trainer.site.processes("remuster controller"), signal.SIGKILL)
    (trainer.site / "on").touch()
    job.wait()
    assert (trainer.is_exact(), trainer.incidents("strategy")) == (True, ["recover-in-place"])


def test_a_fault_after_training_goes_back_only_to_its_end(trainer):
    trainer.start(*THREE, faults=[[0, 0, None, "after", DIE]], state=SAVING).wait()
    assert (trainer.is_exact(), trainer.repeats(), trainer.incidents("strategy")) == (
        True,
        0,
        ["exit"],
    )
