"""The dashboard and `report --html`, in a real browser."""

import json
import os
import re
import signal

from browser import Tab, link_in
from playwright.sync_api import expect
from rig import free_port, sign_in, signal_all
from server_rig import HOLD, batch, own, queues, task
from service_rig import Client, model_service, stage

MARKUP = """<img src=x onerror="document.title='run'"><script>alert(1)</script>&amp;"""
TALKS = f"""\
print(f"hello from {{RANK}} in {{ATTEMPT}}", flush=True)
print("\\x1b[31m10%\\r100%\\x1b[0m", {MARKUP!r}, file=sys.stderr, flush=True)
ready()
if (RANK, ATTEMPT) == (1, 0):
    wait_for("crash")
    raise OSError({MARKUP!r})
wait_for("say")
print("later", flush=True)
wait_for("go")
"""


def crashed_once(site, *flags):
    job = site.start("--name", "j", "--nproc-per-node", 2, *flags, site.script(TALKS))
    job.ready(2)
    (site / "crash").touch()
    job.until(lambda: any(site.incidents("downtime_ms")))
    return job


def test_the_link_signs_in_and_its_key_opens_nothing_but_pages(server, tab):
    server.start().submit(own("mine"))
    tab.open(f"{server.url}/")
    tab.sees("Sign in", "#enter:visible")
    assert "mine" not in tab.page.content()
    sign_in(tab, server.job)
    tab.has("a.row", ["mine"])
    key = link_in(server.job.stderr).partition("=")[2]
    assert key not in tab.page.url
    assert server.token not in server.job.stderr
    assert server.call("dashboard").stdout == link_in(server.job.stderr) + "\n"
    assert server.ask("/dashboard/jobs", token=key)[0] == 200
    for path, body in [("/v1/jobs", None), ("/v1/jobs", own("x")), ("/v1/jobs/mine/cancel", b"")]:
        assert server.ask(path, body, token=key)[0] == 401
    for page in [
        "jobs",
        "jobs/mine",
        "jobs/mine/logs",
        "nodes",
        "queues",
        "services",
        "costs",
        "key",
    ]:
        assert [server.ask(f"/dashboard/{page}", token=own)[0] for own in ("", "x")] == [401, 401]
    tab.page.click("#leave")
    tab.page.reload()
    tab.sees("Sign in", "#enter:visible")


def test_another_user_sees_no_output_and_is_signed_out_with_the_token(server, tab):
    server.start()
    with server.open("/v1/events") as events:
        server.submit(own("j", task(command="echo priv''ate >&2; exit 3"), maxRetry=1))
        event = next(line for line in events if b'"incident"' in line)
    assert "private" in server.wait("j", code=1)["incidents"][0]["detail"]
    assert json.loads(event[5:])["incident"]["detail"] is None
    token = server.call("token", "create", "--user", "ada").stdout.strip()
    tab.open(f"{server.url}/#/jobs/j")
    for typed, seen, where in [
        ("wrong", "does not know", "#refused"),
        (token, "What broke", "main"),
    ]:
        tab.page.get_by_label("Token").fill(typed)
        tab.page.keyboard.press("Enter")
        tab.sees(seen, where)
    assert tab.page.locator("details").count() == 0
    assert token not in tab.page.evaluate("JSON.stringify(localStorage)")
    tab.go("jobs/j/logs", "only for its owner")
    server.call("token", "revoke", server.read("token", "list")[0]["id"])
    tab.sees("no longer valid", "#refused")
    tab.has("main *", [])


def test_a_job_shows_its_cause_and_cost_as_they_become_known(site, tab):
    job = site.start("--name", "j", "--dashboard=0", "--nproc-per-node", 2, site.script(TALKS))
    sign_in(tab, job)
    tab.page.click("a.row")
    tab.sees("No faults")
    job.ready(2)
    (site / "crash").touch()
    tab.sees(re.compile(r"restarted, .* down"), ".incident")
    tab.has(".incident h3", [f"1. rank 1: OSError: {MARKUP}"])
    tab.sees("Traceback", ".incident pre:visible")
    phases = tab.page.locator(".incident .legend li").all_inner_texts()
    assert [text.split()[0] for text in phases] == list(site.incident()["phases_ms"])
    lanes = tab.page.locator(".lane")
    assert [lane.locator(".mark").count() for lane in lanes.all()] == [0, 1]
    width = "(path) => path.getBBox().width"
    assert all(0 < lane.locator(".down").evaluate(width) < 1000 for lane in lanes.all())
    tab.page.click(".mark")
    tab.sees("Show the whole job")
    assert tab.page.locator("main img, main script").count() == 0

    (site / "say").touch()
    job.finish()
    tab.sees("out of date", "#status")
    sign_in(tab, site.start("--listen", 0, verb="dashboard"))
    goodput = site.report()["goodput"]
    tab.sees(f"{goodput['kept_ms'] * 1000 // goodput['wall_ms'] / 10}%", "tbody")


