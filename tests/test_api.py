"""Scripts that misuse the training API, or use it in unusual ways."""

import json

import pytest
from rig import DDP, pick

pytestmark = pytest.mark.usefixtures("preloading")

SET_UP = """\
import torch, torch.distributed as dist, remuster
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
def step(wrapper):
    optimizer.zero_grad(); wrapper(torch.randn(4, 2) + RANK).sum().backward(); optimizer.step()
"""


def test_misuse_is_refused_with_the_remedy(site):
    script = """
        def attempt(action):
            try:
                action()
            except (TypeError, ValueError, RuntimeError) as error:
                print(error)
            else:
                print("accepted")
        def trained(**objects):
            state = remuster.State(checkpoint_dir="ckpt", **objects)
            return remuster.recoverable(state)(lambda: [step(model) for _ in state.steps(2)])()
        state = remuster.State(model=model)
        attempt(lambda: remuster.State(best=0.5))
        attempt(lambda: remuster.State(checkpoint_every=0))
        attempt(lambda: remuster.State(ckpt_dir="ckpt"))
        attempt(lambda: remuster.State(checkpoint_dir="s3://bucket/key"))
        attempt(lambda: remuster.State(undo="no"))
        attempt(lambda: trained(model=model, hooks={"key": lambda: 0}))
        attempt(lambda: remuster.recoverable(state)(lambda: state.steps(-1))())
        other = lambda: (remuster.ddp(torch.nn.Linear(1, 1)), list(state.steps(1)))
        attempt(remuster.recoverable(state)(other))
        attempt(lambda: remuster.recoverable(attempt))
        attempt(lambda: state.save())
        attempt(lambda: remuster.ddp(model))
        attempt(lambda: next(iter(torch.utils.data.DataLoader(range(9), batch_sampler=remuster.Sampler(9, 2)))))
        trained(model=model, optimizer=optimizer, sampler=remuster.Sampler(9, 2))
        attempt(lambda: trained(net=model))
        attempt(lambda: trained(model=torch.nn.Linear(3, 1)))
        attempt(lambda: trained(sampler=remuster.Sampler(10, 2)))
        attempt(lambda: remuster.recoverable(remuster.State(checkpoint_dir="train.py/x"))(print)())
    """
    remedies = [
        "put plain values in a dict",
        "checkpoint_every must be a whole number",
        "did you mean `checkpoint_dir`?",
        "checkpoint_dir must be a path",
        "True or False",
        "`hooks` holds what cannot be saved",
        "a number of 0 or more",
        "register the model",
        "write @remuster.recoverable(state)",
        "give it a checkpoint_dir",
        "called again for each new process group",
        "use sampler.loader(",
        "has no `net`, only `model`",
        "`model` does not fit the state from",
        "its length was 9, and is now 10",
        "choose another checkpoint_dir",
    ]
    lines = [
        line
        for line in site.run(site.script(SET_UP, script)).stdout.splitlines()
        if line[0] != "\t"
    ]
    for line, remedy in zip(lines, remedies, strict=True):
        assert remedy in line


def test_a_group_of_the_scripts_own_is_refused(site):
    site.script(DDP, "import remuster; remuster.recoverable(remuster.State())(print)()")
    assert (
        "remove the call to init_process_group"
        in site.run("--max-restarts", 0, "train.py", code=1).stderr
    )


@pytest.mark.parametrize(
    ("objects", "before_loop", "complaint"),
    [
        (
            "model=model, optimizer=optimizer",
            "torch.nn.init.ones_(model.weight)",
            "changed weights that had been restored",
        ),
        ("model=model", "pass", "differ at step"),
    ],
    ids=["weights-set-again", "optimizer-not-registered"],
)
def test_a_recovery_that_would_be_wrong_is_loud(site, objects, before_loop, complaint):
    script = f"""
        state = remuster.State({objects})
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            {before_loop}
            for number in state.steps(9):
                (RANK, ATTEMPT, number) == (1, 0, 4) and die()
                step(ddp)
        train()
    """
    job = site.run("--nproc-per-node", 2, "--max-restarts", 1, site.script(SET_UP, script), code=1)
    assert complaint in job.stderr


@pytest.mark.usefixtures("without_snapshots")
def test_a_dead_rank_that_had_come_to_differ_is_not_given_its_peers_state(site):
    script = """
        ema = torch.nn.Linear(2, 1)
        state = remuster.State(model=model, optimizer=optimizer, ema=ema, checkpoint_dir="ckpt")
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for number in state.steps(20):
                (RANK, ATTEMPT, number) == (0, 0, 15) and die()
                step(ddp)
                if RANK == 0 and number >= 5:
                    ema.weight.data.lerp_(model.weight.data, 0.1)
        train()
    """
    job = site.run("--nproc-per-node", 2, site.script(SET_UP, script), code=1)
    assert "differ at step 15" in job.stderr
    assert all(incident["strategy"] != "dump" for incident in site.report()["incidents"])
    assert not list(site.path.glob("ckpt/step-*"))


