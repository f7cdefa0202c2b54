import pytest
import slurm as testbed

SETTINGS = """\
MessageTimeout=3
SchedulerParameters=batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=20
PartitionName=high Nodes=ALL PriorityTier=9
"""


@pytest.fixture(scope="package")
def cluster():
    if testbed.obstacle():
        pytest.skip(testbed.obstacle())
    with testbed.Slurm().running(EXTRA_CONF=SETTINGS, GPUS="2") as cluster:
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
