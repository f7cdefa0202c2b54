import pytest
from slurm import NODES, Slurm

SETTINGS = """\
MessageTimeout=3
SchedulerParameters=batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=20
PartitionName=high Nodes=ALL PriorityTier=9
"""
PROLOG = """\
#!/bin/sh
! mv "$SLURM_JOB_WORK_DIR/fail-prolog" "$SLURM_JOB_WORK_DIR/$SLURMD_NODENAME.failed"
"""


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    cluster = Slurm()
    if cluster.obstacle():
        pytest.skip(cluster.obstacle())
    prolog = tmp_path_factory.mktemp("slurm") / "prolog"
    prolog.write_text(PROLOG)
    prolog.chmod(0o755)
    with cluster.running(NODES, EXTRA_CONF=f"{SETTINGS}Prolog={prolog}", GPUS="2"):
        yield cluster


@pytest.fixture(autouse=True)
def slurm(cluster, site):
    # Nodes share the CPUs.
    site.env |= {**cluster.env, "OMP_NUM_THREADS": "1"}
    yield cluster
    for job in site.jobs:
        job.process.kill()
        print(job.stderr)
    for output in sorted(site.home.glob("jobs/*/slurm/*.out")):
        print(output.name, output.read_text())
    cluster.reset()