# Each rank runs this twice: with faults, and then under other names with none, in a later call.
UNUSUAL = """
    def build():
        torch.manual_seed(1)
        net = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.Conv2d(4, 64, 3))
        net = net.to(memory_format=torch.channels_last)
        gain, shift = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.zeros(()))
        fused = torch.optim.AdamW([*net[1].parameters(), gain, shift], lr=0.01, fused=True)
        history = []
        objects = {"net": net, "fused": fused, "gain": gain, "rest": {"shift": shift, "history": history}}
        state = remuster.State(**objects)
        @remuster.recoverable(state, backend="gloo")
        def train(faults):
            ddp = remuster.ddp(net)
            for epoch in state.epochs(9):
                for number in state.steps(10**9):
                    if number == 4 * (epoch + 1):
                        break
                    if number == 5:
                        fused.add_param_group({"params": net[0].parameters()})
                    (RANK, int(os.environ["TORCHELASTIC_RESTART_COUNT"]), number) in faults and die()
                    inputs = torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(number + RANK))
                    net.zero_grad(); fused.zero_grad()
                    (ddp(inputs) * gain + shift - 1).square().mean().backward()
                    dist.all_reduce(gain.grad); dist.all_reduce(shift.grad)
                    fused.step()
                history.append(net[1].weight.sum().item())
                if len(history) == 4:
                    break
            return state.step, history, [w.tolist() for w in (*net.parameters(), gain, shift)]
        return train
    faults = [(1, 0, 5), (0, 1, 9), (1, 2, 14)]
    recovered, plain = build()(faults), build()([])
    print(recovered[0], recovered == plain)
"""


def test_epochs_strides_loose_tensors_and_added_groups_are_all_exact(site):
    job = site.run("--nproc-per-node", 2, site.script(SET_UP, UNUSUAL))
    assert job.stdout.splitlines() == ["16 True"] * 2
    incidents = [pick(i, "strategy", "steps_lost", "inexact") for i in site.report()["incidents"]]
    assert incidents == [("recover-in-place", 0, [])] * 3


def test_a_script_that_stops_between_loops_on_its_way_back_is_no_success(site):
    script = """
        state = remuster.State(model=model, optimizer=optimizer)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp, last = remuster.ddp(model), None
            for epoch in range(9):
                for number in state.steps(2 * (epoch + 1)):
                    (RANK, ATTEMPT, number) == (1, 0, 7) and die()
                    step(ddp)
                if last == (last := model.bias.item()):
                    break
        train()
    """
    job = site.run("--nproc-per-node", 2, "--max-restarts", 1, site.script(SET_UP, script), code=1)
    assert "count those with state.epochs" in job.stderr


def test_what_is_done_between_two_calls_is_not_done_twice(site):
    script = """
        state = remuster.State(model=model, optimizer=optimizer, checkpoint_dir="ckpt")
        @remuster.recoverable(state, backend="gloo")
        def train(total):
            for number in state.steps(total):
                step(model)
        train(2)
        optimizer.param_groups[0]["lr"] /= 2
        train(4)
        ATTEMPT or die()
        train(6)
        print(optimizer.param_groups[0]["lr"], int(optimizer.state[model.weight]["step"]))
    """
    assert site.run(site.script(SET_UP, script)).stdout == "0.05 6\n"


def test_what_a_recovery_could_not_repeat_is_warned_of_and_never_trusted(site):
    script = """
        ema, loose = torch.nn.Linear(2, 1), remuster.Sampler(9, 1)
        state = remuster.State(model=model, optimizer=optimizer, ema=ema, undo=False)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp, restarts = remuster.ddp(model), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            for number, _ in zip(state.steps(9), torch.utils.data.DataLoader(range(9))):
                loose.take()
                (RANK, restarts, number) == (1, 0, 3) and die()
                if number >= 5:
                    ema.weight.data.add_(1)
                    dist.barrier()
                (RANK, restarts, number) == (1, 1, 6) and die()
                step(ddp)
                dist.barrier()
        train()
    """
    job = site.run("--nproc-per-node", 2, site.script(SET_UP, script))
    early, late = site.report()["incidents"]
    assert [note.split(" is ")[0] for note in early["inexact"]] == [
        "a remuster.Sampler",
        "a DataLoader's position",
    ]
    assert "a collective comes after the optimizer's step" in job.stderr
    assert (early["strategy"], late["strategy"]) == ("recover-in-place", "exit")


