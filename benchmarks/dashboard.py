"""How long does each page of the dashboard take in a browser, with 10,000 jobs and 1,000 nodes?

With a file's name, it saves the manual's picture there instead.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import base
import browser
import harness
import server

JOBS, NODES, RUNNING = 10_000, 1000, 100
TIMES = 7
# Each with a text that only it has.
PAGES = {
    "jobs?q=job-9999-": "job-9999-",
    "nodes": f"{NODES} healthy",
    "jobs": "job-9990-",
    "queues": "team99",
}


def timed(action: Callable[..., object], *arguments: str) -> float:
    began = time.monotonic()
    action(*arguments)
    return time.monotonic() - began


def measure(tab: browser.Tab) -> None:
    def show(route: str) -> None:
        tab.page.goto(f"{tab.origin}#/{route}")
        shown = "text => document.querySelector('main').textContent.includes(text)"
        while not tab.page.evaluate(shown, PAGES[route]):
            time.sleep(0.002)
        tab.page.evaluate("new Promise(requestAnimationFrame)")

    offers = [f"--local-nodes={NODES}", "--node-resources=cpu=1,memory=1Gi", "--queues"]
    with tempfile.NamedTemporaryFile("w") as queues:
        queues.write(
            "partitions: [{name: default, placementrules: [{name: provided, create: true}], queues: "
            f"[{{name: root, submitacl: '*', childtemplate: {{maxapplications: {RUNNING // 100}}}}}]}}]"
        )
        queues.flush()
        with server.serving(*offers, queues.name) as own:
            own.send(server.submissions(JOBS - 1))
            base.until(lambda: sum(job["phase"] == "Running" for job in own.jobs()) == RUNNING)
            link = own.command("dashboard").strip()
            tab.open(link)
            rounds = [{route: timed(show, route) for route in PAGES} for _ in range(TIMES)]
            listing = [timed(own.command, "jobs") for _ in range(TIMES)]
            print(f"`remuster jobs`: {harness.spread(listing)}")
            for route in PAGES:
                drawn = [times[route] for times in rounds]
                made = median(timed(browser.page_of, link, route) for _ in range(TIMES))
                ratio = median(drawn) / median(listing)
                print(f"{route}: {harness.spread(drawn)}, ratio {ratio:.2f}; the server's part {made:.3f} s")


def picture(tab: browser.Tab, file: str) -> None:
    flags = ["--name=pretrain", "--local-nodes=2", "--spares=1", "--hang-timeout=2", "--dashboard=0"]
    with tempfile.TemporaryDirectory() as name, open(Path(name, "output"), "w+") as output:
        env = {**os.environ, "REMUSTER_HOME": name, "PYTHONPATH": str(harness.HERE)}
        Path(name, "train.py").symlink_to(harness.HERE / "workload.py")
        command = ["remuster", "run", *flags, "--nproc-per-node=2", "train.py", "100000", "0.05"]
        job = subprocess.Popen(command, cwd=name, env=env, stderr=output)
        try:
            run, attempt = harness.Run(job, Path(name)), -1
            base.until(Path(name, "steps.log").exists)
            for fault in ("kill --rank 2", "hang --rank 1", "node-loss --node n1", ""):
                attempt = run.wait_for_steps(320, attempt)
                if fault:
                    subprocess.run(["remuster", "inject", "pretrain", *fault.split()], env=env, check=True)
            tab.open(browser.link_in(run.output()) or "")
            tab.go("jobs/pretrain", "lost n1")
            tab.page.screenshot(path=file)
        finally:
            job.terminate()
            job.wait()


def main() -> None:
    with browser.launch(base.program("chromium", "chromium", "fonts-dejavu-core") or "") as chromium:
        tab = browser.Tab(chromium)
        picture(tab, sys.argv[1]) if sys.argv[1:] else measure(tab)


if __name__ == "__main__":
    main()
