"""How long does each page of the dashboard take in a browser, with 10,000 jobs and 1,000 nodes?

With a file's name, it saves the manual's picture there instead.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import base
import browser
import harness
import server

JOBS, NODES, RUNNING = 10_000, 1000, 100
TIMES = 7
# Each of the 100 queues runs one job.
QUEUES = """\
partitions:
  - name: default
    placementrules: [{name: provided, create: true}]
    queues: [{name: root, submitacl: "*", childtemplate: {maxapplications: 1}}]
"""
# Each with a text that only it has.
PAGES = {
    "jobs?q=job-9999-": "job-9999-",
    "nodes": f"{NODES} healthy",
    "jobs": "job-9990-",
    "queues": "team99",
}


def timed(action: Callable[..., object], *arguments: object) -> float:
    began = time.monotonic()
    action(*arguments)
    return time.monotonic() - began


@contextlib.contextmanager
def open_tab(link: str) -> Iterator[browser.Tab]:
    with browser.launch(base.program("chromium", "chromium", "fonts-dejavu-core") or "") as own:
        tab = browser.Tab(own)
        tab.open(link)
        yield tab


def show(tab: browser.Tab, route: str) -> float:
    """Comes from a page that has none of the texts."""
    tab.go("services", "Services")
    return timed(arrive, tab, route)


def arrive(tab: browser.Tab, route: str) -> None:
    tab.page.goto(f"{tab.origin}#/{route}")
    has = "text => document.querySelector('main').textContent.includes(text)"
    while not tab.page.evaluate(has, PAGES[route]):
        time.sleep(0.002)
    tab.page.evaluate("new Promise(requestAnimationFrame)")


def measure(own: server.Server) -> None:
    own.send(server.submissions(JOBS - 1))
    base.until(lambda: sum(job["phase"] == "Running" for job in own.jobs()) == RUNNING)
    link = own.command("dashboard").strip()
    with open_tab(link) as tab:
        rounds = [{route: show(tab, route) for route in PAGES} for _ in range(TIMES)]
    listing = [timed(own.command, "jobs") for _ in range(TIMES)]
    print(f"`remuster jobs`: {harness.spread(listing)}")
    for route in PAGES:
        drawn = [times[route] for times in rounds]
        made = median(timed(browser.page_of, link, route) for _ in range(TIMES))
        ratio = median(drawn) / median(listing)
        print(
            f"{route}: {harness.spread(drawn)}, ratio {ratio:.2f}; the server's part {made:.3f} s"
        )


def picture(file: str) -> None:
    flags = [
        "--name=pretrain",
        "--local-nodes=2",
        "--spares=1",
        "--hang-timeout=2",
        "--dashboard=0",
    ]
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
                    subprocess.run(
                        ["remuster", "inject", "pretrain", *fault.split()], env=env, check=True
                    )
            with open_tab(browser.link_in(Path(name, "output").read_text()) or "") as tab:
                tab.go("jobs/pretrain", "lost n1")
                tab.page.screenshot(path=file)
        finally:
            job.terminate()
            job.wait()


def main() -> None:
    if sys.argv[1:]:
        return picture(sys.argv[1])
    with tempfile.NamedTemporaryFile("w") as queues:
        print(QUEUES, file=queues, flush=True)
        nodes = [f"--local-nodes={NODES}", "--node-resources=cpu=1,memory=1Gi"]
        with server.serving(*nodes, f"--queues={queues.name}") as own:
            measure(own)


if __name__ == "__main__":
    main()
