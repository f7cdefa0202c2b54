"""What does the training API add to a step when nothing goes wrong?

Two jobs differ by more than that on a busy machine. So one job takes turns: a block of steps in
`state.steps`, then a block in a plain loop. Run with no arguments, this starts itself as its ranks.
"""

import sys
import time
from statistics import median, quantiles

import harness
from harness import Launcher

PAIRS = 100
BLOCK = 20
PAUSE_S = 0.01


def alternate(workload: str) -> None:
    sys.path.append(str(harness.HERE.parent / "examples"))
    import language
    import mlp
    import torch
    import torch.distributed as dist

    import remuster

    text = language.Text()
    sampler = remuster.Sampler(text, batch_size=8)
    if workload == "mlp":
        model, optimizer = mlp.build()
        state = remuster.State(model=model, optimizer=optimizer)
    else:
        model = language.Model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        state = remuster.State(model=model, optimizer=optimizer, sampler=sampler)

    def work(parallel: torch.nn.Module, step: int) -> None:
        optimizer.zero_grad()
        if workload == "mlp":
            mlp.find_gradients(parallel, step, dist.get_rank())
            optimizer.step()
            time.sleep(PAUSE_S)
        else:
            parallel(torch.stack([text[index] for index in sampler.take()])).backward()
            optimizer.step()

    @remuster.recoverable(state, backend="gloo")
    def train() -> None:
        parallel, rank = remuster.ddp(model), dist.get_rank()
        for _ in range(PAIRS):
            seconds = []
            for steps in (state.steps(state.step + BLOCK + 1), iter(range(BLOCK + 1))):
                ends = []
                for step in steps:
                    work(parallel, step)
                    ends.append(time.monotonic())
                seconds.append((ends[-1] - ends[0]) / BLOCK)
            if rank == 0:
                print("pair", *seconds)

    train()


def measure(workload: str) -> None:
    launcher = Launcher("", harness.remuster().command, script=__file__)
    with harness.running(launcher, arguments=[workload]) as run:
        if run.process.wait() != 0:
            raise RuntimeError(run.output())
        lines = [line.split() for line in (run.directory / "output").read_text().splitlines()]
    pairs = [(float(line[1]), float(line[2])) for line in lines if line[:1] == ["pair"]]
    low, middle, high = quantiles([ours / plain for ours, plain in pairs])
    ours, plain = (median(times) * 1000 for times in zip(*pairs, strict=True))
    print(f"{workload}: a step with the API {ours:.2f} ms, without {plain:.2f} ms")
    print(f"  with / without: {middle:.3f} (quartiles {low:.3f}-{high:.3f}, n={len(pairs)})")


if __name__ == "__main__":
    if sys.argv[1:]:
        alternate(sys.argv[1])
    else:
        measure("mlp")
        measure("example")
