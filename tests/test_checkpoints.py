"""Checkpoints of the training API: with and without remuster, torn, fenced and sharded."""

import json
import shutil
import signal

import pytest
import torch
from rig import PRELOAD, ROOT, STORED
from training_rig import DIE, SAVING, install

pytestmark = pytest.mark.usefixtures("preloading", "without_snapshots")

THREE = ("--nproc-per-node", 3)
ALONE = """\
import torch, remuster
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad(); model(torch.randn(4, 2)).sum().backward(); optimizer.step()
"""
SHARDED = """\
import hashlib, torch, torch.distributed as dist, remuster
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from remuster._training.session import Process
kind, directory, fault = sys.argv[1:]
state = remuster.State(checkpoint_dir=directory, checkpoint_every=4)
@remuster.recoverable(state, backend="gloo")
def train():
    torch.manual_seed(state.step)
    model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Dropout(), torch.nn.Linear(12, 6))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "fsdp":
        fully_shard(model, mesh=mesh)
    elif kind == "tensor":
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    state.register(model=model, optimizer=optimizer)
    for step in state.steps(12):
        if (RANK, ATTEMPT, step) == (1, 0, 6) and fault == "die":
            wait_for(f"{directory}/step-000000004"); die()
        if (RANK, ATTEMPT, step) == (0, 1, 8) and fault == "die":
            os.kill(os.getpid(), signal.SIGTERM)
            while not Process.orders.pausing:
                time.sleep(0.01)
        loss = (model(torch.randn(4, 6)) - RANK * (kind != "tensor")).square().sum()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        dist.barrier()
    whole = [p.full_tensor() if kind != "own" else p for p in model.parameters()]
    print(RANK, hashlib.md5(b"".join(p.detach().numpy().tobytes() for p in whole)).hexdigest())
train()
"""


def test_under_torchrun_the_same_script_recovers_from_its_checkpoints(trainer):
    install(trainer.site)
    written = "\nwhile not os.path.exists('ckpt/step-000000010'): time.sleep(0.01)\n"
    faults = [[0, 0, 15, "top", written + DIE]]
    result = trainer.call(
        "torchrun", "--standalone", *THREE, "--max-restarts", 1, faults=faults, state=SAVING
    )
    assert result.returncode == 0, result.stderr
    assert (trainer.is_exact(), "resuming at step 10" in result.stderr) == (True, True)


def test_under_plain_python_a_torn_checkpoint_falls_back_to_the_one_before(trainer):
    install(trainer.site)

    def run():
        # A checkpoint that was asked for is not skipped while the one before it is being written.
        faults = [[None, None, step, "top", "state.save()"] for step in (19, 24)]
        state = {**SAVING, "checkpoint_every": 5, "keep": 3}
        return trainer.call("python", state=state, faults=faults)

    assert run().returncode == 0
    assert (trainer.is_exact(1), trainer.checkpoints()) == (True, [20, 25, 30])
    saved = torch.load(trainer.site / "ckpt/step-000000030/state.pt", weights_only=True)
    assert (saved["step"], saved["model"]["0.weight"].shape) == (30, (48, 8))

    (trainer.site / "ckpt/step-000000030/manifest.json").write_text('{"form')
    flipped = trainer.site / "ckpt/step-000000025/state.pt"
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    (trainer.site / "final-0").unlink()
    stderr = run().stderr
    assert ("state.pt does not match its checksum" in stderr, "resuming at step 20" in stderr) == (
        True,
        True,
    )
    assert trainer.is_exact(1)

    newest, *older = sorted((trainer.site / "ckpt").glob("step-*"), reverse=True)
    manifest = newest / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"step": 30', '"step": 31'))
    for path in older:
        (path / "records.pt").unlink()
    assert "none of the 3 checkpoints" in run().stderr


def test_a_checkpoint_of_format_1_can_be_resumed(site):
    install(site)
    shutil.copytree(STORED / "checkpoint-1", site / "ckpt")
    shutil.copy(STORED / "checkpoint-1.py", site / "train.py")
    result = site.call("train.py", program="python")
    assert result.stdout == "3 [3.0, 3.0] 3 6 0.125 0.420571580830845\n", result.stderr


def test_training_goes_on_while_a_checkpoint_is_written_and_when_that_fails(site):
    loop = """
        import threading
        class Disk:
            def __reduce__(self):
                if threading.current_thread() is not threading.main_thread() and not os.path.exists("failed"):
                    wait_for("stepped"); mark("failed")
                    raise OSError("No space left on device")
                return Disk, ()
        state = remuster.State(model=model, optimizer=optimizer, extra={"": Disk()}, checkpoint_dir="ckpt")
        @remuster.recoverable(state)
        def train():
            for number in state.steps(6):
                step(); number == 1 and state.save(); number == 4 and mark("stepped")
        train()
    """
    job = site.run(site.script(ALONE, loop))
    assert "the checkpoint of step 2 was not written: No space left" in job.stderr
    assert site.incidents("kind", "action") == [("checkpoint", "none")]
    assert sorted(path.name for path in (site / "ckpt").iterdir()) == [".owner-1", "step-000000006"]


@pytest.mark.parametrize(
    ("kind", "layout"), [("fsdp", "sharded"), ("tensor", "sharded"), ("own", "per-rank")]
)
def test_state_that_no_peer_has_comes_back_from_checkpoints(site, kind, layout):
    def run(ranks, directory, fault, **options):
        return site.run("--nproc-per-node", ranks, "train.py", kind, directory, fault, **options)

    site.script(SHARDED)
    site.env["REMUSTER_PRELOAD"] += (
        ",torch.distributed.fsdp,torch.distributed.checkpoint.state_dict"
    )
    expected = sorted(run(2, "undisturbed", "none").stdout.splitlines())
    assert sorted(run(2, "ckpt", "die").stdout.splitlines()) == expected
    rows = [
        (incident["strategy"], incident["steps_lost"]) for incident in site.report()["incidents"]
    ]
    assert rows == [("exit", 2), ("dump", 0)]
    assert json.loads((site / "ckpt/step-000000012/manifest.json").read_text())["layout"] == layout
    if kind == "fsdp":
        assert run(3, "ckpt", "none").stdout.split()[1] == expected[0].split()[1]
    elif kind == "own":
        assert "cannot be loaded by 1" in run(1, "ckpt", "none", code=1).stderr


def test_the_examples_learn(site):
    site.env.update(PRELOAD)
    for name in ("train_api", "train_fsdp"):
        job = site.start("--nproc-per-node", 2, ROOT / f"examples/{name}.py")
        job.until(lambda job=job: "step 49" in job.stdout)
        job.process.send_signal(signal.SIGINT)
        job.wait(130)
        shutil.rmtree(site / "ckpt", ignore_errors=True)
        # Guessing among the 128 symbols would give 4.85.
        assert float(job.stdout.splitlines()[0].split()[-1]) < 3
