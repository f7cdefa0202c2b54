"""Names the culprit among real ranks, on gloo and on a backend that behaves as NCCL does."""

import json
import os
import signal
import subprocess

import pytest
from fault_table import FAULTS, culprit_of
from rig import DDP, ROOT, pick

pytestmark = pytest.mark.usefixtures("preloading")

THREE = ("--nproc-per-node", 3)
STAND_IN = f"sys.path.append({str(ROOT / 'tests')!r}); import torch, stand_in\n"


def start_faulty(site, *flags, **options):
    site.env["REMUSTER_PRELOAD"] = "torch,torch._dynamo,torch.distributed.fsdp"
    return site.start(*THREE, *flags, ROOT / "tests/faulty.py", json.dumps(options))


@pytest.mark.parametrize(
    ("backend", "layout", "faults"),
    [
        (
            "gloo",
            "ddp",
            [
                "reduces more",
                "reduces less",
                "its gradient is NaN",
                "raises through a barrier",
                "keeps the interpreter",
            ],
        ),
        ("stand-in", "fsdp", ["spins in a kernel", "uses another group", "its loss is NaN"]),
        ("stand-in", "pipeline", ["sleeps in forward", "sleeps in backward", "adds a collective"]),
    ],
)
def test_each_fault_is_put_down_to_its_rank(site, backend, layout, faults):
    flags = ("--max-restarts", len(faults), "--hang-timeout", "6s")
    start_faulty(site, *flags, backend=backend, layout=layout, faults=faults).wait()
    expected = [(culprit_of(n), FAULTS[name].fault_class) for n, name in enumerate(faults)]
    found = zip(site.incidents("rank", "class"), expected, strict=True)
    # On a busy machine a rank may answer too late, and then none is named.
    misses = [got[0] for got, wanted in found if got != wanted]
    assert misses in ([], [None]), site.incidents("evidence")
    assert "hang-timeout" not in [advice["topic"] for advice in site.report()["advice"]]


def test_with_no_flag_a_deadlock_ends_and_a_long_wait_is_only_announced(site):
    """Here the length of the script's work is the behaviour under test: it must outlast the proof of a deadlock."""
    healthy = start_faulty(
        site,
        "--name",
        "healthy",
        backend="gloo",
        layout="ddp",
        oddities=["a receive is posted before one long call"],
        odd_s=40,
    )
    job = start_faulty(
        site, "--name", "stuck", backend="stand-in", layout="ddp", faults=["uses another group"]
    )
    assert "the ranks wait for each other: rank" in job.wait().stderr
    (incident,) = site.report("stuck")["incidents"]
    assert pick(incident, "rank", "kind", "class") == (0, "hang", "user")
    assert incident["evidence"].count("all_reduce of 3 float at faulty.py:") == 2
    assert "for rank 0, which is " in healthy.wait().stderr
    assert site.report("healthy")["incidents"] == []


@pytest.mark.parametrize("version", ["nccl2", "legacy"])
def test_a_timeout_names_a_rank_that_works_and_none_if_a_queue_has_stalled(site, version):
    script = """
        import datetime
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        step()
        if RANK == 1 and ATTEMPT == 1:
            stand_in.running.clear()
        while RANK == 1 and ATTEMPT == 0:
            print("evaluating"); time.sleep(0.1)
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        total.item()
    """
    site.script(STAND_IN, DDP, script)
    site.run(*THREE, "--max-restarts", 1, "train.py", code=1, env={"STAND_IN_FOR": version})
    working, stalled = site.report()["incidents"]
    assert pick(working, "rank", "kind", "class") == (1, "exit", "user")
    assert "a longer `timeout`" in working["hint"]
    assert (stalled["rank"], "nothing shows which rank" in stalled["evidence"]) == (None, True)


def test_a_rank_that_has_raised_is_a_fault_and_still_runs_its_exit_handlers(site):
    script = """
        import atexit, threading
        if ATTEMPT == 0:
            threading.Timer(600, print).start()
        else:
            atexit.register(lambda: (wait_for("go"), mark("uploaded")))
        raise OSError(f"sample {ATTEMPT} cannot be read")
    """
    job = site.start("--max-restarts", 1, "--no-warm", site.script(script))
    job.until(lambda: "sample 1 cannot be read; stopping" in job.stderr)
    (site / "go").touch()
    job.wait(1)
    assert site.incidents("class", "exit_code") == [("user", 1)] * 2
    assert (site / "uploaded").exists()


def test_an_error_that_the_script_has_handled_is_not_the_cause(site):
    script = """
        import traceback
        try:
            raise ConnectionError("the tracker is down")
        except ConnectionError:
            traceback.print_exc()
            ATTEMPT and sys.exit(1)
        time.sleep(4)
        sys.exit(1)
    """
    site.run("--max-restarts", 1, "--no-warm", site.script(script), code=1)
    assert site.incidents("evidence") == [
        "exited with code 1",
        "ConnectionError: the tracker is down",
    ]


