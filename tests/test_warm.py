"""A script cannot tell a warm start from a cold one.

Most tests install small libraries of their own, which count how often they are really imported.
"""

import gzip
import json
import os
import signal
import subprocess

import pytest
from rig import parent, signal_all
from warm_rig import HOLD, await_prepared

COUNTED = "with open('imports', 'a') as file: file.write(__name__ + ' ')\n"
# Ends the first attempt once all ranks are ready.
RESTART = """
    ready()
    if ATTEMPT == 0:
        for rank in range(int(os.environ["WORLD_SIZE"])):
            wait_for(f"ready-0-{rank}")
        die()
"""


def imports(site, name="library"):
    return (site / "imports").read_text().split().count(name)


def lines(job, attempt):
    return sorted(line[2:] for line in job.stdout.splitlines() if line.startswith(f"{attempt} "))


@pytest.mark.parametrize("command", [["app/train.py"], ["-m", "app.train"]])
def test_the_interpreter_looks_the_same(site, command):
    site.install(
        "library", COUNTED + "import os; os.environ['SET_BY_LIBRARY'] = '1'; print('a greeting')"
    )
    site.script(
        """
        import atexit, inspect, json, threading
        before = "library" in sys.modules, os.environ.get("SET_BY_LIBRARY")
        import library
        varying = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
        shown = open("/proc/self/environ").read().split("\\0")
        mark(f"seen-{ATTEMPT}-{RANK}", json.dumps({
            "before": before, "name": __name__, "file": __file__, "spec": __spec__ and __spec__.name,
            "globals": sorted(vars(sys.modules["__main__"])), "argv": sys.argv, "path": sys.path,
            "frames": [frame.filename for frame in inspect.stack()], "flags": str(sys.flags),
            "env": {k: v for k, v in os.environ.items() if k not in varying},
            "signals": [str(signal.getsignal(s)) for s in sorted(signal.valid_signals())],
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "threads": [t.name for t in threading.enumerate()], "leader": os.getsid(0) == os.getpid(),
            "descriptors": len(os.listdir("/proc/self/fd")), "seekable": sys.stdout.seekable(),
            "ps": open("/proc/self/cmdline").read().rstrip("\\0").split("\\0")[1:],
            "rank in ps": f"RANK={RANK}" in shown,
        }))
        atexit.register(mark, f"exited-{ATTEMPT}-{RANK}")
        """,
        RESTART,
        "wait_for(f'exited-{ATTEMPT}-0') if RANK else None; sys.exit(7 * RANK)",
        name="app/train.py",
    )
    job = site.run(
        "--nproc-per-node", 2, "--max-restarts", 1, *command, "--shard", "${local_rank}", code=1
    )
    # The exit code of the second attempt might have come of its warm start.
    assert site.starts() == ["cold", "warm", "cold"]
    assert imports(site) == 5, "once in each cold rank, and once in the fork server"
    for rank in range(2):
        cold, warm = (json.loads(job.marked(f"seen-{attempt}-{rank}")) for attempt in range(2))
        assert warm == cold
    assert job.stdout.count("a greeting") == 6
    assert (site / "exited-1-1").exists()
    assert site.report()["incidents"][1]["evidence"] == "exited with code 7"


def test_torch_is_warm_with_its_own_seeds_loaders_and_spawned_children(site):
    site.script("""
        import multiprocessing, random
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
        os.environ["OMP_NUM_THREADS"] = "2"
        import numpy.random, torch

        def child(queue):
            queue.put(torch.ones(3).sum().item())

        if __name__ == "__main__":
            print(ATTEMPT, random.random(), numpy.random.rand(), torch.rand(1).item())
            assert torch.get_num_threads() == 2 and not torch.cuda.is_initialized()
            assert (torch.ones(512, 512) @ torch.ones(512, 512)).max() == 512
            assert sum(torch.utils.data.DataLoader(range(5), num_workers=2)) == 10
            torch.optim.Adam([torch.nn.Parameter(torch.ones(1))])
            ready()
            if ATTEMPT == 0:
                wait_for(f"ready-0-{1 - RANK}")
                die()
            if RANK == 0:
                spawn = multiprocessing.get_context("spawn")
                queue = spawn.Queue()
                spawn.Process(target=child, args=(queue,)).start()
                assert queue.get() == 3
    """)
    job = site.run("--nproc-per-node", 2, "--max-restarts", 1, "train.py", "${local_rank}")
    assert site.starts() == ["cold", "warm"]
    draws = [draw for attempt in range(2) for line in lines(job, attempt) for draw in line.split()]
    assert len(set(draws)) == 12
    warm_output = site.call("logs", "--attempt", 1).stdout
    assert "afresh" not in warm_output
    assert "leaked" not in warm_output


