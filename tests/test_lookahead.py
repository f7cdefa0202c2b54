"""Scripts that fetch batches ahead from a `Sampler`, or that train outside `state.steps`."""

import json

import pytest
from training_rig import COUNTING

pytestmark = pytest.mark.usefixtures("preloading")

# `use` logs a batch, noise and all, and trains on it. The first argument lists the faults.
SET_UP = """
    import json, random
    faults = json.loads(sys.argv[1])
    torch.manual_seed(RANK); random.seed(RANK)
    private = torch.Generator().manual_seed(RANK)
    class Noisy:
        def __len__(self): return 1000
        def __getitem__(self, index): return torch.tensor([index, torch.rand(()) + random.random()])
    sampler = remuster.Sampler(Noisy(), 2, shuffle=False)
    state = saving(4, sampler=sampler, private=private)
    def get_batch():
        batch = torch.stack([Noisy()[index] for index in sampler.take()])
        return batch + torch.tensor([0, torch.rand((), generator=private)])
    def use(batch):
        here = [int(os.environ[name]) for name in ("RANK", "TORCHELASTIC_RESTART_COUNT")]
        if [*here, state.step] in faults:
            die()
        # A periodic checkpoint is skipped while the last is being written.
        state.step == 11 and state.save()
        if ["all", here[1], state.step] in faults:
            written(12); dist.barrier(); die()
        with open("used", "a") as log:
            log.write(json.dumps([state.step, here[0], batch.tolist(), torch.rand(()).item()]) + "\\n")
    def learn():
        dist.barrier(); step()
    @remuster.recoverable(state, backend="gloo")
    def train():
"""
EXACT = {
    "with-evaluations": """
        batch = get_batch()
        with torch.no_grad():
            get_batch()
        for number in state.steps(14):
            use(batch); batch = get_batch(); learn()
            with torch.no_grad():
                [get_batch() for _ in range(3 * (number % 2 == 0))]
    """,
    "two-ahead-in-each-epoch": """
        for epoch in state.epochs(3):
            batches = sampler.loader()
            queue = [next(batches), next(batches)]
            for number in state.steps(5 * (epoch + 1)):
                use(queue.pop(0)); queue.append(next(batches)); learn()
    """,
    "zip-with-workers": """
        for batch, number in zip(sampler.loader(num_workers=1), state.steps(14)):
            use(batch); learn()
    """,
}
REFUSED = {
    "lazy-generator": (
        """
        def ahead(batches):
            held = next(batches)
            for batch in batches:
                yield held
                held = batch
        batches = ahead(sampler.loader())
        for number in state.steps(99):
            use(next(batches)); learn()
        """,
        "begins to fetch ahead",
    ),
    "if-none": (
        """
        batch = None
        for number in state.steps(99):
            if batch is None:
                batch = get_batch()
            use(batch); batch = get_batch(); learn()
        """,
        "begins to fetch ahead",
    ),
    "thread": (
        """
        import queue, threading
        batches = queue.Queue(2)
        threading.Thread(target=lambda: [batches.put(get_batch()) for _ in range(99)], daemon=True).start()
        for number in state.steps(99):
            use(batches.get()); learn()
        """,
        "another thread takes batches",
    ),
    "outside-the-function": (
        """
        batch = first
        for number in state.steps(99):
            use(batch); batch = get_batch(); learn()
    first = get_batch()
        """,
        "outside the training function",
    ),
}


def run(site, body, faults, ranks=2, **options):
    site.script(COUNTING, SET_UP + body.rstrip() + "\n    train()\n")
    return site.run("--nproc-per-node", ranks, "train.py", json.dumps(faults), **options)


def used(site):
    lines = set(site.lines("used"))
    (site / "used").unlink()
    return lines


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
@pytest.mark.usefixtures("without_snapshots")
def test_batches_that_were_fetched_ahead_come_back_from_a_peer_and_a_checkpoint(site, body):
    assert "WARNING" not in run(site, body, []).stderr
    expected = used(site)
    (site / "ckpt").rename(site / "undisturbed")
    run(site, body, [[1, 0, 3], [0, 1, 6], ["all", 2, 13]])
    strategies = ["recover-in-place", "recover-in-place", "exit"]
    assert site.incidents("strategy", "inexact") == [(strategy, []) for strategy in strategies]
    assert used(site) == expected


def test_no_sample_that_was_fetched_ahead_is_lost_at_another_size(site):
    body = """
        batch = get_batch()
        for number in state.steps(int(os.environ["STEPS"])):
            use(batch); batch = get_batch(); learn()
    """
    run(site, body, [], ranks=2, env={"STEPS": "3"})
    run(site, body, [], ranks=1, env={"STEPS": "6"})
    samples = [row[0] for line in used(site) for row in json.loads(line)[2]]
    assert sorted(samples) == list(range(3 * 4 + 3 * 2))


@pytest.mark.parametrize(("body", "complaint"), REFUSED.values(), ids=REFUSED)
def test_fetching_ahead_that_cannot_be_repeated_fails_in_the_first_steps(site, body, complaint):
    assert complaint in run(site, body, [], ranks=1, code=1).stderr
    assert (len(used(site)) <= 4, site.report()["attempts"]) == (True, 1)


@pytest.mark.parametrize(("updates", "made"), [(1000, 16), (5, 5)])
def test_a_function_that_trains_without_state_steps_fails(site, updates, made):
    body = f"""
        for number in range({updates}):
            step(); use(torch.tensor(number))
    """
    assert "`train` trains without state.steps" in run(site, body, [], ranks=1, code=1).stderr
    assert (len(used(site)), site.report()["attempts"]) == (made, 1)


def test_a_warm_up_and_an_evaluation_may_step_an_optimizer_outside_the_loop(site):
    script = """
        state = saving()
        @remuster.recoverable(state)
        def train():
            for _ in range(30 * (state.step == 0)):
                step()
            for _ in state.steps(3):
                step()
        @remuster.recoverable(state)
        def probe():
            own = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
            for _ in range(30):
                own.step()
        train(); probe()
        print(model.weight.item())
    """
    assert site.run(site.script(COUNTING, script)).stdout == "33.0\n"
