"""A restart never leaves a job worse off than torchrun's plain failure would."""

import os
import re
import signal

import pytest
from rig import DDP, pick, signal_all, state, until

pytestmark = pytest.mark.usefixtures("preloading")

# Gives `step()` with no peers, and `train(save)`, which dies once, after its second checkpoint.
ALONE = """
import shutil, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
def train(save):
    for number in range(1, 41):
        step()
        if number % 10 == 0:
            save(number)
            mark("saved", f"{ATTEMPT} {number}")
        if (ATTEMPT, number) == (0, 25):
            die()
"""

SAFETENSORS = "import safetensors, safetensors.torch as st\n"
DCP = "import torch.distributed.checkpoint as dcp\n"
RENAMED = """
def save(number):
    torch.save(model.state_dict(), "draft.tmp")
    os.replace("draft.tmp", "last.pt")
"""
# `result()` could return before the future's earlier callbacks have run, and so before the save is seen.
IN_BACKGROUND = """
import threading
def save(number):
    done = threading.Event()
    future = dcp.async_save(model.state_dict(), checkpoint_id=f"s{number}")
    future.add_done_callback(lambda _: done.set())
    done.wait()
"""
# How a script saves, where that leaves its second checkpoint, and how it would resume.
FORMATS = {
    "torch": (RENAMED, "last.pt", "model.load_state_dict(torch.load(open('last.pt', 'rb')))"),
    "safetensors": (
        SAFETENSORS + "save = lambda n: st.save_model(model, f'{n}.safetensors')\n",
        "20.safetensors",
        "safetensors.safe_open('20.safetensors', 'pt').get_tensor('bias')",
    ),
    "distributed": (
        DCP + IN_BACKGROUND,
        "s20",
        "dcp.load(model.state_dict(), storage_reader=dcp.FileSystemReader('s20'))",
    ),
}


def resumed(site):
    return [attempt.get("resumed") for attempt in site.report()["attempt_history"]]


def topics(site):
    return [advice["topic"] for advice in site.report()["advice"]]


@pytest.mark.parametrize("name", FORMATS)
def test_a_script_resumes_by_a_flag_or_is_stopped_before_it_writes(site, name):
    save, path, load = FORMATS[name]
    site.script(ALONE, save, f"if sys.argv[1:] == ['--resume', 'a b']: {load}\ntrain(save)")
    job = site.run("train.py", code=1)
    assert (site / "saved").read_text() == "0 20"
    assert f"without reading its checkpoint {site / path}" in job.stderr
    assert "--restart-args" in job.stderr
    assert site.incidents("kind", "action") == [("signal", "restart"), ("checkpoint", "fail")]

    site.run("--restart-args", "--resume 'a b'", "train.py")
    assert (resumed(site), site.starts()[1]) == ([None, True], "warm")
    assert "resuming" not in topics(site)


def test_with_restarts_asked_for_a_script_starts_over_and_is_told_so_at_once(site):
    site.script(ALONE, RENAMED, "train(lambda n: (save(n), ATTEMPT and wait_for('go')))")
    job = site.start("--max-restarts", 1, "train.py")
    job.until(lambda: "WARNING: the script started over" in job.stderr)
    job.finish()
    assert (resumed(site), "resuming" in topics(site)) == ([None, False], True)


def test_a_script_that_starts_over_is_stopped_long_before_its_next_checkpoint(site):
    site.script(ALONE, RENAMED, "while ATTEMPT: step(); time.sleep(0.01)\ntrain(save)")
    assert "did not resume" in site.run("train.py", code=1).stderr


@pytest.mark.parametrize(
    "start",
    [
        "shutil.rmtree('out', ignore_errors=True); os.mkdir('out')",
        "os.makedirs('out', exist_ok=True); torch.save(model.state_dict(), 'out/last.pt')",
    ],
)
def test_a_script_may_not_clear_its_checkpoint_away_as_it_starts(site, start):
    site.script(
        ALONE,
        f"{start}\nmark('begun', ATTEMPT)\n",
        "train(lambda n: torch.save(model, 'out/last.pt'))",
    )
    site.run("train.py", code=1)
    assert ((site / "begun").read_text(), (site / "out/last.pt").exists()) == ("0", True)


def test_an_earlier_stages_weights_are_no_checkpoint(site):
    site.call("-c", "import torch; torch.save({'bias': 1}, 'stage1.pt')", program="python")
    site.script(ALONE, "torch.load('stage1.pt')\ntrain(lambda n: torch.save(model, 'stage2.pt'))")
    assert "did not resume" in site.run("train.py", code=1).stderr


