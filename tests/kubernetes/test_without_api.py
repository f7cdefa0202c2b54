"""This comes last, since kubelets take up to a minute to find the API server again."""

import time

from base import until
from test_agents import gang, ranks
from test_jobs import RESTART


def test_ranks_are_recovered_while_the_api_server_is_away_for_a_minute(space):
    gang(space)
    space.apply(space.job("plain", policies=RESTART))
    ranks(space, 2)
    space.reach("j", "Running", running=2)
    space.reach("plain", "Running")
    leader, pods = space.cluster.leader(), space.uids()
    space.cluster.script("stop-api")
    away_until = time.monotonic() + 60
    try:
        (space.site / "die-0-1").touch()
        space.exit("plain-a-0", 3)
        ranks(space, 2, attempt=1)
        until(lambda: time.monotonic() > away_until, "the minute, which is the fault itself")
        (space.site / "die-1-0").touch()
        ranks(space, 2, attempt=2)
    finally:
        space.cluster.start_api()
    space.reach("j", "Running", attempts=3, retriesUsed=2)
    until(lambda: space.uids().get("plain-a-0") not in (None, pods["plain-a-0"]))
    space.node_of("plain-a-0")
    assert (
        space.cluster.leader()["status"]["containerStatuses"]
        == leader["status"]["containerStatuses"]
    )
    assert [space.uids()[name] for name in ("j-a-0", "j-a-1")] == [pods["j-a-0"], pods["j-a-1"]]
