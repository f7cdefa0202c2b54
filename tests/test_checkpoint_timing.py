"""When checkpoints are written: on SIGUSR1, after `break`, and in steps that call no optimizer."""

import os
import signal

import pytest
from rig import Job
from training_rig import COUNTING, SAVING, install, saved_weights

pytestmark = pytest.mark.usefixtures("preloading", "without_snapshots")

TWO = ("--nproc-per-node", 2)
THREE = ("--nproc-per-node", 3)
# As a CUDA graph does: no hook runs, no version changes, and the gradients stay where they are.
REPLAYING = """
    model.weight.grad = torch.zeros(1, 1)
    def replay(update=True):
        model.weight.grad.data.add_(1)
        dist.barrier()
        if update:
            model.weight.data.add_(model.weight.grad); model.weight.grad.data.zero_()
"""


def test_sigusr1_writes_a_checkpoint_and_training_goes_on_exactly(trainer):
    options = {"steps": 400, "dawdle": 0, "state": {**SAVING, "checkpoint_every": None}}
    job = trainer.start(*THREE, faults=[[0, 0, 20, "top", "wait_for('on'); die()"]], **options)
    trainer.reach(1)
    job.process.send_signal(signal.SIGUSR1)
    job.until(trainer.checkpoints)
    (trainer.site / "on").touch()
    trainer.reach(21)
    # The group is another by now, and only one rank hears of it.
    os.kill(trainer.pids(2)[0], signal.SIGUSR1)
    job.until(lambda: trainer.checkpoints()[-1] > 21)
    assert trainer.incidents("strategy") == ["recover-in-place"]
    assert trainer.is_exact_so_far(steps=400)
    assert f"wrote the checkpoint of step {trainer.checkpoints()[0]}, on SIGUSR1" in job.stderr


def test_all_ranks_write_their_shards_of_one_step_whichever_is_signalled(site):
    script = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        state = remuster.State(checkpoint_dir="ckpt", checkpoint_every=None, keep=9)
        @remuster.recoverable(state, backend="gloo")
        def train():
            net = torch.nn.Linear(4, 4)
            fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
            sgd = torch.optim.SGD(net.parameters(), lr=0.1)
            state.register(model=net, optimizer=sgd)
            signalled = -1
            for number in state.steps(10**6):
                found = torch.tensor(len(list(pathlib.Path("ckpt").glob("step-*"))))
                dist.broadcast(found, 0)
                if found == 4:
                    break
                if found > signalled:
                    signalled = int(found)
                    signalled % 2 == RANK and os.kill(os.getpid(), signal.SIGUSR1)
                net(torch.ones(4)).sum().backward()
                # Every other step only accumulates.
                number % 2 and (sgd.step(), sgd.zero_grad())
        train()
    """
    result = site.run(*TWO, site.script(COUNTING, script))
    steps = sorted(int(path.name[5:]) for path in site.path.glob("ckpt/step-*"))
    assert [step % 2 for step in steps[:4]] == [0] * 4
    assert (result.stderr.count("on SIGUSR1"), "WARNING: the" in result.stderr) == (4, False)


def test_sigusr1_is_kept_until_there_is_a_step_unless_the_script_wants_it(site):
    script = """
        sys.argv[1] == "own" and signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
        state = saving(None)
        os.kill(os.getpid(), signal.SIGUSR1)
        @remuster.recoverable(state)
        def train():
            first = state.step
            for _ in state.steps(first + 3):
                step()
        train()
    """
    install(site)
    site.script(COUNTING, script)
    env = {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
    site.jobs.append(Job(site, ["python", "train.py", "api"], env, {}))
    site.jobs[-1].wait()
    assert saved_weights(site) == {0: 0, 3: 3}
    assert site.run("train.py", "own").stdout == "heard\n"
    assert saved_weights(site) == {0: 0, 3: 3, 6: 6}


def test_sigusr1_that_is_to_end_the_job_saves_and_ends_it(trainer):
    options = {"steps": 400, "dawdle": 0, "state": {**SAVING, "checkpoint_every": None}}
    flags = ("--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 600)
    job = trainer.start(*TWO, *flags, **options)
    trainer.reach(1)
    job.process.send_signal(signal.SIGUSR1)
    job.wait(128 + signal.SIGUSR1)
    assert trainer.checkpoints() == [trainer.lines()[-1]["step"] + 1]


LEAVING = """
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    torch.manual_seed(RANK)
    [torch.nn.init.normal_(weight) for weight in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())
    state = remuster.State(model=model, optimizer=optimizer, checkpoint_dir=sys.argv[1], checkpoint_every=4)
    class Bar:
        def __init__(self, steps): self.steps = steps
        def __iter__(self):
            for step in self.steps: yield step
    @remuster.recoverable(state, backend="gloo")
    def train(before, after):
        ddp = remuster.ddp(model)
        for epoch in state.epochs(3):
            bar = Bar(state.steps(8 * (epoch + 1)))
            for number in bar:
                if number == before: break
                optimizer.zero_grad(); ddp(torch.randn(4, 2)).sum().backward(); optimizer.step()
                if number == after: break
            else:
                continue
            break
        model.eval(); torch.rand(9)
    train(*map(int, sys.argv[2:]))
    RANK or print(state.step, model[0].weight.tolist())