def test_a_script_that_goes_back_to_an_earlier_jobs_checkpoint_is_stopped(site):
    adam = "optimizer = torch.optim.Adam(model.parameters())\n"
    site.run(
        site.script(ALONE, adam, "step(); step(); torch.save(optimizer.state_dict(), 'old.pt')")
    )
    load = "optimizer.load_state_dict(torch.load('old.pt'))\n"
    site.script(ALONE, adam, load, "train(lambda n: torch.save(model, f'new-{n}.pt'))")
    assert "did not resume" in site.run("train.py", code=1).stderr
    assert (site / "saved").read_text() == "0 20"


def test_a_script_that_gives_up_on_a_torn_checkpoint_keeps_the_older_ones(site):
    load = """
        if ATTEMPT:
            os.truncate("step-20.pt", 9)
            try:
                torch.load("step-20.pt")
            except Exception:
                pass
    """
    site.script(ALONE, load, "\ntrain(lambda n: torch.save(model, f'step-{n}.pt'))")
    assert "did not resume" in site.run("train.py", code=1).stderr


def test_restart_arguments_that_find_no_checkpoint_are_pointed_to(site):
    site.script("ATTEMPT or die(); open(sys.argv[1])")
    job = site.run("--no-warm", "--restart-args", "missing.pt", "train.py", code=1)
    assert "no checkpoint had been seen" in job.stderr


@pytest.mark.parametrize("call", ["os.killpg(0, 15)", "os.kill(-os.getpgrp(), 15)"])
def test_a_script_that_ends_its_helpers_by_their_group_has_completed(site, call):
    site.run(site.script(f"import signal; signal.signal(15, lambda *_: None); {call}"))
    assert site.report()["attempts"] == 1


def test_a_filter_of_a_ranks_output_gets_to_finish(site):
    script = 'exec > >(while read -r line; do sleep 0.01; echo "$line"; done); seq 100'
    assert site.run("--no-python", "bash", "-c", script).stdout.split() == [
        str(number + 1) for number in range(100)
    ]


def test_a_copy_that_follows_a_save_is_finished(site):
    site.script(
        ALONE,
        """
        if ATTEMPT == RANK == 0:
            class Slow:
                def __fspath__(self):
                    mark("copying")
                    time.sleep(0.4)
                    return "latest.pt"
            step()
            torch.save(model.state_dict(), "last.pt")
            shutil.copyfile("last.pt", Slow())
            time.sleep(99)
        elif ATTEMPT == 0:
            wait_for("copying")
            die()
        """,
    )
    site.run("--nproc-per-node", 2, "train.py")
    assert (site / "latest.pt").read_bytes() == (site / "last.pt").read_bytes()


