"""The dashboard tells the truth of jobs that are down, suspended, waiting or half done."""

import os
import re
import signal

from browser import Tab
from playwright.sync_api import expect
from rig import PLACED, sign_in
from server_rig import batch, own, task
from service_rig import GPU, Service, stage

# What a lane shows at its right end, where the last path that is drawn hides the others.
STATE_AT_END = """(lane) => [...lane.querySelectorAll("path")]
  .filter((path) => path.isPointInFill(new DOMPoint(999.5, 0.5))).at(-1).classList[0]"""


def test_a_service_that_is_down_has_downtime_is_among_the_failed_and_its_lanes_say_so(server, tab):
    server.with_nodes(1, "cpu=4,gpu=2")
    service = Service(server.site, stage(resources=GPU)).submit(server)
    sign_in(tab, server.job)
    tab.go("jobs/s", "Timeline")

    def state(pod):
        return tab.page.locator(f"[data-lane='s-{pod}']").evaluate(STATE_AT_END)

    (server.site / "loading").touch()
    service.kill("a-1")
    server.until(lambda: (state("a-0"), state("a-1")) == ("working", "starting"), "a loading lane")
    (server.site / "loading").unlink()
    service.reach("healthy")
    server.until(lambda: state("a-1") == "working", "a working lane")

    server.call("nodes", "quarantine", "n0")
    service.reach("failed")
    server.until(lambda: (state("a-0"), state("a-1")) == ("down", "down"), "dead lanes")
    tab.sees(re.compile(r"[1-9][\d.]* m?s down"), ".answers")
    tab.go("jobs?show=failed", "failed")
    tab.has("a.row", ["s"])
    tab.has(".tabs b", ["1", "0", "0", "0", "1", "0"])


def test_a_service_that_crashes_at_its_start_stays_listed_and_links_to_its_faults(server, tab):
    Service(server.start().site, stage(replicas=1, command=["false"])).submit(server, healthy=False)
    server.wait("s", code=1)
    sign_in(tab, server.job)
    tab.go("services", "no answer so far")
    tab.has(".title .pill", ["failed"])
    tab.page.get_by_role("link", name=re.compile(r"\d faults?")).click()
    tab.sees("exited with code 1", ".answers")
    tab.has(".lane .working", [])


def test_a_suspended_job_is_no_fault(server, tab):
    server.start().submit(own("j", task(command="touch runs; sleep 600"), recovery={}))
    server.until((server.site / "runs").exists)
    server.call("suspend", "j")
    server.reach("j", "Aborted")
    sign_in(tab, server.job)
    tab.has("tbody .pill", ["suspended"])
    tab.go("jobs/j", "No faults")
    tab.sees("remuster resume j", ".notice")
    assert not re.search("aborted|restarting", tab.page.inner_text("main"), re.I)
    assert server.call("report", "j").stdout.startswith("j suspended")
    server.call("resume", "j")
    tab.has(".title .pill", ["running"])


def test_colours_and_backticks_of_a_message_are_not_shown_raw(site, tab):
    error = r"raise OSError('\x1b[1;31mno \x1b[0m`data`')"
    job = site.run("--name", "j", "--max-restarts", 0, site.script(error), code=1)
    assert site.incident()["evidence"] == "OSError: no `data`", job.stderr
    sign_in(tab, site.start("--listen", 0, verb="dashboard"))
    for route in ["jobs", "jobs/j", f"nodes?node={site.incident()['node']}"]:
        tab.go(route, "OSError: no data")
        # The traceback quotes the script's source. A refresh would bring it back between two calls.
        without_traceback = "(main) => (main.querySelector('pre')?.remove(), main.innerText)"
        text = tab.page.locator("main").evaluate(without_traceback)
        assert not re.search(r"`|\[1;31m|\[0m", text), route


def test_a_job_that_waits_for_a_quarantined_node_is_told_which(server, tab):
    server.with_nodes(2, "cpu=1").call("nodes", "quarantine", "n1")
    server.submit(own("j", task(replicas=2, resources={"cpu": 1})))
    sign_in(tab, server.job)
    tab.go("jobs/j", "without n1, which is quarantined")
    server.call("report", "j", "--html=j.html")
    tab.origin = "file:"
    tab.page.goto((server.site / "j.html").as_uri())
    tab.sees("without n1, which is quarantined", ".notice")


def test_a_failed_batch_shows_how_far_it_got_and_its_failed_tasks(server, tab):
    command = "echo said $REMUSTER_TASK_INDEX; [ $REMUSTER_TASK_INDEX != 8 ]"
    server.start().submit(batch("b", {"command": command, "count": 300}, slots=1))
    assert server.wait("b", code=1)["tasks"]["succeeded"] == 8
    sign_in(tab, server.job)
    for route in ["jobs", "jobs/b"]:
        tab.go(route, "8 of 300")
        expect(tab.page.locator(".bar .working")).to_have_attribute("width", "2.67%")
    tab.page.click("text=Show the tasks that failed")
    tab.has(".line span", ["said 8", re.compile("task 8 is partial: it exited with code 1")])
    tab.page.uncheck("#failed")
    tab.sees("said 7", ".log")


def test_a_lane_names_each_node_that_its_rank_has_had(site, tab):
    job = site.start(
        "--name", "j", "--dashboard=0", "--local-nodes", 2, "--spares", 1, site.script(PLACED)
    )
    job.ready(2)
    site.inject("node-loss", "--node", "n1")
    job.ready(2, attempt=1)
    sign_in(tab, job)
    tab.go("jobs/j", "rank 1 on n1, then n2")
    tab.sees(re.compile("rank 0 on n0(?!,)"))


def test_costs_are_shown_by_node_queue_and_cause(server, tab):
    server.with_nodes(1, "cpu=4,gpu=2")
    policies = [{"event": "PodFailed", "action": "RestartJob"}]
    server.submit(own("j", task(resources=GPU), recovery=False, policies=policies))
    sign_in(tab, server.job)
    tab.go("costs", "no fault")
    os.kill(int(server.running("j-a-0")[-1]), signal.SIGKILL)
    tab.sees("lost to 1 fault")
    tab.has("tbody th", ["n0", "root.default", "signal"])
    tab.page.click("text=30 days")
    tab.has("[aria-current=true]", ["30 days"])
    tab.page.click("a.row")
    tab.sees("killed by SIGKILL", "#node")


def test_a_report_opens_its_log_at_the_end(site, chromium):
    site.run("--no-python", "seq", "500")
    site.call("report", "--html=r.html")
    tab = Tab(chromium, java_script_enabled=False)
    tab.open((site / "r.html").as_uri())
    log, last = (tab.page.locator(own).last.bounding_box() for own in (".log", ".line"))
    assert log["y"] < last["y"] < log["y"] + log["height"]
    tab.close()