def test_the_users_own_files_are_read_afresh(site):
    site.install("library", COUNTED)
    site.write("settings.py", "VALUE = 'old'")
    site.script(
        "import library, settings; print(ATTEMPT, 'first', settings.VALUE); ready(); time.sleep(600)"
    )
    job = site.start("train.py")
    (pid,) = job.ready()
    job.until(lambda: site.processes("remuster standby"))
    site.write("settings.py", "VALUE = 'edited'")
    site.script("import library, settings; print(ATTEMPT, 'second', settings.VALUE)")
    os.kill(pid, signal.SIGKILL)
    assert job.wait().stdout == "0 first old\n1 second edited\n"
    assert (site.starts(), imports(site)) == (["cold", "warm"], 2)


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import os; VALUE = os.getenv('RANK')", "it reads RANK"),
        ("import os; VALUE = os.environ.copy()['LOCAL_RANK']", "it reads "),
        ("import os; VALUE = os.environ['SHARD']", "SHARD differs between ranks"),
        ("import os; VALUE = os.getpid()", "takes the process id"),
        ("import uuid; VALUE = uuid.uuid4()", "takes random numbers"),
        ("import random; VALUE = random.Random().random()", "takes random numbers"),
        ("import random; VALUE = random.random()", "uses the global random generator"),
        ("from settings import VALUE", "settings.py, which is read afresh"),
        ("import sys; VALUE = sys.argv[1]", "sys.argv differs between ranks"),
        (
            "import os; VALUE = [int(v) for k, v in os.environ.items() if k == 'RANK']",
            "it reads RANK",
        ),
        (
            "import os; COPY = os.environ.copy()\ndef __getattr__(_): return COPY['RANK']",
            "it reads ",
        ),
        ("import tempfile; VALUE = tempfile.mkdtemp()", "takes a temporary directory"),
        (
            "import __main__, multiprocessing as m; m.get_start_method(); VALUE = getattr(__main__, 'RANK', 0)",
            "fixes the start",
        ),
        ("import __main__; VALUE = __main__.RANK", "raised AttributeError"),
        (
            "import __main__; LOG = open('log', 'a'); VALUE = getattr(__main__, 'RANK', 0)",
            "log open",
        ),
        (
            "import __main__, threading, time; VALUE = getattr(__main__, 'RANK', 0)\n"
            "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()",
            "it starts a thread",
        ),
    ],
)
def test_a_library_that_cannot_be_shared_is_imported_afresh_after_an_early_fault(
    site, library, reason
):
    site.install("harmless", COUNTED)
    site.install("library", "import harmless\n" + library)
    site.write("settings.py", "import __main__; VALUE = getattr(__main__, 'RANK', 0)")
    site.script(
        "os.environ['SHARD'] = str(RANK)\nimport library; print(ATTEMPT, library.VALUE)\n", RESTART
    )
    job = site.run("--nproc-per-node", 2, "--max-restarts", 1, "train.py", "${local_rank}")
    assert len(set(lines(job, 1))) == 2
    assert "`library` is imported afresh: " in job.stderr
    assert reason in job.stderr


@pytest.mark.parametrize("listing", ["os.environ.items()", "dict(os.environ).items()"])
def test_a_library_that_only_looks_through_the_environment_is_preloaded(site, listing):
    site.install(
        "library", COUNTED + f"import os; OWN = {{k: v for k, v in {listing} if k[:2] == 'L_'}}"
    )
    site.run(site.script("import library\n", RESTART))
    assert (site.starts(), imports(site)) == (["cold", "warm"], 2)


