import itertools

import pytest
from base import until
from cluster import Cluster
from space import VOLCANO_CRDS, Space

NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def cluster():
    """Three nodes, with the operator and its standby on the first, which no test harms."""
    cluster = Cluster()
    if cluster.obstacle():
        pytest.skip(cluster.obstacle())
    arguments = {
        "APISERVER_ARGS": cluster.audit_arguments(),
        "CONTROLLER_ARGS": "--node-monitor-grace-period=25s",
    }
    with cluster.running(3, **arguments):
        cluster.kubectl("apply", "-f", "-", text=VOLCANO_CRDS)
        for number in (1, 2, 3):
            offer = {"example.com/slot": "1", "nvidia.com/gpu": "2"}
            cluster.patch("nodes", "", f"node{number}/status", {"status": {"capacity": offer}})
        cluster.install(
            volcano=True,
            recover={"enabled": True},
            schedulerNames=["volcano", "yunikorn"],
            nodeSelector={"kubernetes.io/hostname": "node1"},
        )
        until(
            lambda: all(
                "nvidia.com/gpu" in n["status"]["allocatable"] for n in cluster.list("nodes", "")
            )
        )
        yield cluster
        assert cluster.refused_writes() == []


@pytest.fixture
def space(cluster, site):
    space = Space(cluster, site, f"test-{next(NUMBERS)}")
    yield space
    space.close()
