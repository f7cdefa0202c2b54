"""Rolling updates of a service, by `submit`."""

import json

import pytest
from service_rig import GPU, Service, stage


def version(name, replicas=2, **fields):
    return stage(replicas=replicas, env={"VERSION": name, **fields.pop("env", {})}, **fields)


def update(service, server, *stages, code=0, **spec):
    service.manifest["spec"] |= {"stages": list(stages), **spec}
    return server.submit(service.manifest, code=code)


def versions(service):
    return {service.ask().headers["Version"] for _ in range(8)}


@pytest.mark.parametrize("replicas", [1, 3])
def test_new_instances_are_ready_before_old_ones_drain_and_no_request_fails(server, site, replicas):
    other = stage("b", 1)
    service = Service(site, version("1", replicas), other).submit(server.start())
    before = service.pods()
    (site / "loading-2").touch()
    with service.under_load("b(a({}))"):
        held = service.later(a="hold")
        ((holder, pid),) = service.holders()
        update(service, server, version("2", replicas), other, requests={"maxBody": 100})
        server.until(lambda: site.lines(f"s-a-{replicas}.runs"), "the extra instance")
        assert before.items() <= service.pods().items()
        waited = server.call("wait", "--healthy", "--timeout", "100ms", "s", code=124)
        assert "update 1 is being rolled out" in waited.stderr
        # The update is stored, and so goes on under another server.
        server.kill(), server.again()
        service.job = server
        (site / "loading-2").unlink()
        server.until(lambda: service.report()["service"]["stages"][0]["ready"] == replicas)
        server.until(
            lambda: not any(service.ask(a="describe").headers["Pod"] == holder for _ in range(9))
        )
        assert (service.pods()[holder[2:]], held.done()) == (pid, False)
        (site / "go").touch()
        assert held.result().status == 200
        server.call("wait", "--healthy", "s")
    after = service.pods()
    assert {pod for pod in after if after[pod] == before[pod]} == {"b-0", "router-0"}
    assert (service.incidents(), service.ask("x" * 101).status) == ([], 413)
    update(service, server, version("2", replicas), other)
    assert (service.report()["service"]["update"]["state"], service.pods()) == ("done", after)


@pytest.mark.parametrize(
    ("flaw", "reason"), [("broken", "has failed 2 times"), ("loading", "was not ready in time")]
)
def test_a_version_that_never_becomes_ready_is_rolled_back(server, site, flaw, reason):
    service = Service(site, version("1")).submit(server.start())
    before = service.pods()
    site.write(f"{flaw}-2", "no such model")
    with service.under_load():
        update(
            service,
            server,
            version("2", replicas=1),
            recovery={"startupTimeout": "1s"} if flaw == "loading" else {},
        )
        assert (
            f"was rolled back, as its stage a {reason}"
            in server.call("wait", "--healthy", "s", code=1).stderr
        )
    assert (service.pods(), service.state()) == (before, "healthy")
    service.kill("a-0")
    server.until(lambda: service.pods().get("a-0") not in (None, before["a-0"]))
    service.reach("healthy")
    assert versions(service) == {"1"}
    update(service, server, version("1"), recovery={})
    server.call("wait", "--healthy", "s")


def test_a_version_that_has_only_failed_replaces_nothing_and_a_shrinking_comes_last(server, site):
    service = Service(site, version("1")).submit(server.start())
    before = service.pods()
    (site / "dead-2").touch()
    assert service.ask().status == 200
    assert (
        "update 1 is being rolled out" in update(service, server, version("2", replicas=1)).stderr
    )
    server.until(lambda: service.ask().status == 500)
    # This is longer than a new version is tried for.
    server.call("wait", "--healthy", "--timeout", "6s", "s", code=124)
    assert before.items() <= service.pods().items()
    (site / "dead-2").unlink()
    with service.under_load():
        server.call("wait", "--healthy", "s")
    server.until(lambda: set(service.pods()) == {"a-0", "router-0"})
    assert versions(service) == {"2"}


def test_on_a_full_machine_instances_are_replaced_one_by_one_with_what_they_now_need(server, site):
    server.with_nodes(2, "cpu=2,gpu=1")
    service = Service(site, version("1", resources={**GPU, "cpu": 1})).submit(server)
    with service.under_load():
        update(service, server, version("2", resources={**GPU, "cpu": 2}))
        server.call("wait", "--healthy", "s")
        service.reach("healthy", faults=0)
    assert versions(service) == {"2"}
    assert [node["used"]["cpu"] for node in server.read("nodes") if not node["device"]] == [
        2000
    ] * 2


def test_an_update_keeps_its_secrets_out_of_the_database(server, site):
    secrets = ["hf_" + digit * 12 for digit in "12"]
    service = Service(site, version("1", env={"HF_TOKEN": secrets[0]})).submit(server.start())
    (site / "loading-2").touch()
    update(service, server, version("2", env={"HF_TOKEN": secrets[1]}))
    server.until(lambda: site.lines("s-a-2.runs"), "the extra instance")
    stored = b"".join(path.read_bytes() for path in site.home.glob("*.db*"))
    assert b"VERSION" in stored
    assert not any(secret.encode() in stored for secret in secrets)


def test_what_an_update_cannot_change_is_refused_with_all_of_its_file(server, site):
    service = Service(site).submit(server.start())
    renamed = json.loads(json.dumps(service.manifest).replace('"name": "a"', '"name": "z"'))
    refused = server.submit(Service(site, name="t").manifest, renamed, code=2)
    assert "an update cannot change the names or the order of its stages" in refused.stderr
    assert [job["name"] for job in server.read("jobs")] == ["s"]
