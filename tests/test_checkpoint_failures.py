"""Checkpoints that cannot be written, or that must not displace a good one."""

import math
import subprocess

import pytest
import torch
from training_rig import COUNTING, install, saved_weights

pytestmark = pytest.mark.usefixtures("preloading", "without_snapshots")

TWO = ("--nproc-per-node", 2)
ALONE = {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
# `before_write(step)` runs on the writer's thread, in each rank that writes a file.
SPYING = """
    from remuster._training.checkpoint import layouts
    write = layouts.write
    layouts.write = lambda path, layout, state, *rest: before_write(state["step"]) or write(path, layout, state, *rest)
"""
SHARD = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    state = remuster.State(checkpoint_dir="ckpt", checkpoint_every=4, keep=1)
    def shard():
        net = torch.nn.Linear(4, 4)
        fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        sgd = torch.optim.SGD(net.parameters(), lr=0.1)
        state.register(model=net, optimizer=sgd)
        return net, lambda: (sgd.zero_grad(), net(torch.ones(4)).sum().backward(), sgd.step())
"""


def kept(site):
    return sorted(path.name for path in site.path.glob("ckpt/[!.]*"))


def test_a_job_whose_disk_is_full_at_the_end_fails_without_a_restart(site):
    script = """
        ballast = torch.nn.Linear(512, 512)
        state = saving(None, ballast=ballast)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for _ in state.steps(5):
                step(ddp)
            RANK or print("the code after the loop has run")
        train()
    """
    (site / "ckpt").mkdir()
    mount = "mount -t tmpfs -o size=256k tmpfs ckpt"
    if subprocess.run(["unshare", "-m", "sh", "-c", mount], cwd=site.path, check=False).returncode:
        pytest.skip("a mount namespace needs root")
    prefix = ("unshare", "-m", "sh", "-c", f'{mount} && exec "$@"', "sh")
    job = site.run(*TWO, site.script(COUNTING, script), prefix=prefix, code=1)
    assert "the last checkpoint, of step 5, was not written: [Errno 28]" in job.stderr
    assert job.stdout == "the code after the loop has run\n"
    assert (site.report()["phase"], site.report()["attempts"]) == ("Failed", 1)
    assert site.incidents("action")[-1] == "fail"


def test_under_plain_python_too_the_last_checkpoint_must_be_written(site):
    script = """
        def before_write(step):
            raise OSError("the disk has gone")
        state = saving(None)
        @remuster.recoverable(state)
        def train():
            for number in state.steps(3):
                step()
                if number == 1: break
        train()
    """
    install(site)
    result = site.call(site.script(COUNTING, SPYING, script), program="python", env=ALONE)
    assert (result.returncode, "the last checkpoint" in result.stderr) == (1, True)


def test_earlier_failures_are_incidents_and_a_passing_one_at_the_end_is_tried_again(site):
    script = """
        failing = [2, 2, 2, 4, 4, 4, 6]
        def before_write(step):
            if step in failing:
                failing.remove(step)
                raise OSError("the disk has gone")
        state = saving(None)
        @remuster.recoverable(state, backend="gloo")
        def train(*totals):
            ddp = remuster.ddp(model)
            for total in totals:
                for _ in state.steps(total):
                    step(ddp)
        train(2, 3)
        train(4, 6)
    """
    site.run(*TWO, site.script(COUNTING, SPYING, script))
    assert site.incidents("kind", "action") == [("checkpoint", "none")] * 2
    assert saved_weights(site) == {3: 3, 6: 6}


def test_one_rank_that_cannot_write_its_shard_fails_the_job(site):
    script = """
        def before_write(step):
            if step == 6:
                import torch.distributed.checkpoint as dcp
                def fail(*_):
                    raise OSError("the disk has gone")
                dcp.FileSystemWriter.write_data = fail if RANK else dcp.FileSystemWriter.write_data
        @remuster.recoverable(state, backend="gloo")
        def train():
            _, update = shard()
            for _ in state.steps(6):
                update()
        train()
    """
    job = site.run(*TWO, site.script(COUNTING, SPYING, SHARD, script), code=1)
    assert "of step 6, was not written: on rank 1: the disk has gone" in job.stderr
    assert (kept(site), site.report()["attempts"]) == (["step-000000004"], 1)


def test_the_last_checkpoint_is_written_even_if_its_writer_dies_in_the_middle(site):
    script = """
        before_write = lambda _step: None if ATTEMPT else die()
        state = saving(None)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for _ in state.steps(5):
                step(ddp)
        train()
    """
    site.run(*TWO, site.script(COUNTING, SPYING, script))
    assert (site.incidents("strategy"), saved_weights(site)) == (["recover-in-place"], {5: 5})


def test_ruined_weights_are_set_aside_and_the_next_job_resumes_from_before(site):
    script = """
        state = saving(keep=1)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp, restarts = remuster.ddp(model), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            for number in state.steps(40):
                if sys.argv[1] == "ruin":
                    number == 15 and (written(10), model.weight.data.fill_(float("inf")))
                    # Its replacement has never seen the weights finite.
                    (RANK, restarts, number) == (0, 0, 17) and die()
                step(ddp)
        train()
    """
    job = site.run(*TWO, site.script(COUNTING, script), "ruin")
    assert site.incidents("kind", "action") == [("signal", "resume"), ("numerics", "none")]
    assert "not finite at step 20: `model.weight` is" in job.stderr
    ((step, weight),) = saved_weights(site, "nonfinite").items()
    assert (saved_weights(site), step, math.isfinite(weight)) == ({10: 10}, 40, False)
    assert "resuming at step 10" in site.run(*TWO, "train.py", "mended").stderr
    assert saved_weights(site) == {40: 40}


def test_a_dump_does_not_displace_a_finite_checkpoint(site):
    script = """
        state = saving(keep=1)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for number in state.steps(19):
                number == 12 and (written(10), model.weight.data.fill_(float("nan")))
                assert (RANK, number) != (1, 15)
                step(ddp)
        train()
    """
    site.run(*TWO, "--max-restarts", 0, site.script(COUNTING, script), code=1)
    assert kept(site) == ["nonfinite-000000015", "step-000000010"]
    assert "numerics" in site.incidents("kind")


def test_one_ruined_shard_is_enough(site):
    script = """
        @remuster.recoverable(state, backend="gloo")
        def train():
            net, update = shard()
            for number in state.steps(9):
                update()
                (RANK, number) == (1, 6) and net.bias.data.to_local().fill_(float("nan"))
        train()
    """
    site.run(*TWO, site.script(COUNTING, SHARD, script))
    assert kept(site) == ["nonfinite-000000009", "step-000000004"]
    assert site.incidents("kind") == ["numerics"]


def test_ruined_statistics_of_a_norm_layer_count_as_weights(site):
    script = """
        norm = torch.nn.BatchNorm1d(1)
        state = saving(norm=norm)
        @remuster.recoverable(state)
        def train():
            for number in state.steps(3):
                step(); norm(torch.full((2, 1), float("nan")))
        train()
    """
    site.run(site.script(COUNTING, script))
    assert (kept(site), site.incidents("kind")) == (["nonfinite-000000003"], ["numerics"])


def test_what_is_meant_to_be_infinite_is_no_incident(site):
    script = """
        masked = torch.nn.Linear(1, 1)
        masked.bias.data.fill_(-float("inf"))
        masked.register_buffer("least", torch.zeros(1))
        odd = {"empty": torch.nn.Parameter(torch.empty(0)), "complex": torch.nn.Parameter(torch.ones(2) * 1j)}
        best = {"loss": torch.tensor(0.0)}
        state = saving(masked=masked, best=best, odd=odd)
        @remuster.recoverable(state)
        def train():
            for number in state.steps(int(sys.argv[1])):
                step(); masked.least.fill_(float("inf")); best["loss"].fill_(float("nan"))
        train()
    """
    site.script(COUNTING, script)
    for total in (3, 6):
        site.run("train.py", total)
        assert site.incidents("kind") == []
    assert saved_weights(site) == {3: 3, 6: 6}


def test_the_writer_uses_the_ranks_own_gpu_and_waits_for_each_copy(site):
    # On the writer's thread torch is told that there are GPUs, of which this rank has the second.
    script = """
        import threading
        from torch.distributed.checkpoint import filesystem
        is_writer = lambda: threading.current_thread().name == "remuster-writer"
        def for_the_api(answer, otherwise):
            return lambda: answer if sys._getframe(1).f_globals["__name__"].endswith(".writer") else otherwise()
        torch.cuda.is_initialized = for_the_api(True, torch.cuda.is_initialized)
        torch.cuda.current_device = for_the_api(1, torch.cuda.current_device)
        torch.cuda.is_available = lambda: is_writer() and sys._getframe(1).f_globals is vars(filesystem)
        devices = []
        torch.cuda.set_device = lambda device: is_writer() and devices.append(device)
        filesystem._OverlappingCpuLoader = lambda *_, **__: 1 / 0
        def before_write(_step):
            assert devices.pop() == 1
        @remuster.recoverable(state, backend="gloo")
        def train():
            _, update = shard()
            for _ in state.steps(6):
                update()
        train()
    """
    site.run(*TWO, site.script(COUNTING, SPYING, SHARD, script))
    assert (kept(site), site.incidents("kind")) == (["step-000000006"], [])


def test_a_state_is_not_written_after_a_collective_was_aborted(site):
    script = """
        from remuster._training import group, session
        def aborted():
            raise dist.DistBackendError("NCCL has aborted a collective")
        state = saving(2)
        @remuster.recoverable(state, in_process=False)
        def train():
            for number in state.steps(9):
                step()
                if number == 3:
                    written(2); model.weight.data.fill_(12345)
                    session.Process.group.asynchronous, group._catch_up = True, aborted
        train()
    """
    job = site.run("--max-restarts", 0, site.script(COUNTING, script), code=1)
    assert (saved_weights(site), "aborted a collective" in job.stderr) == ({2: 2}, True)


def test_a_state_with_no_directory_does_not_start_over_beside_the_scripts_own_checkpoint(site):
    script = """
        state = remuster.State(model=model, optimizer=optimizer)
        @remuster.recoverable(state)
        def train():
            for number in state.steps(9):
                step()
                number % 2 and torch.save(model.state_dict(), "best.pt")
                (ATTEMPT, number) == (0, 6) and die()
        train()
    """
    job = site.run(site.script(COUNTING, script), code=1)
    assert "started over without reading its checkpoint" in job.stderr
    assert torch.load(site / "best.pt")["weight"].item() == 6