def test_logs_are_text_follow_the_job_and_narrow_to_a_rank_and_an_attempt(site, tab):
    job = crashed_once(site, "--dashboard=127.0.0.1:0")
    sign_in(tab, job)
    tab.go("jobs/j", "Incidents")
    tab.page.click(".incident header > a")
    tab.sees("Traceback", ".log")
    assert "hello from 1 in 0" in tab.page.inner_text(".log")
    assert tab.page.inner_text(".log").count("hello") == 1
    tab.page.fill("#rank", "0")
    tab.page.fill("#attempt", "1")
    tab.has(".line:not(.stderr) span", ["hello from 0 in 1"])
    tab.has(".stderr span", [f"100% {MARKUP}"])
    (site / "say").touch()
    tab.sees("later", ".log")
    tab.page.fill("#attempt", "")
    tab.page.fill("#search", "HELLO")
    tab.has(".line span", ["hello from 0 in 0", "hello from 0 in 1"])
    expect(tab.page.locator("#search")).to_be_focused()


def test_a_long_log_shows_its_end_and_a_batch_its_first_tasks(server, tab):
    server.start("--log-limit", "1MiB")
    server.submit(
        own("long", task(command="seq 300000")), batch("b", {"command": "seq 150", "count": 3})
    )
    server.wait("long"), server.wait("b")
    sign_in(tab, server.job)
    tab.go("jobs/long/logs", "Some output was dropped")
    tab.has(
        ".line:not(.own) span",
        [str(300_001 - n) for n in range(200 - tab.page.locator(".own").count(), 0, -1)],
    )
    expect(tab.page.locator(".line").last).to_be_in_viewport()
    tab.go("jobs/b/logs", "The first 200 lines")
    tab.go("jobs/b/logs?rank=2&q=150", "150")
    tab.has(".line b", ["2"])


def test_many_jobs_are_paged_filtered_and_reached_by_keys_alone(server, tab):
    server.with_nodes(1, "cpu=1")
    server.submit(own("bad", task(command="exit 3"), maxRetry=1))
    server.wait("bad", code=1)
    server.submit(*[own(f"j{n:03}", task(resources={"cpu": 1})) for n in range(120)])
    sign_in(tab, server.job)
    tab.has(".tabs b", ["121", "1", "119", "0", "1", "0"])
    names, press = [f"j{n:03}" for n in reversed(range(120))], tab.page.keyboard.press
    tab.has("a.row", names[:50])
    tab.page.press("[rel=next]", "Enter")
    tab.has("a.row", names[50:100])
    press("/")
    tab.page.keyboard.type("J11")
    tab.has("a.row", names[:10])
    for key in ["Escape", "j", "j", "j", "k"]:
        press(key)
    server.submit(own("j11x"))
    tab.has("a.row", ["j11x", *names[:10]])
    tab.has(":focus", ["j118"])
    press("Enter")
    tab.has("h1:visible", ["j118"])
    tab.sees(server.read("explain", "j118")["cause"][1:], ".notice")
    for key, title in zip("23451", ["Nodes", "Queues", "Services", "Costs", "Jobs"], strict=True):
        press(key)
        tab.has("h1:visible", [title])
    tab.go("jobs?show=faulted", "exit")
    tab.has("a.row", ["bad"])
    tab.go("jobs?q=%25'", "No job matches")
    tab.go("jobs/none", "There is no job named none")
    press("?")
    tab.sees("Light or dark", "dialog:visible")


def test_a_job_whose_processes_were_all_killed_counts_as_stopped(site, tab):
    job = site.start(site.script("ready()\n", 'wait_for("go")'))
    job.ready()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(site.processes(), number)
    job.wait(-signal.SIGKILL)
    sign_in(tab, site.start("--listen", 0, verb="dashboard"))
    tab.has(".tabs b", ["1", "0", "0", "0", "0", "1"])
    tab.go("jobs?show=running", "No job matches")


def test_the_map_shows_a_thousand_nodes_with_their_devices_and_history(server, tab):
    server.with_nodes(1000, "cpu=4,gpu=2")
    sign_in(tab, server.job)
    tab.go("nodes", "1000 healthy")
    server.call("nodes", "quarantine", "n10", "--reason", MARKUP)
    server.call("nodes", "quarantine", "n11", "--device", "1", "--reason", "ECC")
    tab.sees("1 device out of use")
    tab.sees("1 quarantined")
    tiles = tab.page.locator(".map a")
    assert tiles.count() == 1000
    classes = [tiles.nth(n).get_attribute("class") for n in (9, 10, 11)]
    assert classes == ["healthy", "quarantined", "healthy device"]
    server.call("nodes", "release", "n10")
    tab.page.focus("#search")
    for key in ["Tab", "ArrowDown", "ArrowUp", *["ArrowRight"] * 10, "Enter"]:
        tab.page.keyboard.press(key)
    tab.has("#node h2", ["n10"])
    tab.has("#node td.wide", ["released", MARKUP, "first seen"])
    tab.sees("0 of 2 GPUs in use", "#node")
    tab.page.fill("#search", "n99")
    tab.has(".map b", ["n99", *(f"n99{n}" for n in range(10))])