# What runs before `train(save)`.
HARMLESS = {
    "it saves only samples": "save = lambda n: torch.save({'model_name': 'm', 'images': torch.ones(7)}, 'samples.pt')",
    "it dies before it has renamed its first": "save = lambda n: (torch.save(model, 'a.tmp'), ATTEMPT or die())",
    "it steps before it loads": "if ATTEMPT: step(); step(); time.sleep(1); torch.load('last.pt')",
    "it fetches it from elsewhere": """
        def save(number):
            torch.save(model.state_dict(), "last.pt")
            shutil.copy("last.pt", "remote")
        if ATTEMPT:
            torch.load(shutil.copy("remote", "last.pt"))
    """,
    "it searches for a learning rate first": """
        torch.save(model.state_dict(), "before.pt")
        for _ in range(100):
            step()
            time.sleep(0.01)
        torch.load("before.pt")
        ATTEMPT and torch.load("last.pt")
    """,
    "it saves only to upload": """
        import tempfile
        def save(number):
            with tempfile.TemporaryDirectory() as directory:
                torch.save(model.state_dict(), f"{directory}/model.pt")
    """,
    "it finds its checkpoint torn": """
        if ATTEMPT:
            os.system("truncate -s 9 last.pt")
            try:
                torch.load("last.pt")
            except Exception:
                pass
    """,
    "it resumes by pickle, and only exports with torch": """
        import pickle
        def save(number):
            pickle.dump(model.state_dict(), open("state.pkl", "wb"))
            torch.save(model.state_dict(), "weights.pt")
        ATTEMPT and pickle.load(open("state.pkl", "rb"))
    """,
    "it loads a copy": "if ATTEMPT: torch.load(shutil.copy2('last.pt', 'copy'))",
    "it loads from a buffer": "import io\nif ATTEMPT: torch.load(io.BytesIO(open('last.pt', 'rb').read()))",
    "it restores its optimizer in a way of its own": """
        optimizer = torch.optim.Adam(model.parameters())
        if ATTEMPT:
            step()
            for state in optimizer.state.values():
                state["step"] += 20
    """,
    "it clears a torn checkpoint away, and goes back to an older job's": """
        def save(number):
            torch.save(model.state_dict(), f"step-{number}.pt")
            ATTEMPT or die()
        if ATTEMPT:
            os.remove("step-10.pt")
        else:
            torch.save({}, "step-5.pt")
        torch.load("step-5.pt")
    """,
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_script_that_resumes_or_has_nothing_to_resume_from_goes_on(site, case):
    job = site.run(site.script(ALONE, RENAMED, HARMLESS[case], "\ntrain(save)"))
    assert (site / "saved").read_text() == "1 40"
    assert ("resuming" in topics(site), "started over" in job.stderr) == (False, False)


def test_one_rank_on_any_node_may_read_for_all(site):
    site.script(
        DDP,
        """
        if ATTEMPT and RANK == 1:
            torch.load("last.pt")
        for number in range(30):
            step()
            if RANK == 0:
                torch.save(model.state_dict(), "last.pt")
            if (ATTEMPT, RANK, number) == (0, 1, 5):
                die()
        dist.barrier()
        """,
    )
    site.run("--local-nodes", 2, "train.py")
    assert resumed(site) == [None, True]


def test_a_job_file_gives_its_restart_arguments(site):
    site.script("print(ATTEMPT, sys.argv[1:]); ATTEMPT or die()")
    site.write(
        "job.yaml",
        """
        apiVersion: remuster.dev/v1alpha1
        kind: Job
        metadata: {name: j}
        spec:
          recovery: {restartArgs: [--from, $HOME x]}
          tasks: [{name: w, command: [python, train.py, a]}]
        """,
    )
    site.run("job.yaml")
    lines = site.call("logs", "j", "--rank", 0).stdout
    assert ("0 ['a']" in lines, "1 ['a', '--from', '$HOME x']" in lines) == (True, True)


def test_secrets_in_restart_arguments_outlive_the_controller_but_not_the_job(site):
    site.script("mark('got', sys.argv[1:]); ready(); wait_for('go')")
    env = {"HF_TOKEN": "hf_0123456789"}
    job = site.start("--restart-args", "--api-key sk-0123456789 hf_0123456789", "train.py", env=env)
    (rank,) = job.ready()
    signal_all([*site.processes("remuster controller"), rank], signal.SIGKILL)
    job.ready(attempt=1)
    assert job.marked("got") == "['--api-key', 'sk-0123456789', 'hf_0123456789']"
    job.finish()
    files = [path for path in site.home.rglob("*") if path.is_file()]
    assert [path for path in files if re.search(rb"[-_]0123456789", path.read_bytes())] == []


def test_restart_arguments_with_an_open_quote_are_refused(site):
    result = site.call("run", "--restart-args", "--from 'x", site.script(""))
    assert (result.returncode, "close each quote" in result.stderr) == (2, True)


ABORT_AT_EXIT = "import atexit; atexit.register(os.abort)\n"


@pytest.mark.parametrize("shell", [(), ("--no-python", "sh", "-c", 'python "$0"; exit $?')])
def test_a_crash_after_the_script_disturbs_no_peer_and_is_not_restarted(site, shell):
    site.script(
        f"if RANK == 1: {ABORT_AT_EXIT}",
        """
        ready()
        if RANK == 0:
            wait_for("ready-0-1")
            while os.path.exists("/proc/" + open("ready-0-1").read()):
                time.sleep(0.01)
            time.sleep(0.5)
            mark("result")
        """,
    )
    job = site.run("--nproc-per-node", 2, "--max-restarts", 2, *shell, "train.py", code=1)
    assert "rank 1: killed by SIGABRT after its script had finished" in job.stderr
    assert (site.report()["attempts"], (site / "result").exists()) == (1, True)


@pytest.mark.parametrize("leave", ["sys.exit", "exit"])
def test_a_crash_after_an_error_is_restarted(site, leave):
    site.run(site.script(f"if not ATTEMPT:\n    {ABORT_AT_EXIT}    {leave}(3)"))
    assert site.report()["attempts"] == 2


def test_a_script_that_hangs_after_its_end_is_not_restarted(site):
    site.script("import atexit; atexit.register(lambda: os.kill(os.getpid(), signal.SIGSTOP))")
    job = site.run("--hang-timeout", "1s", "train.py", code=1)
    assert (site.report()["attempts"], "had finished" in job.stderr) == (1, True)


@pytest.mark.parametrize(
    ("body", "number", "ranks"),
    [
        ("ready(); time.sleep(600)", signal.SIGINT, 1),
        ("try: ready(); time.sleep(600)\nexcept KeyboardInterrupt: sys.exit(1)", signal.SIGINT, 1),
        ("ready(); time.sleep(600)", signal.SIGTERM, 2),
    ],
)
def test_ranks_that_a_person_has_ended_stay_ended(site, body, number, ranks):
    job = site.start("--nproc-per-node", 2, site.script(body))
    pids = job.ready(2)[:ranks]
    # The agent then sees them end together, however busy the machine is.
    agents = job.children("remuster agent")
    signal_all(agents, signal.SIGSTOP), signal_all(pids, number)
    until(lambda: not any(map(state, pids)))
    signal_all(agents, signal.SIGCONT)
    assert "ended on purpose" in job.wait(1).stderr
    assert site.report()["attempts"] == 1


def test_a_script_whose_debugger_is_quit_stays_ended(site):
    result = site.call("run", site.script("breakpoint()\nprint('on')"), input="q\n")
    assert (result.returncode, site.report()["attempts"]) == (1, 1)


OBEYS = """
    def stop(*_):
        global stopping
        stopping = True
    stopping = False
    assert signal.signal(signal.SIGTERM, stop) == signal.SIG_DFL
    assert signal.getsignal(signal.SIGTERM) is stop
    ready()
    while not (ATTEMPT or stopping or os.path.exists("go")):
        time.sleep(0.01)
"""


def test_ranks_that_exit_0_on_sigterm_were_preempted(site):
    job = site.start("--nproc-per-node", 2, site.script(OBEYS))
    signal_all(job.ready(2), signal.SIGTERM)
    job.wait()
    assert pick(site.incident(), "kind", "action", "charged") == ("preempted", "restart", False)

    (site / "ready-0-0").unlink()
    job = site.start("--max-restarts", 0, "train.py")
    os.kill(job.ready()[0], signal.SIGTERM)
    assert "was sent SIGTERM, and ended with code 0" in job.wait(1).stderr


def test_a_script_that_stops_at_its_next_step_was_preempted_however_slow_that_is(site):
    body = "signal.signal(15, lambda *_: None); step(); os.kill(os.getpid(), 15); time.sleep(1); step()"
    site.run("--shutdown-timeout", "500ms", site.script(ALONE, f"if not ATTEMPT: {body}"))
    assert site.incidents("kind") == ["preempted"]


def test_a_script_that_saves_samples_without_a_pause_still_dies_of_sigterm(site):
    site.script("import torch\nwhile True: torch.save(torch.ones(9999), 'a.pt'); ready()")
    job = site.start("--shutdown-timeout", "1h", "train.py")
    job.ready()
    job.process.terminate()
    job.wait(143)


def test_a_script_that_works_on_after_sigterm_has_completed(site):
    site.script(
        "signal.signal(signal.SIGTERM, lambda *_: None); os.kill(os.getpid(), 15); time.sleep(1)"
    )
    site.run("--shutdown-timeout", "500ms", "train.py")
    assert pick(site.report(), "attempts", "incidents") == (1, [])


# `library` is upgraded after the fork server has imported it.
UPGRADED = """
    import library
    if not ATTEMPT:
        ready()
        time.sleep(600)
    library.new
"""


def test_an_error_that_comes_of_the_warm_start_gets_a_cold_one(site):
    site.install("library")
    job = site.start(site.script(UPGRADED, "\nif ATTEMPT == 3: die()"))
    (rank,) = job.ready()
    job.until(lambda: site.processes("remuster standby"))
    site.install("library", "new = 'a longer file'")
    os.kill(rank, signal.SIGKILL)
    job.wait()
    assert site.starts() == ["cold", "warm", "warm", "cold", "warm"]
    assert site.incidents("charged") == [True, True, False, True]


def test_an_error_that_a_cold_start_has_too_fails_the_job(site):
    site.install("library")
    job = site.start(site.script(UPGRADED))
    os.kill(job.ready()[0], signal.SIGKILL)
    job.wait(1)
    assert site.starts() == ["cold", "warm", "warm", "cold"]
