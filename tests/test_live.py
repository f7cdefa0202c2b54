"""`status`, `stacks`, `checkpoint` and `cancel`, on a job that is running."""

import json
import os
import signal

import pytest
from browser import link_in
from framework_rig import Script
from rig import DDP, GATE, PLACED, free_port, pick
from server_rig import own, task
from training_rig import COUNTING, saved_weights

pytestmark = pytest.mark.usefixtures("preloading")

# Rank 1 is held up by its loader's worker from step 6 on, until the test creates `go`.
HELD_UP = """
    import threading
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 1
        def __getitem__(self, index):
            mark("loading"); wait_for("go")
            return 0
    trained = threading.Event()
    def upload():
        trained.wait()
    threading.Thread(target=upload, name="uploader").start()
    for _ in range(5):
        step()
    RANK == 1 and list(torch.utils.data.DataLoader(Samples(), num_workers=1))
    step()
    trained.set()
    dist.destroy_process_group()
"""
STEPPING = """
    dist.init_process_group("gloo")
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    for _ in saving(None).steps(10**9):
        step(wrapper); time.sleep(0.02)
"""


def ask(site, *words):
    result = site.call(*words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def states(site, *name):
    return [pick(rank, "state", "step") for rank in ask(site, "status", *name)["ranks"]]


def test_a_stalled_job_shows_who_waits_and_where_and_is_not_disturbed(site, tab):
    job = site.start("--name", "j", "--nproc-per-node", 3, site.script(DDP, HELD_UP))
    job.marked("loading")
    job.until(lambda: states(site)[::2] == [("waiting", 5)] * 2, "two ranks to wait")
    # A worker that is slow to answer is left out.
    waiting, loading = job.until(
        lambda: "in __getitem__" in (stacks := ask(site, "stacks"))[-1]["stack"] and stacks
    )
    assert (waiting["ranks"], loading["ranks"]) == ([0, 2], [1])
    assert "in upload" in waiting["stack"].partition("uploader:")[2]
    assert "in __getitem__" in loading["stack"].partition("Process pt_data_worker:")[2]
    assert "== ranks 0, 2 ==" in site.call("stacks", "j").stdout
    refused = site.call("checkpoint")
    assert (refused.returncode, "not in a loop of Trainer" in refused.stderr) == (1, True)

    dashboard = site.start("--listen", f"127.0.0.1:{free_port()}", verb="dashboard")
    tab.open(dashboard.until(lambda: link_in(dashboard.stderr + dashboard.stdout)))
    tab.page.click("a.row")
    tab.page.click("nav.tabs >> text=Ranks")
    tab.sees("waiting", "tr[data-key='2']")
    tab.page.click("nav.tabs >> text=Stacks")
    tab.sees("in __getitem__", "section[data-key='1']")
    job.finish()
    assert (site.report("j")["incidents"], states(site, "j")) == ([], [])
    assert "runs no ranks" in site.call("stacks", "j").stderr


def test_ranks_that_cannot_answer_say_why(site):
    job = site.start("--local-nodes", 2, site.script(PLACED))
    os.kill(job.ready(2)[1], signal.SIGSTOP)
    job.until(lambda: states(site)[1:] == [("frozen", None)])
    plain, frozen = (group["stack"] for group in ask(site, "stacks"))
    assert ("in wait_for" in plain, frozen) == (True, "It is frozen by a stop signal.")
    watching = site.start("--watch", verb="status")
    watching.until(lambda: watching.stdout.count("frozen") > 1)
    assert site.call("cancel", site.report()["name"]).returncode == 0
    assert "cancelled by" in job.wait(143).stderr
    assert "is Aborted" in watching.wait().stdout.splitlines()[-1]


def test_a_checkpoint_on_request_changes_nothing_else(site, unprotected):
    script = Script(site, "trainer")
    job = script.start("--nproc-per-node", 2, faults=[["end", 3, 0, "wait"]])
    script.pause_at(0)
    asking = site.start("--json", verb="checkpoint")
    job.until(lambda: "is asked for" in job.stderr)
    script.go(0)
    step = json.loads(asking.wait().stdout)["step"]
    assert f"saved a checkpoint at step {step}" in job.wait().stderr
    assert (script.results(), site.report()["incidents"]) == (unprotected("trainer", 2), [])


def test_a_server_answers_for_its_jobs_and_only_to_those_who_may_ask(site, server):
    command = ["python", site.script(COUNTING, STEPPING)]
    server.with_nodes(2, "cpu=1").submit(
        own("j", task("a", 2, resources={"cpu": 1}, container={"command": command}))
    )
    server.until(lambda: [state for state, _ in states(site, "j")] == ["training"] * 2)
    step = ask(site, "checkpoint", "j")["step"]
    assert saved_weights(site) == {step: step}
    server.until(lambda: all(own > step + 2 for _, own in states(site, "j")))
    status = ask(site, "status", "j")
    assert (status["checkpoint_step"], status["snapshot_step"] >= step) == (step, True)
    assert 0 < status["ranks"][0]["steps_per_second"] <= 50
    assert "Main thread" in ask(site, "stacks", "j")[0]["stack"]

    token = site.call("token", "create", "--user", "guest").stdout.strip()
    guest = {"REMUSTER_SERVER": server.url, "REMUSTER_TOKEN": token}
    codes = [
        site.call(verb, "j", env=guest).returncode for verb in ("status", "stacks", "checkpoint")
    ]
    assert (codes, site.report("j")["incidents"]) == ([0, 2, 2], [])


def test_a_cancelled_job_saves_and_has_had_no_fault(site):
    assert "no job named `j`" in site.call("cancel", "j").stderr
    job = site.start("--name", "j", site.script(COUNTING, STEPPING))
    job.until(lambda: "training" in site.call("status", "j").stdout)
    assert site.call("cancel", "j").returncode == 0
    job.wait(143)
    report = site.report()
    assert (report["reason"][:12], report["incidents"]) == ("cancelled by", [])
    assert len(saved_weights(site)) == 1


def test_a_batch_and_a_job_file_are_cancelled_from_another_terminal(site):
    site.write("job.yaml", json.dumps(own("j", task())))
    for name, job, code in [
        ("b", site.batch([f"touch b.on; {GATE}"]), 143),
        ("j", site.start("job.yaml"), 1),
    ]:
        job.marked({"b": "b.on", "j": "j-a-0.runs"}[name])
        assert site.call("cancel", name).returncode == 0
        job.wait(code)
        assert "already" in site.call("cancel", name).stderr