def test_queues_are_shown_against_their_guarantees_with_why_jobs_wait(server, tab):
    limits = {"guaranteed": {"nvidia.com/gpu": 2}, "max": {"nvidia.com/gpu": 3}}
    server.site.write("q.yaml", queues({"name": "a", "resources": limits}, {"name": "b"}))
    server.with_nodes(1, "cpu=4,gpu=4", "--queues", "q.yaml")
    for name, queue, gpus in [("first", "a", 3), ("second", "a", 1), ("huge", "b", 9)]:
        server.submit(own(name, task(resources={"nvidia.com/gpu": gpus}), queue=queue))
    sign_in(tab, server.job)
    tab.go("queues", "3 GPUs used, 2 guaranteed, at most 3, 1 asked for")
    bar = tab.page.locator("[data-key='root.a'] rect")
    assert [rect.get_attribute("width") for rect in bar.all()] == ["50.00%", "25.00%"]
    tab.has("section a.row", ["second", "huge"])
    for name in ["second", "huge"]:
        why = server.read("explain", name)
        tab.sees(why["cause"][1:].replace("`", ""), f"[data-key='{why['uid']}']")
    tab.sees("can never fit")
    tab.page.click("text=root.a")
    tab.has("section a.row", ["second"])
    server.release("first")
    tab.sees("No job waits")


def test_a_service_shows_its_instances_and_the_loss_of_one(server, tab):
    port = free_port()
    server.start().submit(model_service("s", stage(), listen=f"127.0.0.1:{port}"), own("other"))
    sign_in(tab, server.job)
    tab.go("services", "2 of 2 ready")
    tab.has("a.row", ["s"])
    assert Client("127.0.0.1", port).ask().status == 200
    tab.sees("1 answered")
    pod = server.site.report("s")["pods"][1]
    os.kill(pod["pid"], signal.SIGKILL)
    tab.sees("1 fault")
    tab.page.click("a.row")
    expect(tab.page.locator(f"[data-lane='{pod['name']}'] .mark")).to_be_visible()
    tab.go(f"nodes?node={pod['node']}", f"{pod['name']}: killed by SIGKILL")


def test_the_page_says_when_the_server_is_gone_and_goes_on_when_it_is_back(server, tab):
    address = f"127.0.0.1:{free_port()}"

    def start():
        job = server.site.start("--listen", address, verb="server")
        job.until(lambda: link_in(job.stderr))
        return job

    job = start()
    sign_in(tab, job)
    job.process.kill()
    tab.sees("out of date", "#status")
    start()
    server.submit(own("after", task(command=HOLD)))
    tab.has("a.row", ["after"])
    tab.has("#status", ["Live"])


# For each piece of text, the contrast of WCAG 2 with what is behind it.
LEAST_CONTRAST = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((own) => ((own / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (own) => own ? [...behind(own.parentElement), getComputedStyle(own).backgroundColor] : [];
  const texts = [...document.querySelectorAll("body *")].filter((own) => own.offsetParent && own.firstChild?.data);
  const ratios = texts.map((own) => light([getComputedStyle(own).color]) / light(behind(own)));
  return [Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), light(behind(document.body))];
}"""


def test_light_and_dark_follow_the_system_or_a_key_and_both_are_legible(site, tab):
    job = crashed_once(site, "--dashboard=0")
    sign_in(tab, job)
    for scheme in ["dark", "light"]:
        tab.page.emulate_media(color_scheme=scheme)
        for route, text in [("jobs", "OSError"), ("jobs/j", "Evidence"), ("jobs/j/logs", "hello")]:
            tab.go(route, text)
            contrast, ground = tab.page.evaluate(LEAST_CONTRAST)
            assert (contrast >= 4.5, ground < 0.5) == (True, scheme == "dark"), (route, contrast)
    tab.page.keyboard.press("t")
    tab.page.reload()
    tab.sees("hello")
    assert tab.page.evaluate(LEAST_CONTRAST)[1] < 0.5


def test_a_port_that_is_taken_costs_the_dashboard_and_not_the_job(site, receiver):
    job = site.run(f"--dashboard={receiver.server_port}", site.script())
    assert "there is no dashboard: cannot listen" in job.stderr


def test_a_report_is_one_page_that_needs_no_script_and_no_network(site, chromium):
    job = crashed_once(site)
    (site / "say").touch()
    job.finish()
    (site / "piped.html").write_text(site.call("report", "j", "--html").stdout)
    assert site.call("report", "--html=bare.html", "--no-output").stderr == "Wrote bare.html.\n"
    assert not re.search("hello|Traceback", (site / "bare.html").read_text())
    assert site.call("report", "--html=no/such.html").returncode == 2
    tab = Tab(chromium, java_script_enabled=False, offline=True)
    tab.open((site / "piped.html").as_uri())
    for text in ["goodput over", f"rank 1: OSError: {MARKUP}", "Traceback", "hello from 0 in 1"]:
        assert text in tab.page.inner_text("main")
    targets = [link.get_attribute("href") for link in tab.page.locator("a").all()]
    assert set(targets) == {"#incident-1"}
    assert (tab.page.locator("img, script").count(), tab.complaints) == (0, [])
    tab.close()