def test_what_the_script_did_before_the_import_still_comes_first(site):
    site.install(
        "noisy",
        "import atexit, warnings; atexit.register(print, 'library'); warnings.warn('noise')",
    )
    site.install("logger", "import sys; STREAM = sys.stderr")
    site.install("user", "import library")
    site.install("library", "WHERE = 'installed'")
    site.write("vendor/library.py", "WHERE = 'vendored'")
    site.script("""
        import atexit, io, warnings
        atexit.register(print, "script")
        warnings.simplefilter("ignore")
        sys.path.insert(0, "vendor")
        import noisy, user
        sys.stderr = io.StringIO()
        import logger
        print(logger.STREAM is sys.stderr, user.library.WHERE)
        sys.exit(1 - ATTEMPT)
    """)
    job = site.run("train.py")
    assert job.stdout == "True vendored\nlibrary\nscript\n" * 2
    assert "noise" not in job.stderr
    assert site.starts() == ["cold", "warm"]


def test_a_library_that_uses_torchs_global_state_is_imported_afresh(site):
    site.install("layers", "import torch; LAYER = torch.nn.Linear(2, 2)")
    site.install("doubles", "import torch; torch.set_default_dtype(torch.float64)")
    site.script("""
        import torch
        torch.manual_seed(0)
        import layers
        print(torch.rand(1).item())
        import doubles
        sys.exit(1 - ATTEMPT)
    """)
    cold, warm = site.run("train.py").stdout.split()
    assert (warm, site.starts()) == (cold, ["cold", "warm"])


def test_a_rank_that_has_met_its_peers_does_not_start_again_alone(site):
    site.install("native", "import os, markupsafe._speedups; os.getenv('RESUMING')")
    site.script(
        """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if ATTEMPT and RANK == 0:
            os.environ["RESUMING"] = "1"
        import native
        dist.barrier()
    """,
        RESTART,
    )
    site.run("--nproc-per-node", 2, "--max-restarts", 1, "train.py")
    assert [incident["charged"] for incident in site.report()["incidents"]] == [True, False]


def test_native_code_that_does_not_name_a_variable_stays_warm_when_it_changes(site):
    site.script("os.environ['QZ_SEED'] = str(ATTEMPT)\nimport markupsafe._speedups\n", RESTART)
    assert "preloaded" not in site.run("train.py").stderr
    assert site.starts() == ["cold", "warm"]


def test_what_an_unfit_library_imports_is_still_preloaded(site):
    site.install("library", COUNTED)
    site.install("wrapper", "import library, os; os.environ['RANK']")
    site.script(
        "import wrapper; before = open('imports').read()\n", RESTART, "ATTEMPT < 3 and die()"
    )
    site.run("train.py")
    assert site.starts() == ["cold", "warm", "warm", "warm"]
    assert imports(site) == 3, "in the cold rank, in the refused trial, and for good"


def test_a_variable_set_before_the_import_is_seen_by_the_preloaded_library(site):
    site.install("library", COUNTED + "import os; MODE = os.getenv('MODE')")
    site.script(
        "os.environ['MODE'] = 'fast'\nimport library; print(ATTEMPT, library.MODE)\n", RESTART
    )
    assert lines(site.run("train.py"), 1) == ["fast"]
    assert imports(site) == 2


def test_a_variable_that_changes_between_attempts_is_never_stale(site):
    site.install("library", "import os; MODE = os.getenv('MODE')")
    site.script(
        "os.environ['MODE'] = f'm{ATTEMPT}'\nimport library; print(library.MODE); ATTEMPT < 3 and die()"
    )
    assert site.run("train.py").stdout.split() == ["m0", "m1", "m2", "m3"]


