"""The strategies that move a job between nodes."""

import collections
import os
import signal

import pytest
from rig import free_port, parent, state
from training_rig import SAVING

SPARED = ("--local-nodes", 3, "--spares", 1)
# From step 3 on, steps are slow, and these would outlast any test.
LONG = {"steps": 900}


def start(trainer, *flags, **options):
    trainer.start(*flags, dawdle=3, **LONG, **options)
    trainer.reach(3)


def test_a_lost_node_is_replaced_by_a_spare_and_then_by_itself(trainer):
    start(trainer, *SPARED)
    trainer.site.inject("node-loss", "--node", "n0")
    trainer.reach(0, rank=0, node="n3")
    trainer.recovered(1)
    os.kill(parent(trainer.pids(1)[0]), signal.SIGKILL)
    trainer.recovered(2)
    assert trainer.is_exact_so_far(**LONG)
    rows = trainer.incidents("node", "strategy", "charged", "steps_lost", "inexact")
    assert rows == [(node, "recover", False, 0, []) for node in ("n0", "n1")]
    assert len(trainer.pids(2)) == 1


def test_ranks_leave_a_node_with_a_bad_device_and_one_that_is_preempted(trainer):
    start(trainer, "--local-nodes", 3, "--spares", 2)
    trainer.site.inject("device", "--node", "n1")
    trainer.recovered(1)
    trainer.site.inject("preempt", "--node", "n2")
    trainer.recovered(2)
    assert (trainer.is_exact_so_far(**LONG), trainer.repeats()) == (True, 0)
    assert trainer.incidents("kind", "strategy") == [
        ("device", "recover"),
        ("preempted", "recover"),
    ]
    assert trainer.site.health()["n2"] == "healthy"


def test_sick_nodes_are_switched_one_at_a_time_while_training_goes_on(trainer):
    faults = [[0, 1, None, "start", "wait_for('on')"]]
    start(trainer, "--local-nodes", 3, "--spares", 2, faults=faults)
    for node in ("n0", "n1"):
        trainer.site.inject("sick", "--node", node)
    trainer.job.marked("awaiting-on")
    trainer.reach(trainer.lines()[-1]["step"] + 5, node="n0")
    (trainer.site / "on").touch()
    trainer.recovered(2)
    assert (trainer.is_exact_so_far(**LONG), len(trainer.lines())) == (True, len(trainer.losses()))
    assert trainer.incidents("node", "strategy") == [("n0", "hot-switch"), ("n1", "hot-switch")]
    moved_at = {node: trainer.reach(0, node=node)["step"] for node in ("n3", "n4")}
    assert (moved_at["n3"] != moved_at["n4"], len(trainer.pids(2))) == (True, 1)


def test_a_switch_whose_replacement_fails_is_called_off(trainer):
    start(trainer, *SPARED, faults=[[1, 1, None, "start", "1 / 0"]])
    trainer.site.inject("sick", "--node", "n1")
    trainer.job.until(lambda: "the switch is called off" in trainer.job.stderr)
    assert (trainer.is_exact_so_far(**LONG), trainer.incidents("action")) == (True, ["none"])


@pytest.mark.parametrize(
    ("flags", "code", "outcome"),
    [
        ((*SPARED, "--on-sick", "ignore"), 0, ("none", None)),
        ((*SPARED, "--on-sick", "save-and-exit"), 0, ("restart", "dump")),
        (("--local-nodes", 3, "--on-sick", "save-and-exit"), 1, ("fail", "dump")),
    ],
)
def test_a_sick_node_can_be_ignored_or_left_by_a_checkpoint(trainer, flags, code, outcome):
    start(trainer, *flags, state={**SAVING, "checkpoint_every": None})
    trainer.site.inject("sick", "--node", "n1")
    if outcome[0] == "restart":
        trainer.reach(0, node="n3")
        trainer.recovered(1)
    elif code:
        trainer.job.wait(code)
    else:
        trainer.job.until(lambda: trainer.incidents("kind"))
    assert trainer.is_exact_so_far(**LONG)
    assert (trainer.incidents("action", "strategy"), trainer.repeats()) == ([outcome], 0)
    assert len(trainer.checkpoints()) == (outcome[1] == "dump")


def test_with_no_node_to_go_to_the_survivors_save(trainer):
    flags = ("--local-nodes", 3, "--join-timeout", 30, "--rdzv-conf", "last_call_timeout=0.1")
    start(trainer, *flags, state={**SAVING, "checkpoint_every": None})
    trainer.site.inject("node-loss", "--node", "n0")
    trainer.job.until(trainer.checkpoints)
    trainer.job.process.terminate()
    trainer.job.wait(143)
    start(trainer, "--nproc-per-node", 3, state=SAVING)
    assert (trainer.is_exact_so_far(**LONG), trainer.repeats()) == (True, 0)


def test_a_job_shrinks_and_grows_back_and_sees_each_sample_once(trainer):
    meeting = ("--nnodes", "2:3", "--rdzv-backend", "c10d", "--rdzv-conf", "last_call_timeout=60")
    meeting += ("--rdzv-endpoint", f"localhost:{free_port()}")
    options = {"dawdle": 3, "steps": 1_000_000, "until_go_from": 40, "workers": 1}

    def launch(node):
        job = trainer.start(*meeting, "--node-name", node, **options)
        job.until(lambda: trainer.site.call("report").returncode == 0)
        return job

    host, guests = launch("a"), {node: launch(node) for node in "bc"}
    trainer.job = host
    middle = trainer.reach(3, rank=1)
    guests[middle["node"]].process.kill()
    shrunk = trainer.reach(0, size=2)["step"]
    launch(middle["node"])
    trainer.job = host
    trainer.reach(shrunk + 1, size=3)
    host.finish()

    strategy, lost, (note,) = trainer.incidents("strategy", "steps_lost", "inexact")[0]
    assert (strategy, lost, "from 3 to 2 ranks" in note) == ("elastic-training", 0, True)
    assert (len(trainer.pids(0)), trainer.site.report()["attempts"], state(middle["pid"])) == (
        1,
        1,
        None,
    )
    assert len({result[0] for result in trainer.results()}) == 1
    # A step that was undone counts as it was finished last.
    sizes = {line["step"]: line["size"] for line in trainer.lines()}
    kept = {
        (line["step"], line["rank"]): line["samples"]
        for line in trainer.lines()
        if line["size"] == sizes[line["step"]]
    }
    seen = [sample for key in sorted(kept) for sample in kept[key]]
    passes = [seen[start : start + 101] for start in range(0, len(seen) - 100, 101)]
    assert all(collections.Counter(each) == collections.Counter(range(101)) for each in passes)
    assert passes[0] != passes[1]