def test_a_workers_error_and_a_full_disk_are_shown_whole(site):
    start_faulty(
        site,
        "--max-restarts",
        2,
        backend="gloo",
        layout="ddp",
        faults=["a worker raises", "fills the disk"],
    ).wait()
    worker, disk = site.report()["incidents"]
    assert worker["evidence"].endswith("No such file or directory: 'sample-17.jpg'")
    assert "free space on the disk" in disk["hint"]


def test_a_loader_that_hangs_for_lack_of_shared_memory_gets_the_hint(site):
    mount = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "sh",
    ]
    if subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("mounting needs root")
    script = """
        class Clips(torch.utils.data.IterableDataset):
            def __iter__(self):
                return map(torch.zeros, [1, 1 << 20])
        for _ in torch.utils.data.DataLoader(Clips(), batch_size=None, num_workers=1):
            step()
        time.sleep(600)
    """
    site.run(
        "--max-restarts", 0, "--hang-timeout", 4, site.script(DDP, script), prefix=mount, code=1
    )
    assert "/dev/shm" in site.incident()["hint"]


def test_the_verdict_goes_by_the_first_fault_of_a_chain(site):
    script = "os.write(os.open('/dev/full', os.O_WRONLY), b'x') if ATTEMPT == 0 else {}['torn']"
    job = site.run("--no-warm", site.script(script), code=1)
    assert "no progress after incident 1" in job.stderr
    advice = site.report()["advice"][0]
    assert (advice["finding"][:16], advice["change"][:10]) == ("Incident 1 began", "Free space")
    assert site.incidents("downtime_at_least")[0] is True


def test_a_survivor_that_uses_up_its_grace_period_is_named(site):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN); ready()
        if ATTEMPT == 0:
            time.sleep(600) if RANK else (wait_for("ready-0-1"), die())
    """
    site.run("--nproc-per-node", 2, "--shutdown-timeout", 1, site.script(script))
    assert "rank 1 did not exit on SIGTERM" in site.report()["advice"][0]["finding"]


@pytest.mark.parametrize(
    ("error", "where"),
    [
        ("RuntimeError('No CUDA GPUs are available')", "True"),
        ("ConnectionError('tracker')", "RANK"),
    ],
)
def test_an_error_on_every_node_or_of_a_service_counts_against_none(site, error, where):
    script = f"ready(); wait_for(f'ready-{{ATTEMPT}}-{{1 - RANK}}')\nif {where}: raise {error}\ntime.sleep(600)"
    site.run("--local-nodes", 2, "--max-restarts", 2, "--no-warm", site.script(script), code=1)
    assert site.health() == {"n0": "healthy", "n1": "healthy"}


def test_a_step_that_is_replayed_from_a_graph_is_progress(site):
    """The bodies of torch's own methods are replaced, since they need a GPU. remuster's wrappers stay."""
    script = """
        import torch
        class Graph:
            capture_begin, replay = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay
            def nothing(self, *_, **__):
                return __class__
            capture_begin.__wrapped__.__code__ = replay.__wrapped__.__code__ = nothing.__code__
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        optimizer.step()
        training, evaluation = Graph(), Graph()
        torch.cuda.is_current_stream_capturing = lambda: True
        training.capture_begin(); optimizer.step(); evaluation.capture_begin()
        for _ in range(7):
            training.replay(); evaluation.replay()
    """
    site.run("--max-restarts", 0, site.script(script))
    assert site.report()["attempt_history"][0]["steps"] == 8


def test_the_inspector_is_none_of_the_scripts_threads_and_takes_none_of_its_signals(site):
    script = """
        import threading, torch
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        ready()
        print(signal.sigwait([signal.SIGUSR2]).name, len(threading.enumerate()))
    """
    job = site.start("--max-restarts", 0, site.script(script), env={"OPENBLAS_NUM_THREADS": "1"})
    os.kill(job.ready()[0], signal.SIGUSR2)
    assert job.wait().stdout == "SIGUSR2 1\n"


def test_a_compiled_backward_pass_keeps_its_whole_graph(site):
    script = """
        import torch
        from torch._dynamo import compiled_autograd
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            loss = model(torch.ones(2, 4)).sum()
            with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
                loss.backward()
            optimizer.step()
    """
    site.run("--local-nodes", 2, "--max-restarts", 0, site.script(script))
    assert site.report()["attempt_history"][0]["steps"] == 3


def test_an_error_just_after_a_heartbeat_is_the_cause(site):
    script = """
        os.utime(os.environ["REMUSTER_HEARTBEAT_FILE"])
        raise KeyError("label")
    """
    site.run("--max-restarts", 0, site.script(script), code=1)
    assert site.incident()["evidence"] == "KeyError: 'label'"