def test_native_code_loaded_under_other_conditions_makes_the_rank_start_again_cold(site):
    site.script(
        "os.environ['OMP_NUM_THREADS'] = str(ATTEMPT + 1)\nimport torch; print(torch.get_num_threads())\n",
        RESTART,
    )
    job = site.run("train.py")
    assert job.stdout.split() == ["1", "2"]
    assert "cold: `torch` was preloaded, but the script changes OMP_NUM_THREADS" in job.stderr
    assert site.starts() == ["cold", "cold"]


def test_a_copy_that_the_script_puts_first_wins_over_the_preloaded_one(site):
    site.install("library", "WHERE = 'installed'")
    site.write("vendor/library.py", "WHERE = 'vendored'")
    site.script(
        "ATTEMPT and sys.path.insert(0, 'vendor')\nimport library; print(library.WHERE)\n", RESTART
    )
    assert site.run("train.py").stdout.split() == ["installed", "vendored"]


def test_setuptools_which_torch_compile_imports_stays_warm(site):
    site.install("library", "import os; os.environ['RANK']")
    site.script("import setuptools, distutils, library; print(distutils.__file__)\n", HOLD)
    job, _ = restart_once_prepared(site, ranks=1)
    cold, warm = job.stdout.split()
    assert (warm, site.starts()) == (cold, ["cold", "warm"])
    assert "another copy" not in job.stderr


@pytest.mark.parametrize("first", ["json", "multiprocessing"])
def test_pickles_which_key_torch_compiles_cache_are_the_same(site, first):
    # Like torch's memory formats, this is pickled by way of the first module that imports its package.
    site.install(
        "library/__init__",
        """
        import library.early, multiprocessing, library.late
        class Format:
            __module__ = None
            def __reduce__(self): return "library.FORMAT"
        FORMAT = Format()
        """,
    )
    site.install("library/early", "import library")
    site.install("library/late", "import library")
    site.script(f"import {first}, library, pickle; print(pickle.dumps(library.FORMAT))\n", RESTART)
    cold, warm = site.run("train.py").stdout.splitlines()
    assert (warm, site.starts()) == (cold, ["cold", "warm"])


def test_a_killed_fork_server_is_replaced(site):
    site.install("library")
    job = site.start(site.script("import library; ready(); ATTEMPT or time.sleep(600)"))
    (standby,) = job.until(lambda: site.processes("remuster standby"))
    signal_all([*site.processes("remuster fork-server"), standby], signal.SIGKILL)
    job.until(lambda: set(site.processes("remuster standby")) - {standby})
    os.kill(*job.ready(), signal.SIGKILL)
    job.wait()
    assert site.starts() == ["cold", "warm"]


@pytest.mark.parametrize(
    ("flags", "env", "reason"),
    [
        (["--no-warm"], {}, "--no-warm is set"),
        ([], {"PYTHON_EXEC": "./wrapper"}, "PYTHON_EXEC names a wrapper"),
    ],
)
def test_a_cold_restart_says_why(site, flags, env, reason):
    site.install("library", COUNTED)
    (site / site.write("wrapper", '#!/bin/sh\nexec python "$@"')).chmod(0o755)
    job = site.run(*flags, site.script("import library\n", RESTART), env=env)
    assert (site.starts(), imports(site)) == (["cold", "cold"], 2)
    assert f"starting cold: {reason}" in job.stderr


def test_with_preload_the_first_start_is_warm_and_imports_once(site):
    site.install("library", "open('imported', 'a').write('x')")
    site.run("--preload", "library", "--nproc-per-node", 3, site.script("import library"))
    assert (site.starts(), (site / "imported").read_text()) == (["warm"], "x")
    assert "`absent` is imported afresh" in site.run("--preload", "absent", "train.py").stderr
    assert site.starts() == ["cold"]
    assert "not a module's name" in site.run("--preload", "a'b", "train.py", code=2).stderr


def restart_once_prepared(site, *flags, ranks=2):
    """Runs a script that ends with `HOLD`, and kills rank 0 once each rank has a standby of its own."""
    job = site.start("--nproc-per-node", ranks, "--max-restarts", 1, *flags, "train.py")
    pids = job.ready(ranks)
    await_prepared(job, ranks)
    (site / "imports").write_text("")
    os.kill(pids[0], signal.SIGKILL)
    job.ready(ranks, attempt=1)
    imported = (site / "imports").read_text().split()
    return job.finish(), imported


