"""Instances that run, and yet do not work."""

import contextlib
from http.client import HTTPException

import pytest
from rig import until
from service_rig import INSTANCE, Service, stage

SOON = {"unhealthyTimeout": "1s"}


def put(service, state, pod="a-0"):
    (service.site / f"{state}-{service.pods()[pod]}").touch()


def ask_until_replaced(service, ask):
    """Returns the results of `ask` until there has been an incident."""
    results = []
    until(lambda: results.extend(ask() for _ in range(4)) or service.incidents(), "an incident")
    assert service.reach("healthy", faults=1)["incidents"][0]["pod"] == "s-a-0"
    return results


@pytest.mark.parametrize("probe", [{"probe": "/ready"}, {}])
def test_a_dead_engine_loses_its_traffic_though_a_cheap_route_answers_and_is_replaced(
    server, site, probe
):
    service = Service(site, stage(**probe), recovery=SOON).submit(server.start())
    put(service, "dead"), put(service, "unready")
    statuses = ask_until_replaced(
        service,
        lambda: service.ask(path="/cheap") and service.ask(path="/cheap") and service.ask().status,
    )
    # Three show that it fails, and four trials that it goes on failing.
    assert statuses.count(500) <= (3 if probe else 8)
    # The last request may have been the trial that condemned the instance.
    assert (200 in statuses[-2:], service.ask().status) == (True, 200)
    counted = f'router="s-router-0",outcome="failed"}} {statuses.count(500)}'
    until(lambda: counted in server.ask("/metrics")[1], "the metric")


@pytest.mark.parametrize("whose", ["router's", "pod's"])
def test_an_instance_that_fails_its_probe_is_out_until_it_passes(site, whose):
    check = {
        "exec": {"command": ["sh", "-c", "! test -e unready-$REMUSTER_POD"]},
        "periodSeconds": 1,
    }
    main = {"name": "main", "command": INSTANCE, "readinessProbe": check}
    own = {"name": "a", "replicas": 2, "template": {"spec": {"containers": [main]}}}
    service = Service(
        site,
        own if whose == "pod's" else stage(probe="/ready"),
        recovery={"unhealthyTimeout": "20s"},
    ).run()
    flag = (
        site
        / f"unready-{'s-a-0' if own in service.manifest['spec']['stages'] else service.pods()['a-0']}"
    )
    flag.touch()
    service.reach("degraded")
    assert {service.ask().headers["Pod"] for _ in range(6)} == {"s-a-1"}
    flag.unlink()
    service.reach("healthy", faults=0)


def test_under_light_traffic_a_dead_engine_gets_few_of_the_requests(site):
    service = Service(site).run()
    put(service, "dead")
    # Each of these takes longer than the pause between two trials.
    statuses = [service.ask("0.6", a="slow").status for _ in range(12)]
    assert statuses.count(500) == 3


def test_errors_of_all_instances_or_of_one_client_take_out_none(site):
    service = Service(site, recovery=SOON).run()
    before = service.pods()
    (site / "dead").touch()
    assert {service.ask().headers["Pod"] for _ in range(20)} == {"s-a-0", "s-a-1"}
    (site / "dead").unlink()
    # This is longer than it takes to find a dead engine.
    slow = service.later("9", path="/slow", a="slow")
    with service.under_load():
        while not slow.done():
            assert service.ask(a="fail").status == 500
    assert (service.pods(), service.incidents()) == (before, [])


def test_where_all_probes_fail_one_instance_is_replaced_and_the_rest_follow_if_that_helps(site):
    service = Service(site, stage(probe="/ready"), recovery={"unhealthyTimeout": "500ms"}).run()
    put(service, "unready", "a-0"), put(service, "unready", "a-1")
    with service.under_load():
        service.reach("healthy", faults=2)


def test_an_instance_that_loads_behind_an_open_port_is_not_ready_with_no_probe(site):
    (site / "warming").touch()
    service = Service(site).start()
    service.job.until(
        lambda: site.lines("s-a-0.runs") and site.lines("s-a-1.runs"), "the instances"
    )
    assert site.call("wait", "--healthy", "--timeout", "1s", "s").returncode == 124
    (site / "warming").unlink()
    service.reach("healthy", faults=0)


def test_a_request_that_is_refused_with_503_goes_to_another_instance(site):
    service = Service(site).run()
    put(service, "busy")
    assert [service.ask()[:2] for _ in range(8)] == [(200, "a(x)")] * 8
    put(service, "busy", "a-1")
    reply = service.ask()
    assert (reply.status, reply.headers["Remuster-Error"]) == (503, None)


@pytest.mark.parametrize(
    ("state", "timeout"),
    [("stuck", "hangTimeout"), ("humming", "hangTimeout"), ("humming", "unhealthyTimeout")],
)
def test_neither_a_cheap_route_nor_a_keep_alive_vouches_for_stuck_work(site, state, timeout):
    service = Service(site, recovery={timeout: "500ms"}).run()
    put(service, state)

    def ask():
        service.ask(path="/cheap"), service.ask(method="GET", path="/cheap")
        with contextlib.suppress(OSError, HTTPException), service.open(timeout=1.2) as reply:
            # The client gives up after some 1.2 s of comments.
            reply.read(3 * 120)

    ask_until_replaced(service, ask)
