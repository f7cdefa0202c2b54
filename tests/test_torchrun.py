"""The same command line must mean the same to torchrun and to remuster."""

import json
import re
import subprocess
import sys

import pytest
from rig import REMUSTER, free_port

DUMP = """
    import json
    seen = {"argv": sys.argv, "path": sys.path, "env": dict(os.environ), "flags": str(sys.flags),
            "executable": os.path.realpath(sys.executable), "unbuffered": sys.stdout.write_through,
            "leads_session": os.getsid(0) == os.getpid(), "cwd": os.getcwd()}
    mark(f"seen-{RANK}", json.dumps(seen))
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def both(site, arguments, collect, env=None):
    results = []
    for program, *command in (TORCHRUN, [REMUSTER, "run"]):
        result = site.call(*command, *arguments, program=program, env=env)
        assert result.returncode == 0, result.stderr
        results.append(collect(result))
    return results


def what_ranks_saw(site, varying):
    ranks = []
    for path in sorted(site.path.glob("seen-*")):
        seen = json.loads(path.read_text())
        path.unlink()
        env = seen["env"]
        for name in ("TORCHELASTIC_ERROR_FILE", *varying):
            env[name] = bool(env[name])
        # torchrun leaks what importing torch sets in its own process.
        ignored = (
            "REMUSTER_NODE",
            "REMUSTER_HEARTBEAT_FILE",
            "TORCHINDUCTOR_CACHE_DIR",
            "TORCHELASTIC_SIGNALS_TO_HANDLE",
        )
        seen["env"] = {name: value for name, value in env.items() if name not in ignored}
        ranks.append(seen)
    return ranks


@pytest.mark.parametrize(
    ("flags", "arguments", "env", "varying"),
    [
        pytest.param(
            "--nnodes=1:1 --nproc_per_node=2 --max_restarts 2 --role trainer --rdzv_id run7 --master-port {port}",
            [
                "train.py",
                "--",
                "--nproc-per-node",
                "9",
                "-m",
                "--",
                "",
                "a b",
                "r${local_rank}",
                "$local_rank$$x$y",
                "--help",
            ],
            {"PYTHONPATH": "/first:/second", "OMP_NUM_THREADS": "3"},
            (),
            id="static",
        ),
        pytest.param(
            "--max-restarts 9 --max-restarts=0 --virtual-local-rank -m",
            ["package.train", "--name", "-1"],
            {
                "PET_NPROC_PER_NODE": "2",
                "PET_STANDALONE": "1",
                "PET_NO_PYTHON": "0",
                "CUDA_VISIBLE_DEVICES": "4, 7",
            },
            ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
            id="module",
        ),
        pytest.param(
            "--nproc-per-node cpu --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint localhost:0 --no_python",
            [sys.executable, "train.py", "x"],
            {},
            ("MASTER_ADDR", "MASTER_PORT"),
            id="no-python",
        ),
    ],
)
def test_ranks_see_what_they_see_under_torchrun(site, flags, arguments, env, varying):
    site.script(DUMP)
    site.script(DUMP, name="package/train.py")
    flags = flags.format(port=free_port()).split()
    theirs, ours = both(site, [*flags, *arguments], lambda _: what_ranks_saw(site, varying), env)
    assert theirs
    assert ours == theirs


@pytest.mark.parametrize(
    "flags",
    [
        "-r 0:1,1:2 -t 2:3 --duplicate-stdout-filters out,,,nothing",
        "--tee 3 --local_ranks_filter 0,2 --log-line-prefix-template ${rank}/${role_name}/$x:",
    ],
)
def test_log_flags_route_output_as_torchrun_does(site, flags):
    site.script("""
        os.write(1, f"rank {RANK} out, first\\nrank {RANK} second\\n".encode())
        os.write(2, f"rank {RANK} err\\n".encode())
    """)

    def collect(result):
        (run,) = (site / "logs").iterdir()
        files = {str(p.relative_to(run)): p.is_file() and p.read_text() for p in run.rglob("*")}
        run.rename(site / run.name)
        streams = [
            sorted(re.findall(r".*rank \d (?:out|second|err).*", s))
            for s in (result.stdout, result.stderr)
        ]
        return files, streams

    theirs, ours = both(
        site, ["--nproc-per-node", 3, "--log-dir", "logs", *flags.split(), "train.py"], collect
    )
    assert theirs[1][0]
    assert ours == theirs


def test_every_flag_of_torchrun_is_accepted(site):
    code = """if True:
        import json
        from torch.distributed.run import get_args_parser
        actions = get_args_parser()._actions
        print(json.dumps([(a.option_strings, a.nargs, list(a.choices or [a.default])[0]) for a in actions]))
    """
    flags = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert len(flags) > 25
    for spellings, count, value in flags:
        for flag in set(spellings) - {"--print-completion", "--print_completion"}:
            values = [] if count == 0 else [value or "0"]
            # The help is reached only if all before it has parsed.
            result = site.call("run", flag, *values, "--help")
            assert result.returncode == 0, result.stderr


def test_a_flag_that_cannot_matter_gets_a_notice(site):
    job = site.run(
        "--monitor-interval", "0.1", "--no-python", "true", env={"PET_START_METHOD": "fork"}
    )
    assert "--monitor-interval has no effect" in job.stderr
    assert "--start-method has no effect" in job.stderr


def test_numa_binding_gives_warm_and_cold_ranks_cores_of_their_own(site, gpus):
    """The stand-in's GPUs are all on the first NUMA node."""
    script = site.script("""
        mark(f"cpus-{ATTEMPT}-{RANK}", repr(sorted(os.sched_getaffinity(0))))
        wait_for(f"cpus-{ATTEMPT}-{1 - RANK}")
        ATTEMPT or die()
    """)
    flags = ("--nproc-per-node", 2, "--numa-binding", "exclusive", script)
    job = site.run(*flags, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    cold, warm = (
        [eval((site / f"cpus-{n}-{rank}").read_text()) for rank in (0, 1)] for n in (0, 1)
    )
    assert cold == warm
    assert "no core near its GPU" in job.stderr or not set(cold[0]) & set(cold[1])
    assert "leaves rank 1 unbound" in site.run(*flags, env={"CUDA_VISIBLE_DEVICES": "0"}).stderr


def test_a_rank_reads_the_launchers_input(site):
    assert site.call("run", "--no-python", "cat", input="typed\n").stdout == "typed\n"


def test_the_users_own_sitecustomize_still_runs(site):
    site.install("sitecustomize", "import builtins; builtins.CUSTOM = 'customised'")
    assert site.run(site.script("print(CUSTOM)")).stdout == "customised\n"