def install_big(site, first_line):
    """Installs `big`, which has too many modules to be imported in a warm start."""
    site.install("big/__init__", first_line + "".join(f"\nimport big.m{n}" for n in range(60)))
    for number in range(60):
        site.install(f"big/m{number}")


def test_a_standby_imports_as_its_own_rank_what_ranks_cannot_share(site):
    site.install("harmless", COUNTED)
    site.install("library/__init__", COUNTED)
    site.install(
        "library/lazy",
        COUNTED + "import harmless, logging, os, random, uuid\n"
        "OWN = os.environ['RANK'], os.environ['SHARD'], os.getpid(), logging.root.hasHandlers()\n"
        "DRAWS = uuid.uuid4(), random.random()",
    )
    site.script(
        """
        import library, logging
        os.environ["SHARD"] = f"s{RANK}"
        logging.basicConfig()
        from library import lazy
        assert lazy.OWN == (str(RANK), f"s{RANK}", os.getpid(), True)
        print(ATTEMPT, *lazy.DRAWS)
        """,
        HOLD,
    )
    job, imported = restart_once_prepared(site)
    assert (site.starts(), imported) == (["cold", "warm"], [])
    assert len({draw for line in lines(job, 1) for draw in line.split()}) == 4
    assert "afresh" not in job.stderr


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("VALUE = os.environ['TORCHELASTIC_RESTART_COUNT']", "it reads TORCHELASTIC_RESTART_COUNT"),
        ("import random; VALUE = random.random()", "it uses the global random generator"),
        ("open('log' + os.environ['RANK'], 'w').close()", "it overwrites log0"),
    ],
)
def test_a_start_that_imports_a_big_library_afresh_is_not_called_warm(site, library, reason):
    site.install("fit", COUNTED + "import os; os.environ['RANK']")
    install_big(site, f"import fit, os\n{library}")
    site.script(
        "import random; random.seed(0)\nimport big\nATTEMPT or mark('log0', 'live')\n", HOLD
    )
    job = site.start("train.py")
    (pid,) = job.ready()
    await_prepared(job, 1)
    assert (site / "log0").read_text() == "live"
    (site / "imports").write_text("")
    os.kill(pid, signal.SIGKILL)
    job.ready(attempt=1)
    assert imports(site, "fit") == 0
    job.finish()
    why = f"a forked rank imported `big` afresh: {reason}"
    assert f"this start is not warm: {why}" in job.stderr
    assert site.starts() == ["cold", "cold"]
    assert why in site.report()["attempt_history"][1]["cold_reason"]


def test_a_forked_attempt_that_was_not_warm_still_earns_a_cold_one(site):
    install_big(site, "import os; os.environ['MASTER_PORT']")
    site.install("library")
    site.script("import library, big\n", RESTART, "assert ATTEMPT == 2")
    assert "trying once more, cold" in site.run("--max-restarts", 1, "train.py").stderr


def test_a_rank_that_moves_never_keeps_the_imports_of_its_old_place(site):
    site.install("local", COUNTED + "import os; os.environ['LOCAL_RANK']")
    site.install(
        "library", "import local, os; PLACE = os.environ['RANK'], os.environ['WORLD_SIZE']"
    )
    site.script("import library; print(ATTEMPT, RANK, *library.PLACE)\n", HOLD)
    job = site.start("--local-nodes", 2, "--nnodes", "1:2", "train.py")
    pids = job.ready(2)
    await_prepared(job, 2)
    os.kill(parent(pids[0]), signal.SIGKILL)
    job.ready(attempt=1)
    job.finish()
    world = site.report()["attempt_history"][1]["world_size"]
    assert lines(job, 1) == [f"{rank} {rank} {world}" for rank in range(world)]


