"""Snapshots of a hand-written loop: every layout, lost nodes, memory, damage and the last save."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest
from framework_rig import Script, kills
from rig import until
from training_rig import COUNTING, saved_weights

SHARDED = {"layouts": ["fsdp"]}
SAVING = {"state": {"checkpoint_dir": "ckpt", "checkpoint_every": 10}}
WAIT = [["end", 15, 0, "wait"]]


@pytest.fixture
def loop(site):
    return Script(site, "loop")


def buffers(agent):
    """The paths of the agent's buffers, each with its bytes. Its descriptors come and go."""
    found = {}
    for path in Path(f"/proc/{agent}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "remuster-snapshot" in os.readlink(path):
                found[path] = path.stat().st_blocks * 512
    return found


def held(agent):
    return sum(buffers(agent).values())


def test_every_layout_goes_on_from_memory_and_from_a_replica_with_the_same_bits(loop, unprotected):
    options = {"layouts": ["ddp", "fsdp", "hsdp", "tensor", "zero", "own"], "steps": 20}
    faults = [*kills(("update", 5), ("end", 9)), *WAIT]
    job = loop.start(
        "--local-nodes", 2, "--spares", 1, "--nproc-per-node", 2, faults=faults, **options
    )
    loop.pause_at(2)
    loop.site.inject("node-loss", "--node", "n0")
    job.wait()
    assert loop.results() == unprotected("loop", 4, **options)
    assert (loop.origins(), loop.site.incidents("inexact")) == (
        ["memory", "memory", "replica"],
        [[]] * 3,
    )
    assert loop.redone_max() <= 2


def test_a_node_and_its_replica_lost_together_fall_to_the_disk(loop, unprotected):
    job = loop.start("--local-nodes", 3, faults=WAIT, **SHARDED, **SAVING)
    loop.pause_at(0)
    until((loop.site / "ckpt/step-000000010").exists)
    loop.lose_agents(1, 2)
    assert (
        "no snapshot has every rank's part, so training goes back to the disk" in job.wait().stderr
    )
    assert (loop.origins()[-1], loop.first_steps()[-1]) == ("checkpoint", 11)
    assert loop.results() == unprotected("loop", 3, **SHARDED)


@pytest.mark.parametrize(
    ("layout", "origin", "notice"),
    [
        ("ddp", "memory", "is replicated, so it serves 2 as well"),
        ("fsdp", "checkpoint", "does not fit these 2"),
    ],
)
def test_a_job_that_shrinks_says_whether_its_snapshot_serves(loop, layout, origin, notice):
    job = loop.start("--local-nodes", 3, "--nnodes", "2:3", faults=WAIT, layouts=[layout], **SAVING)
    loop.pause_at(0)
    until((loop.site / "ckpt/step-000000010").exists)
    loop.site.inject("node-loss", "--node", "n2")
    assert notice in job.wait().stderr
    assert loop.origins() == [origin]
    assert "from 3 to 2 ranks" in loop.site.incident()["inexact"][0]


def test_a_sick_node_and_a_preempted_one_are_left_with_no_step_lost_and_no_disk(loop, unprotected):
    job = loop.start(
        "--local-nodes", 3, "--spares", 2, pause=0.05, steps=100, snapshots=1000, **SHARDED
    )
    for attempt, (fault, node) in enumerate([("sick", "n1"), ("preempt", "n0")]):
        job.until(lambda attempt=attempt: any(line["attempt"] == attempt for line in loop.lines()))
        job.until(lambda: None not in loop.origins())
        loop.site.inject(fault, "--node", node)
    job.wait()
    assert (loop.origins(), loop.redone_max()) == (["replica"] * 2, 0)
    assert loop.results() == unprotected("loop", 3, steps=100, **SHARDED)


def test_a_damaged_snapshot_is_not_restored(loop, unprotected):
    job = loop.start("--nproc-per-node", 3, faults=WAIT, **SHARDED, **SAVING)
    loop.pause_at(0)
    until((loop.site / "ckpt/step-000000010").exists)
    for path in buffers(loop.agent()):
        with path.open("r+b") as file:
            file.write(b"\xff" * 4)
    loop.site.inject("kill", "--rank", 1)
    assert "cannot restore its snapshot: it does not match its checksum" in job.wait().stderr
    assert (loop.origins(), loop.results()) == (["checkpoint"], unprotected("loop", 3, **SHARDED))


def test_a_restored_state_that_fails_again_at_once_is_given_up_for_ever_earlier_ones(loop):
    job = loop.run(faults=[["end", 16, 0, "raise"]] * 3, **SAVING)
    steps = [line.split()[4] for line in job.stderr.splitlines() if "resuming at step" in line]
    assert steps == ["15,", "14,", "10,"]


def test_kills_while_a_snapshot_is_restored_do_not_go_back_further(loop):
    loop.run(faults=[["end", 16, 0, "SIGKILL"]] * 3, **SAVING)
    assert loop.first_steps() == [1, 16, 16, 16]


@pytest.mark.parametrize(
    "options", [{"decays": True}, {"calls": True}, {"dcp": True, **SHARDED}], ids=str
)
def test_other_loops_end_with_the_same_bits(loop, unprotected, options):
    loop.run(
        "--nproc-per-node", 2, faults=kills(("end", 3), ("update", 12), ("end", 21)), **options
    )
    assert (loop.origins(), loop.results()) == (["memory"] * 3, unprotected("loop", 2, **options))
    assert loop.redone_max() <= 2


def test_accelerate_goes_on_within_an_epoch_and_between_two(site, unprotected):
    script = Script(site, "accelerate")
    script.run("--nproc-per-node", 3, faults=kills(("end", 10), ("end", 14), ("end", 32)))
    assert (script.results(), site.incidents("inexact")) == (unprotected("accelerate", 3), [[]] * 3)
    assert script.first_steps() == [1, 9, 13, 31]


def test_a_job_whose_budget_is_spent_saves_its_snapshot_for_the_next(loop, unprotected):
    flags = ("--nproc-per-node", 3, "--max-restarts", 0)
    job = loop.run(*flags, faults=kills(("end", 16)), code=1, **SHARDED, **SAVING)
    assert "saved a checkpoint at step 15" in job.stderr
    assert (len(loop.site.report()["attempt_history"]), loop.lines()[-1]["step"]) == (1, 16)
    assert "resuming at step 15" in loop.run(*flags, **SHARDED, **SAVING).stderr
    assert loop.results() == unprotected("loop", 3, **SHARDED)


def test_a_job_that_is_told_to_end_while_it_restarts_saves_its_snapshot(site, preloading):
    script = """
        dist.init_process_group("gloo")
        if ATTEMPT == 1 and not os.path.exists(f"ready-1-{RANK}"):
            # The other node must wait for this one.
            RANK and signal.signal(signal.SIGTERM, lambda *_: (time.sleep(6), os._exit(1)))
            ready()
            wait_for("the signal")
        for number in saving(every=100).steps(99):
            step()
            dist.barrier()
            (number, RANK) == (7, 1) and die()
    """
    flags = ("--local-nodes", 2, "--snapshots", 1, "--shutdown-timeout", 200)
    job = site.start(*flags, site.script(COUNTING, script))
    job.ready(2, attempt=1)
    job.process.send_signal(signal.SIGTERM)
    assert "saved a checkpoint at step 7" in job.wait(143).stderr
    assert (saved_weights(site), site.report()["attempts"]) == ({7: 7}, 2)


MANY_WEIGHTS = """
import threading, torch, torch.distributed as dist, remuster
dist.init_process_group("gloo")
model = torch.nn.ParameterList(torch.zeros(3, 50) if n % 2 else torch.zeros(50, 3).t() for n in range(64))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = remuster.State(model=model, optimizer=optimizer, checkpoint_dir="ckpt", checkpoint_every=int(sys.argv[1]))
def update():
    (-sum(weight.sum() for weight in model)).backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
"""


def test_a_change_that_torch_does_not_count_enters_no_earlier_snapshot(site, preloading):
    script = """
        copy, changed = torch._foreach_copy_, threading.Event()
        def late(*arguments, **options):
            (ATTEMPT, state.step) == (0, 7) and changed.wait()
            copy(*arguments, **options)
        torch._foreach_copy_ = late
        for number in state.steps(9):
            if number == 7:
                model[41].data.add_(100)
                changed.set()
            update()
            (ATTEMPT, number) == (0, 7) and die()
        print(model[41].mean().item())
    """
    job = site.run("--snapshots", 1, site.script(MANY_WEIGHTS, script), 100)
    assert (job.stdout, site.incident()["restored_from"]) == ("109.0\n", "memory")


def test_a_weight_that_comes_to_differ_between_ranks_is_never_taken_from_a_peer(site, preloading):
    script = """
        for number in state.steps(9):
            ATTEMPT and mark(f"restored-{RANK}", (number, model[41].mean().item()))
            ATTEMPT and (dist.barrier(), os._exit(0))
            update()
            if (RANK, number) == (0, 5):
                model[41].data[-1].add_(300)
            (RANK, number) == (1, 8) and die()
    """
    site.run("--nproc-per-node", 2, "--snapshots", 1, site.script(MANY_WEIGHTS, script), 100)
    restored = [(site / f"restored-{rank}").read_text() for rank in range(2)]
    assert restored == ["(8, 108.0)", "(8, 8.0)"]


def test_a_checkpoint_is_made_from_the_snapshot_while_training_goes_on(site, preloading):
    import torch

    script = """
        from remuster._snapshots.reading import Snapshot
        read = Snapshot.tensor
        def late(snapshot, index):
            wait_for("stepped")
            mark(f"read-{index}")
            return read(snapshot, index)
        Snapshot.tensor = late
        for number in state.steps(7):
            update()
            number == 5 and mark("stepped")
    """
    site.run("--nproc-per-node", 2, "--snapshots", 1, site.script(MANY_WEIGHTS, script), 4)
    saved = torch.load(site / "ckpt/step-000000004/state.pt")["model"].values()
    found = [(weight.stride(), weight.unique().tolist()) for weight in saved]
    assert found == [((1, 3), [4]), ((50, 1), [4])] * 32
    assert len(list(site.path.glob("read-*"))) == 64


def test_a_node_keeps_replicated_state_twice_and_its_neighbours_twice_whatever_its_ranks(loop):
    width = 1000
    state = 3 * 2 * width * (width + 1) * 4
    job = loop.start("--local-nodes", 2, "--nproc-per-node", 2, faults=WAIT, width=width, steps=16)
    loop.pause_at(0)
    agent = loop.agent()
    until(lambda: held(agent) >= 4 * state)
    assert held(agent) < 4.2 * state

    # A stranger at any of the agent's ports gets none of it, and disturbs nothing.
    for line in loop.site.call("-Hltnp", program="ss").stdout.splitlines():
        if f"pid={agent}," in line and "127.0.0.1:" in line:
            with socket.create_connection(
                ("127.0.0.1", int(line.split()[3].rpartition(":")[2]))
            ) as stranger:
                stranger.sendall(
                    b'{"Fetch": {"id": {"generation": 1, "call": 0, "step": 14}, "ranks": {"start": 0, "end": 2}}}\n'
                )
                stranger.shutdown(socket.SHUT_WR)
                assert len(stranger.makefile("rb").read()) < 100
    loop.go(0)
    job.wait()
    assert (loop.site.report()["incidents"], loop.site.processes()) == ([], [])


@pytest.mark.parametrize("is_late", [False, True], ids=["from the start", "later"])
def test_snapshots_give_way_when_memory_is_short(memory_cgroup, loop, is_late):
    # The state is 150 MB, so two snapshots take 300 MB, and ask for as much again to stay free.
    group = memory_cgroup("8G")
    enter = ("sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh")
    step = 4 if is_late else 1
    job = loop.start(faults=[["end", step, 0, "wait"]], width=2500, steps=6, prefix=enter)
    loop.pause_at(0)
    agent = loop.agent()
    until(lambda: not is_late or held(agent) > 300e6)
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    in_use = sum(int(stat.get(name, 0)) for name in ("rss", "anon", "shmem"))
    memory_cgroup(in_use + (150 if is_late else 250) * 1_000_000)
    until(lambda: not is_late or "takes no snapshots" in job.stderr)
    until(lambda: held(agent) == 0, "the agent to give its memory back")
    loop.go(0)
    assert "takes no snapshots, since" in job.wait().stderr
    assert loop.site.report()["incidents"] == []


def test_auto_takes_one_at_every_slow_step_and_off_takes_none(loop):
    loop.run(faults=kills(("end", 4)), pause=1, steps=4, snapshots="auto", patient=True)
    assert loop.first_steps() == [1, 4]
    for name in ("fault-0", "steps.log"):
        (loop.site / name).unlink()
    loop.run(faults=kills(("end", 4)), steps=4, snapshots="off")
    assert (loop.first_steps(), loop.origins()) == ([1, 1], [None])


def test_on_a_backend_like_nccl_kills_a_hang_and_a_notice_change_no_bit(loop, unprotected):
    faults = [
        *kills(("update", 5), ("end", 9)),
        ["end", 12, 1, "SIGTERM"],
        ["update", 16, 0, "wait"],
    ]
    options = {"layouts": ["ddp", "fsdp"], "steps": 20}
    flags = ("--nproc-per-node", 2, "--hang-timeout", "6s")
    loop.run(*flags, faults=faults, stand_in=True, **SAVING, **options)
    assert loop.results() == unprotected("loop", 2, **options)
    assert loop.site.incidents("rank", "kind") == [
        (0, "signal"),
        (1, "signal"),
        (1, "preempted"),
        (0, "hang"),
    ]
    assert loop.redone_max() <= 2
