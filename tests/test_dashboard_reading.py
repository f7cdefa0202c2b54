"""The dashboard keeps a reader's place, says how current it is, and fits a phone."""

import itertools
import signal

from playwright.sync_api import expect
from rig import sign_in
from server_rig import own, queues, task
from service_rig import GPU, Service, stage

COUNTS = "n=0; while :; do echo $((n += 1)); [ $n -lt 300 ] || sleep 0.05; done"
FIRST_VISIBLE = """(log) => [...log.querySelectorAll(".line")]
  .find((line) => line.getBoundingClientRect().top >= log.getBoundingClientRect().top).lastChild.textContent"""
# The boxes of the lines of each visible text.
LINES = """(selector) => [...document.querySelectorAll(selector)].flatMap((own) => {
  const texts = document.createTreeWalker(own, NodeFilter.SHOW_TEXT), found = [];
  for (let text; (text = texts.nextNode()); ) {
    const range = document.createRange();
    range.selectNode(text);
    if (text.parentElement.checkVisibility({ visibilityProperty: true }))
      found.push([text.data, [...range.getClientRects()].map((box) => box.toJSON())]);
  }
  return found;
})"""


def refreshed(tab):
    """Waits until a page that is requested from now on has been shown, which is so once the next is requested."""
    for _ in range(2):
        with tab.page.expect_request("**/dashboard/**"):
            pass


def test_a_log_stays_where_it_is_read_and_follows_again_at_its_end(server, tab):
    server.start().submit(own("j", task(command=COUNTS)))
    sign_in(tab, server.job)
    tab.go("jobs/j/logs", "The last 200 lines")
    log = tab.page.locator(".log")
    log.evaluate("(log) => log.scrollTo(0, 300)")
    first, last = log.evaluate(FIRST_VISIBLE), tab.page.locator(".line").last.inner_text()
    refreshed(tab)
    assert log.evaluate(FIRST_VISIBLE) == first
    tab.sees("The log is paused", "#status")
    log.evaluate("(log) => log.scrollTo(0, log.scrollHeight)")
    expect(tab.page.locator(".line").last).not_to_have_text(last, use_inner_text=True)
    tab.has("#status", ["Live"])


def test_the_header_says_live_only_while_the_page_is(server, tab):
    sign_in(tab, server.start().job)
    tab.page.locator("main h1").select_text()
    tab.has("#status", ["Paused while text is selected"])
    tab.page.evaluate("getSelection().empty()")
    tab.has("#status", ["Live"])
    server.job.process.send_signal(signal.SIGSTOP)
    tab.sees("out of date", "#status")
    server.job.process.send_signal(signal.SIGCONT)
    tab.has("#status", ["Live"])


def test_a_wrong_address_or_number_signs_nobody_out_and_leaves_the_form(server, tab):
    server.start().submit(own("j", task(command="echo said")))
    server.wait("j")
    sign_in(tab, server.job)
    for route in [
        "node",
        "jobs/j/log",
        "../v1/jobs",
        "/",
        "?x",
        "key",
        "jobs/j?incident=x",
        "costs?days=-1",
    ]:
        tab.go(route, "There is no such page")
        tab.go("jobs", "Submitted")
    tab.go("jobs/j/logs", "said")
    tab.page.fill("#rank", "-1")
    tab.sees("Ranks are numbered from 0", ".notice")
    expect(tab.page.locator("#rank")).to_be_focused()
    tab.page.fill("#rank", "0")
    tab.sees("said", ".log")


def test_back_restores_the_controls_and_the_place_and_counts_follow_the_search(server, tab):
    server.with_nodes(1, "cpu=1")
    server.submit(*[own(f"j{n:02}", task(resources={"cpu": 1})) for n in range(50)])
    server.running("j00-a-0")
    sign_in(tab, server.job)
    tab.page.locator("a.row").last.scroll_into_view_if_needed()
    place = tab.page.evaluate("scrollY")
    tab.page.locator("a.row").last.click()
    tab.has("h1:visible", ["j00"])
    tab.page.go_back()
    tab.has(":focus", ["j00"])
    assert tab.page.evaluate("scrollY") == place > 0

    tab.page.click(".tabs >> text=waiting")
    tab.has("a.row", [f"j{n:02}" for n in range(49, 0, -1)])
    tab.page.fill("#search", "j0")
    tab.has(".tabs b", ["10", "1", "9", "0", "0", "0"])
    tab.page.go_back()
    tab.has(".tabs b", ["50", "1", "49", "0", "0", "0"])
    expect(tab.page.locator("#search")).to_have_value("")

    tab.go("jobs/j00/logs", "Lines")
    tab.go("jobs/j00/logs?rank=0", "Lines")
    expect(tab.page.locator("#rank")).to_have_value("0")
    tab.page.select_option("#lines", "1000")
    tab.page.wait_for_url("**lines=1000")
    tab.page.go_back()
    expect(tab.page.locator("#lines")).to_have_value("200")
    expect(tab.page.locator("#rank")).to_have_value("")


def test_on_a_phone_no_word_is_broken_no_label_overprinted_and_no_name_cut(server, tab):
    limits = {"guaranteed": GPU, "max": {"nvidia.com/gpu": 3}}
    server.site.write("q.yaml", queues({"name": "default", "resources": limits}))
    service = Service(
        server.with_nodes(1, "cpu=4,gpu=4", "--queues", "q.yaml").site, stage(resources=GPU)
    )
    service.submit(server).kill("a-0")
    service.reach("healthy", faults=1)
    long = "a-sweep-over-learning-rates-and-warm-up-steps-seed-"
    server.submit(*(own(long + seed) for seed in "12"))
    sign_in(tab, server.job)
    tab.page.set_viewport_size({"width": 390, "height": 800})
    pages = {"queues": "guaranteed", "services": "2 of 2", "costs": "1 fault", "nodes": "n0"}
    for route, text in {
        **pages,
        "jobs": long,
        "jobs/s/logs": "Lines",
        "jobs/s": "Timeline",
    }.items():
        tab.go(route, text)
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 390, route
        for text, boxes in tab.page.evaluate(LINES, "main"):
            assert len(boxes) <= len(text.replace("-", " ").split()) + len(text) // 20 + 1, (
                route,
                text,
            )
    ticks = [boxes[0] for _, boxes in tab.page.evaluate(LINES, ".ticks")]
    assert len(ticks) == 3
    assert all(one["right"] < later["left"] for one, later in itertools.pairwise(ticks))
    tab.go("jobs", long)
    is_whole = "(cells) => cells.every((cell) => cell.scrollWidth <= cell.clientWidth)"
    assert tab.page.locator("tbody th").evaluate_all(is_whole)


def test_a_long_queue_name_pushes_no_figure_off_the_screen(server, tab):
    long = "foundation-models-pretraining-ablations-long-context"
    server.site.write("q.yaml", queues({"name": long, "queues": [{"name": long}]}))
    server.with_nodes(1, "cpu=4,gpu=1", "--queues", "q.yaml")
    wide = task(resources={"nvidia.com/gpu": 2})
    server.submit(own("j", wide, queue=f"root.{long}.{long}"))
    sign_in(tab, server.job)
    tab.page.set_viewport_size({"width": 1280, "height": 800})
    for route in ("queues", "jobs"):
        tab.go(route, long)
        fit = "(tables) => tables.every((table) => table.scrollWidth <= table.clientWidth)"
        assert tab.page.locator(".scroll").evaluate_all(fit), route