def test_a_spare_imports_ahead_all_that_does_not_depend_on_its_place(site):
    site.install("local", COUNTED + "import os; os.environ['LOCAL_RANK']")
    site.install("library", COUNTED + "import local, os; RANK = os.environ['RANK']")
    site.script("import library; print(ATTEMPT, RANK, library.RANK)\n", HOLD)
    job = site.start("--local-nodes", 2, "--spares", 1, "train.py")
    pids = job.ready(2)
    await_prepared(job, 3)
    (site / "imports").write_text("")
    os.kill(parent(pids[1]), signal.SIGKILL)
    job.ready(2, attempt=1)
    assert (site / "imports").read_text() == "library "
    assert lines(job.finish(), 1) == ["0 0", "1 1"]


def test_a_failing_ranks_last_import_does_not_cost_the_prepared_standbys(site):
    site.install("library", COUNTED + "import os; os.environ['RANK']")
    site.install("reporter")
    site.script("import library; ready(); wait_for('fail'); import reporter; ATTEMPT or die()")
    job = site.start("train.py")
    await_prepared(job, 1)
    (site / "fail").touch()
    job.wait()
    assert (site.starts(), imports(site)) == (["cold", "warm"], 3)


def test_a_new_value_for_a_part_that_loads_late_is_never_stale(site):
    site.install("library/__init__")
    site.install("library/lazy", "import os; HOME = os.environ['LIBRARY_HOME']")
    site.script("""
        import library
        os.environ["LIBRARY_HOME"] = f"home{ATTEMPT}"
        from library import lazy
        print(lazy.HOME)
        ATTEMPT < 2 and die()
    """)
    assert site.run("train.py").stdout.split() == ["home0", "home1", "home2"]


# Stands in for the CUDA driver, which opens a pipe and starts a thread when it is initialised.
DRIVER = """
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
static int owner, has_context, device;
static void *idle(void *unused) { for (;;) pause(); }
int cuInit(void) {
    int ends[2];
    pthread_t thread;
    owner = getpid();
    device = atoi(getenv("CUDA_VISIBLE_DEVICES"));
    return pipe(ends) || pthread_create(&thread, 0, idle, 0);
}
int cuDeviceGetCount(int *count) { *count = 1; return owner ? 0 : 3; }
int cuDevicePrimaryCtxRetain(void) { has_context = 1; return 0; }
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) { *active = has_context; return 0; }
int usable_device(void) { return owner == getpid() ? device : -1; }
"""


@pytest.mark.parametrize("takes_memory", [False, True])
def test_a_standby_may_initialise_the_gpu_driver_but_not_take_memory(site, takes_memory):
    source = site / site.write("driver.c", DRIVER)
    flags = ["-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", site / "libcuda.so.1", source], check=True)
    site.install(
        "library",
        COUNTED + "import ctypes; DRIVER = ctypes.CDLL('./libcuda.so.1'); DRIVER.cuInit()\n"
        f"{takes_memory} and DRIVER.cuDevicePrimaryCtxRetain()",
    )
    site.install("harmless")
    site.script(
        "os.environ['CUDA_VISIBLE_DEVICES'] = str(RANK + 4)\n"
        "import harmless, library; print(ATTEMPT, RANK, library.DRIVER.usable_device())\n",
        HOLD,
    )
    job, imported = restart_once_prepared(site)
    assert lines(job, 1) == ["0 4", "1 5"]
    assert imported == ["library"] * 2 * takes_memory
    assert ("it takes GPU memory" in job.stderr) == takes_memory


def test_a_rank_that_fails_on_being_stopped_keeps_its_files_and_exit_handlers(site):
    site.script("""
        import atexit, gzip
        if (ATTEMPT, RANK) == (0, 1):
            plain, packed = open("plain", "w"), gzip.open("packed", "wt")
            atexit.register(lambda: [file.write("last") for file in (plain, packed)])
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            ready()
            time.sleep(600)
        wait_for("ready-0-1")
        ATTEMPT or die()
    """)
    site.run("--nproc-per-node", 2, "train.py")
    assert (
        (site / "plain").read_bytes() == gzip.decompress((site / "packed").read_bytes()) == b"last"
    )
