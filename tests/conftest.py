import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import base
import browser
import pytest
from framework_rig import Script
from network import Network
from receiver import Receiver
from recover_rig import Recovering
from rig import ROOT, Site, need, signal_all
from server_rig import Server
from training_rig import Trainer
from xdist.scheduler import LoadScopeScheduling

CLUSTER_SUITES = ["kubernetes", "slurm"]
# Nearly every test of these starts PyTorch several times. The longest come first.
LONG_SUITES = [
    "test_trainer.py",
    "test_ladder.py",
    "test_restarts.py",
    "test_snapshots.py",
    "test_checkpoint_owners.py",
    "test_checkpoints.py",
    "test_ladder_nodes.py",
    "test_checkpoint_timing.py",
    "test_lookahead.py",
    "test_lightning.py",
    "test_rehearsal.py",
    "test_install.py",
    "test_checkpoint_failures.py",
    "test_diagnosis.py",
    "test_frameworks.py",
    "test_hangs.py",
    "test_live.py",
    "test_manual.py",
    "test_moving.py",
    "test_nodes.py",
    "test_oldest_torch.py",
    "test_server_ladder.py",
    "test_takeover.py",
    "test_warm.py",
    "test_warm_frameworks.py",
    "test_wrappers.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also run the long suites and those on clusters"
    )


def pytest_configure(config):
    base.may_install = config.getoption("--all")
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    """The longest suites start first, so that no core is idle while one of them runs alone at the end."""
    order = CLUSTER_SUITES + LONG_SUITES

    def position(item):
        suite = item.nodeid.removeprefix("tests/").partition("::")[0].partition("/")[0]
        return order.index(suite) if suite in order else len(order)

    items.sort(key=position)


def pytest_ignore_collect(collection_path, config):
    """A suite that is named on the command line never comes here."""
    is_left_out = collection_path.name in CLUSTER_SUITES + LONG_SUITES
    return True if is_left_out and not config.getoption("--all") else None


def pytest_terminal_summary(terminalreporter, config):
    if not (config.getoption("--all") or config.getoption("file_or_dir")):
        terminalreporter.write_line(
            "The long training suites, Kubernetes and Slurm were left out; --all runs them."
        )


class ByFileOrCluster(LoadScopeScheduling):
    """A worker takes a whole file, or all the tests that share a cluster."""

    def _split_scope(self, nodeid):
        file = nodeid.partition("::")[0]
        return os.path.dirname(file) if file.count("/") > 1 else file


def pytest_xdist_make_scheduler(config, log):
    return ByFileOrCluster(config, log)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    for job in site.jobs:
        job.process.kill()
        job.process.wait()
    signal_all(site.processes(), signal.SIGKILL)


@pytest.fixture
def preloading(site):
    site.preloads = True
    # A lone rank would otherwise have a thread for each core, and they spin while other tests have the cores.
    site.env["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def without_snapshots(site):
    """For tests of what a restart does that has only checkpoints to go on from."""
    site.flags = ("--snapshots", "off")


@pytest.fixture
def network():
    network = Network("abcd")
    try:
        network.build()
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make network namespaces: {error}")
    else:
        yield network
    finally:
        network.remove()


@pytest.fixture
def server(site):
    return Server(site)


@pytest.fixture(scope="module")
def chromium():
    with browser.launch(need("chromium", "chromium", "fonts-dejavu-core")) as launched:
        yield launched


@pytest.fixture
def tab(chromium):
    tab = browser.Tab(chromium)
    yield tab
    tab.close()
    assert tab.complaints == []


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def gpus(site):
    """Gives the site three GPUs, through a stand-in for the driver's library, and a kernel log."""
    library = site / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/nvml.c"], check=True)
    (site / "kernel.log").write_text("NVRM: Xid (PCI:0000:0a:00): 79, long before this job\n")
    site.env.pop("CUDA_VISIBLE_DEVICES", None)
    site.env |= {"LD_LIBRARY_PATH": str(site.path), "REMUSTER_KERNEL_LOG": str(site / "kernel.log")}

    def log(line):
        with open(site / "kernel.log", "a") as file:
            file.write(f"4,1234,5678,-;NVRM: Xid {line}\n")

    return log


@pytest.fixture
def trainer(site, undisturbed):
    return Trainer(site, undisturbed)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A run with no fault, made once for each size and set of options."""

    @functools.cache
    def results(ranks, options):
        trainer = Trainer(Site(tmp_path_factory.mktemp("undisturbed")), None)
        trainer.start("--nproc-per-node", ranks, **json.loads(options)).wait()
        assert trainer.site.report()["incidents"] == []
        return trainer

    return lambda ranks, **options: results(ranks, json.dumps(options))


@pytest.fixture(scope="session")
def unprotected(tmp_path_factory):
    """The results of a script in `frameworks` with no fault and no snapshots, made once for each set of options."""

    @functools.cache
    def results(name, ranks, options):
        script = Script(Site(tmp_path_factory.mktemp("unprotected")), name)
        script.run("--nproc-per-node", ranks, snapshots="off", **json.loads(options))
        return script.results()

    return lambda name, ranks, **options: results(name, ranks, json.dumps(options))


@pytest.fixture
def memory_cgroup():
    """Makes a memory cgroup with a given limit below this process's own."""
    groups = dict(
        line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    if "memory" in groups:
        parent, limit = Path("/sys/fs/cgroup/memory" + groups["memory"]), "memory.limit_in_bytes"
    else:
        parent, limit = Path("/sys/fs/cgroup" + groups[""]), "memory.max"
    group = parent / f"remuster-test-{os.getpid()}"

    def make(size):
        try:
            group.mkdir(exist_ok=True)
            (group / limit).write_text(str(size))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        return group

    yield make
    if group.exists():
        group.rmdir()


@pytest.fixture
def recovering(site, request):
    server = Recovering(site, getattr(request, "param", "python"))
    yield server
    for manager in server.managers:
        manager.close()
