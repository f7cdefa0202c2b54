"""The resource file of the Graph Engine, and its handshake."""

import json
import os

import pytest
from rig import pick, until
from service_rig import GPU, Service, resource_file, stage

A, B = "192.0.2.10", "192.0.2.11"
ANSWERS = ("redeploy.done", "redeploy.error")


class Operator:
    def __init__(self, site):
        self.directory = site / "ge"
        self.directory.mkdir()
        self.path = self.directory / "numa_config.json"

    def write(self, nodes):
        self.path.write_text(resource_file(nodes))
        return self.path

    def answers(self):
        return [name for name in ANSWERS if (self.directory / name).exists()]

    def request(self, text=""):
        (self.directory / "redeploy").write_text(text)
        until(lambda: not (self.directory / "redeploy").exists(), "the marker to be taken")

    def answer(self):
        (name,) = until(self.answers, "an answer")
        return name.removeprefix("redeploy."), (self.directory / name).read_text()

    def change(self, nodes):
        self.write(nodes)
        self.request()
        return self.answer()


@pytest.fixture
def operator(site):
    return Operator(site)


def test_devices_and_nodes_go_and_are_used_again_when_they_return(server, site, operator):
    server.start("--resource-file", operator.write({A: [0, 1], B: [4]}))
    service = Service(site, stage(resources=GPU)).submit(server)
    places = lambda: {  # noqa: E731
        (pod["node"], *pod["devices"]) for pod in service.report()["pods"] if pod["task"] == "a"
    }
    assert places() == {(A, "0"), (B, "4")}
    with service.under_load():
        verdict, text = operator.change({A: [1], B: [4]})
        assert (verdict, text.split("\n")[1:]) == (
            "done",
            [f"lost: device 0 of {A}", "s answers", ""],
        )
        service.reach("healthy", faults=1)
        assert places() == {(A, "1"), (B, "4")}
        assert operator.change({B: [4]})[0] == "done"
        service.reach("degraded", faults=2)
    assert site.health() == {A: "quarantined", f"{A}/0": "quarantined", B: "healthy"}

    verdict, text = operator.change({B: []})
    assert verdict == "error"
    assert "s has failed: there is no capacity for its stage a" in text
    assert service.ask().status == 503
    verdict, text = operator.change({A: [0], B: [4]})
    assert verdict == "done"
    assert f"back: device 0 of {A}" in text
    assert "s answers" in text
    assert service.ask().text == "a(x)"
    service.reach("healthy", faults=3)
    assert places() == {(A, "0"), (B, "4")}
    assert service.incidents("kind", "node") == [("device", A), ("node", A), ("device", B)]


def test_every_request_gets_exactly_one_answer(site, operator):
    site.env["RESOURCE_CONFIG_PATH"] = str(operator.write({A: [0, 1, 2, 3]}))
    service = Service(site, stage(resources=GPU)).run()

    operator.request("ticket 7\n")
    assert operator.answer() == ("done", "request: ticket 7\nno service is hit\n")

    operator.path.write_text('{"cluster": [{"cluster_nodes": [\n{"node_id": 0,')
    operator.request()
    verdict, text = operator.answer()
    assert verdict == "error"
    assert "numa_config.json:2" in text
    operator.path.unlink()
    operator.request()
    assert operator.answer()[0] == "error"

    # A device that hosts nothing, in a file that is replaced by rename.
    draft = operator.directory / "draft"
    draft.write_text(resource_file({A: [0, 1, 2]}))
    os.replace(draft, operator.path)
    operator.request()
    assert operator.answer()[1].endswith(f"lost: device 3 of {A}\nno service is hit\n")

    # An edit counts only with its marker, however late that is.
    operator.write({A: [1, 2]})
    service.kill("a-1")
    service.reach("healthy", faults=1)
    assert service.pods("devices")["a-0"] == ["0"]
    operator.request()
    assert operator.answer()[0] == "done"
    service.reach("healthy", faults=2)
    assert operator.change({A: [1, 2]})[1].endswith("no service is hit\n")
    assert len(service.incidents()) == 2


def test_one_failure_does_not_stop_the_others_and_is_not_held_against_later_requests(
    server, site, operator
):
    server.start("--resource-file", operator.write({A: [0], B: [0, 1]}))
    headed = Service(site, stage(replicas=1), name="headed", head=A).submit(server)
    other = Service(site, stage(resources=GPU), name="other").submit(server)
    verdict, text = operator.change({B: [0, 1]})
    assert verdict == "error"
    assert f"headed has failed: its head node {A} is out of use" in text
    assert "other answers" in text
    other.reach("healthy", faults=1)
    assert operator.change({B: [0, 1, 2]})[0] == "done"
    assert operator.change({A: [], B: [0, 1]})[0] == "done"
    headed.reach("healthy")


def test_a_request_is_answered_by_the_next_server_if_one_dies(server, site, operator):
    server.start("--resource-file", operator.write({A: [0], B: [0]}))
    service = Service(site, stage(replicas=1, resources=GPU)).submit(server)
    lost = service.pods("node")["a-0"]
    (left,) = {A, B} - {lost}
    (site / "loading").touch()
    operator.write({left: [0]})
    operator.request("first")
    service.reach("redeploying")
    server.kill()
    server.again()
    assert operator.answers() == []
    (site / "loading").unlink()
    assert operator.answer() == ("done", f"request: first\nlost: {lost}\ns answers\n")
    service.reach("healthy", faults=1)

    server.kill()
    operator.write({lost: [0]})
    server.again()
    report = service.reach("healthy", faults=2)
    assert pick(report["incidents"][1], "kind", "node") == ("node", left)
    assert service.pods("node")["a-0"] == lost


def test_a_file_that_cannot_be_used_is_refused_at_the_start(site, operator):
    checked = site.call("check", operator.write({A: [0, 1], B: [4]}))
    assert checked.stdout.endswith("the resource file is valid: 2 nodes, 3 devices\n")
    both = site.call("server", "--resource-file", operator.path, "--local-nodes", 2)
    assert both.returncode == 2
    assert "leave one out" in both.stderr
    script = site.call("run", "--resource-file", operator.path, site.script(""))
    assert script.returncode == 2
    assert "does not apply" in script.stderr

    content = json.loads(operator.path.read_text())
    del content["cluster"][0]["cluster_nodes"][1]["item_list"]
    operator.path.write_text(json.dumps(content, indent=1))
    result = site.call("server", "--resource-file", operator.path)
    assert result.returncode == 2
    assert "cluster[0].cluster_nodes[1].item_list: a value is required" in result.stderr