"""


def test_a_loop_that_is_left_early_is_saved_and_the_next_job_goes_on_exactly(site):
    site.script(COUNTING, LEAVING)
    expected = site.run(*TWO, "train.py", "whole", -1, -1).stdout
    site.run(*TWO, "train.py", "ckpt", 6, -1)
    assert "resuming at step 6" in site.run(*TWO, "train.py", "ckpt", -1, 13).stderr
    last = site.run(*TWO, "train.py", "ckpt", -1, -1)
    assert ("resuming at step 14" in last.stderr, last.stdout) == (True, expected)


def test_a_job_that_has_stopped_early_stops_there_again_after_a_fault(site):
    script = """
        state = saving(keep=1)
        @remuster.recoverable(state)
        def train():
            for number in state.steps(100):
                step()
                if number == 14:
                    return
        train()
        ATTEMPT or die()
        print(model.weight.item())
    """
    job = site.run(site.script(COUNTING, script))
    assert (job.stdout, saved_weights(site)) == ("15.0\n", {10: 10, 15: 15})


def test_a_script_that_leaves_its_loop_on_a_signal_resumes_from_there(site):
    script = """
        notices = []
        signal.signal(signal.SIGTERM, lambda *_: notices.append(True))
        state = saving(None)
        @remuster.recoverable(state)
        def train():
            print(state.step)
            for number in state.steps(9):
                step()
                (ATTEMPT, number) == (0, 4) and os.kill(os.getpid(), signal.SIGTERM)
                if notices:
                    break
        train()
        sys.exit(len(notices))
    """
    assert site.run(site.script(COUNTING, script)).stdout.split() == ["0", "5"]
    assert saved_weights(site) == {5: 5, 9: 9}


def test_weights_that_were_changed_after_the_break_are_not_taken_for_the_steps(site):
    script = """
        state = saving()
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for number in state.steps(100):
                if number == 14:
                    break
                step(ddp)
            RANK and model.weight.data.fill_(-1)
        train()
    """
    job = site.run(*TWO, site.script(COUNTING, script))
    assert ("changed after the loop" in job.stderr, saved_weights(site)) == (True, {10: 10})


@pytest.mark.parametrize("in_process", [True, False])
def test_steps_that_call_no_optimizer_are_saved_in_every_way(site, in_process):
    script = f"""
        state = saving(keep=99)
        @remuster.recoverable(state, backend="gloo", in_process={in_process})
        def train():
            for number in state.steps(10**6):
                # Capturing a graph begins with a few ordinary steps.
                if number < 3:
                    model.weight.grad.fill_(-1); optimizer.step(); model.weight.grad.zero_()
                else:
                    replay()
                number == 12 and (written(10), state.save())
                number == 14 and (written(13), mark("saved"))
                number > 14 and time.sleep(0.05)
        train()
    """
    job = site.start(*TWO, site.script(COUNTING, REPLAYING, script))
    job.marked("saved")
    job.process.terminate()
    job.wait(143)
    saved = saved_weights(site)
    assert (list(saved)[:2], max(saved) > 14, list(saved)) == ([10, 13], True, list(saved.values()))
    assert site.incidents("strategy", "steps_lost") == [("dump", 0)]


def test_replayed_steps_that_only_accumulate_are_never_taken_for_a_boundary(site):
    script = """
        state = saving(keep=99)
        @remuster.recoverable(state, backend="gloo")
        def train():
            model.weight.grad = torch.zeros(1, 1)
            for number in state.steps(27):
                (RANK, ATTEMPT, number) == (1, 0, 16) and (written(12), die())
                replay(update=number % 3 == 2)
        train()
    """
    site.run(*TWO, site.script(COUNTING, REPLAYING, script))
    assert site.incidents("strategy", "steps_lost") == [("recover-in-place", 1)]
    assert {12: 12, 27: 27}.items() <= saved_weights(site).items() <= {(n, n) for n in (12, 21, 27)}


@pytest.mark.parametrize(
    "work",
    ["replay()", "model(torch.ones(1)).backward(); number % 4 == 3 and optimizer.step()"],
)
def test_after_the_first_steps_no_value_is_read_from_the_device_between_checkpoints(site, work):
    script = f"""
        from remuster._training import packing
        reads, to_bytes = [], packing.to_bytes
        packing.to_bytes = lambda tensor: reads.append(state.step) or to_bytes(tensor)
        state = saving(20)
        @remuster.recoverable(state, in_process=False)
        def train():
            for number in state.steps(40):
                {work}
        train()
        print(sorted({{step for step in reads if step > 4}}))
    """
    assert site.run(site.script(COUNTING, REPLAYING, script)).stdout == "[20, 40]\n"