def test_loops_that_are_left_early_and_later_calls_and_spawned_workers(site):
    script = """
        state = remuster.State(model=model, optimizer=optimizer)
        sampler = remuster.Sampler(list(range(9)), 2, shuffle=False)
        @remuster.recoverable(state, backend="gloo")
        def train(limit):
            ddp = remuster.ddp(model)
            for number in state.steps(100):
                step(ddp)
                if number == 2:
                    break
            for number in state.steps(limit):
                (RANK, ATTEMPT, number) == (1, 0, 4) and die()
                step(ddp)
            return state.step
        @remuster.recoverable(state, backend="gloo")
        def more():
            ddp = remuster.ddp(model)
            return [step(ddp) or number for number in state.steps(8)]
        if __name__ == "__main__":
            batch = lambda: next(sampler.loader(num_workers=1, multiprocessing_context="spawn")).tolist()
            print(train(6), more(), int(optimizer.state[model.weight]["step"]), RANK or batch())
    """
    job = site.run("--nproc-per-node", 2, site.script(SET_UP, script))
    assert sorted(job.stdout.splitlines()) == ["6 [6, 7] 9 1", "6 [6, 7] 9 [0, 1]"]
    assert site.incident()["strategy"] == "recover-in-place"


def test_a_global_batch_is_the_same_samples_at_any_size(site):
    script = """
        import json, torch.distributed as dist, remuster
        from unittest import mock
        def batches(size):
            dealt = []
            for rank in range(size):
                place = {"is_initialized": lambda: True, "get_rank": lambda: rank, "get_world_size": lambda: size}
                with mock.patch.multiple(dist, **place):
                    sampler = remuster.Sampler(5, global_batch_size=13)
                    dealt.append([sampler.take() for _ in range(5)])
            return [sum(parts, []) for parts in zip(*dealt)]
        print(json.dumps([batches(size) for size in (1, 3, 13)]))
    """
    alone, *others = json.loads(site.run(site.script(script)).stdout)
    assert (others, sorted(i for batch in alone for i in batch)) == (
        [alone, alone],
        sorted([*range(5)] * 13),
    )


@pytest.mark.usefixtures("without_snapshots")
def test_a_job_that_has_not_opted_in_recovers_from_checkpoints(trainer):
    options = {"recoverable": {"in_process": False}, "state": {"checkpoint_dir": "ckpt"}}
    trainer.start(
        "--nproc-per-node", 3, faults=[[1, 0, 5, "top", "die()"]], reseed=0, **options
    ).wait()
    assert (trainer.is_exact(), trainer.incidents("strategy", "steps_lost")) == (
        True,
        [("exit", 5)],
    )


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--strategies", "retry,restart"), "`restart` is not a strategy; choose from retry,"),
        (("--strategies", ","), "choose from retry,"),
        (("--on-sick", "panic"), "write hot-switch, ignore or save-and-exit"),
        (("--on-sick", "save-and-exit", "--strategies", "recover"), "add dump to --strategies"),
    ],
)
def test_bad_strategies_are_refused(site, flags, remedy):
    assert remedy in site.run(*flags, "--no-python", "true", code=2).stderr


def test_a_recovery_leaves_a_connection_alone_that_opened_while_the_group_formed(site):
    script = """
        import socket
        from torch.distributed import distributed_c10d
        create, pairs = distributed_c10d._new_process_group_helper, []
        def create_beside_a_logger(*arguments, **options):
            with socket.create_server(("127.0.0.1", 0)) as server:
                pairs.append((socket.create_connection(server.getsockname(), 5), server.accept()[0]))
            return create(*arguments, **options)
        distributed_c10d._new_process_group_helper = create_beside_a_logger
        state = remuster.State(model=model, optimizer=optimizer)
        @remuster.recoverable(state, backend="gloo")
        def train():
            ddp = remuster.ddp(model)
            for number in state.steps(9):
                (RANK, ATTEMPT, number) == (1, 0, 5) and die()
                step(ddp)
        train()
        pairs[0][0].sendall(b"open")
        assert pairs[0][1].recv(4) == b"open"
    """
    site.run("--nproc-per-node", 2, site.script(SET_UP, script))
    assert site.incidents("strategy") == ["recover-in-place"]


def test_a_rank_uses_the_gpu_of_its_weights_or_else_that_of_its_local_rank(site):
    script = """
        from remuster._training.group import choose_gpu
        # The local rank, the number of GPUs that it sees, the current one, and those of its weights.
        assert choose_gpu(3, 8, 0, set()) == 3
        assert choose_gpu(3, 1, 0, set()) == choose_gpu(3, 1, 0, {0}) == 0
        assert choose_gpu(3, 8, 5, set()) == choose_gpu(3, 8, 0, {5}) == 5
        assert choose_gpu(1, 8, 3, {2, 3}) == 3
        print(choose_gpu(1, 2, 0, {0}))
    """
    assert site.run("--max-restarts", 0, site.script(SET_UP, script)).stdout == "0\n"
