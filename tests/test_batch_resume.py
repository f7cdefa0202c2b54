"""What a resumed batch counts as done, what it prints, and what it leaves in the home."""

import hashlib
import json
import os
import pty
import signal

import pytest
from rig import GATE, REMUSTER, signal_all, until
from server_rig import batch

NOTE = "echo {0} >> $RAN; echo {0}"


@pytest.fixture
def run(site):
    """Runs the job `b`, and returns the names that its tasks have added to `ran`."""

    def run(*commands, code=0, prefix=(), **env):
        (site / "ran").write_text("")
        site.write("tasks.txt", "".join(f"{command}\n" for command in commands))
        arguments = ["--name", "b", "-j1", site / "tasks.txt"]
        env = {"RAN": str(site / "ran"), **env}
        site.start(*arguments, verb="batch", env=env, prefix=prefix).wait(code)
        return " ".join(site.lines("ran"))

    return run


def test_a_task_runs_again_if_a_variable_that_it_names_has_changed(site, run):
    commands = [NOTE.format(word) for word in ("a$MODEL", "b$(printenv MODEL)", "c$REMUSTER_SLOT")]
    assert run(*commands, MODEL="1") == "a1 b1 c0"
    assert run(*commands, MODEL="1", OTHER="x", REMUSTER_SLOT="7") == ""
    assert run(*commands, MODEL="2") == "a2 b2"
    assert "running 2 tasks again" in site.jobs[-1].stderr
    assert site.call("logs", "--results").stdout == "a2\nb2\nc0\n"
    assert run(*commands, MODEL="1") == "a1 b1"
    assert run(*commands) == "a b"


def test_a_task_runs_again_if_a_function_or_what_it_evaluates_has_changed(run):
    def both(word, model):
        function = {"BASH_FUNC_work%%": f"() {{ echo {word}$MODEL >> $RAN; }}"}
        return run("work", 'eval "$CODE"', CODE="echo e$MODEL >> $RAN", MODEL=model, **function)

    assert [both(*case) for case in ("a1", "a1", "b1", "b2")] == ["a1 e1", "", "b1", "b2 e2"]


def test_a_new_allocation_is_the_same_work_and_another_element_of_an_array_is_not(run):
    places = ["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_TMPDIR", "CUDA_VISIBLE_DEVICES"]
    commands = [NOTE.format("a") + f" TMPDIR {' '.join(places)}"]
    commands += [NOTE.format("b$SLURM_ARRAY_TASK_ID")]
    assert run(*commands, SLURM_ARRAY_TASK_ID="1") == "a b1"
    assert (
        run(*commands, SLURM_ARRAY_TASK_ID="2", TMPDIR="/tmp/.", **dict.fromkeys(places, "7"))
        == "b2"
    )


def test_a_task_runs_again_in_another_directory_but_not_by_another_path_to_it(site, run):
    (site / "other").mkdir()
    (site / "link").symlink_to(site.path)
    task = NOTE.format("a")
    ran = [run(task, prefix=["env", "-C", place]) for place in (".", "link", "other", ".")]
    assert ran == ["a", "", "a", "a"]


def test_a_task_that_names_its_number_runs_again_when_it_moves(run):
    numbered, plain = NOTE.format("n$REMUSTER_TASK_NUMBER"), NOTE.format("p")
    assert (run(numbered, plain), run(plain, numbered)) == ("n0 p", "n1")


def test_an_edit_that_is_undone_runs_again(site, run):
    for word in "aba":
        assert run(NOTE.format(word) + " > out") == word
        assert site.lines("out") == [word]


def test_only_the_versions_that_have_begun_replace_what_was_done(site, run):
    commands = [f"echo {name} >> $RAN; [ $MODEL = good ] || exit 1" for name in "abc"]
    assert run(*commands, MODEL="good") == "a b c"
    assert run(*commands, MODEL="typo", code=1) == "a"
    assert run(*commands, MODEL="good") == "a"


def test_a_version_that_was_killed_without_a_word_has_replaced_what_was_done(site):
    commands = [f"echo $MODEL > out; [ $MODEL = a ] || {GATE}"]
    site.batch(commands, env={"MODEL": "a"}).wait()
    job = site.batch(commands, env={"MODEL": "b"})
    job.until(lambda: site.lines("out") == ["b"])
    doomed = site.processes((REMUSTER, "remuster"))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(doomed, number)
    job.process.wait()
    site.batch(commands, env={"MODEL": "a"}).wait()
    assert site.lines("out") == ["a"]


def test_a_job_files_levels_follow_its_env_and_what_lower_levels_name(site):
    def run(own, inherited):
        groups = [{"command": "echo $OWN$OUTER > part"}, {"command": "cp part all", "level": 1}]
        spec = {"tasks": [{"name": "w", "env": {"OWN": own}}]}
        site.write("job.yaml", json.dumps(batch("b", *groups, spec=spec)))
        site.run("job.yaml", env={"OUTER": inherited})
        return site.lines("all")

    for own, inherited in ["a1", "a2", "b2", "a2", "a1"]:
        assert run(own, inherited) == [own + inherited]


def test_a_batch_of_an_earlier_version_is_known_by_its_variables_once_resumed(site):
    site.restore("tasks-1")
    for _ in range(2):
        site.finish_stored("failed", "exit 111")
    assert site.lines("ran") == ["2"]
    again = site.call(
        "batch",
        "--name",
        "failed",
        "-",
        input="echo 3 >>$RAN; echo last\n",
        env={"RAN": "elsewhere"},
    )
    assert (again.stdout, site.lines("elsewhere")) == ("last\n", ["3"])


def test_secrets_are_never_shown_and_leave_the_home_with_the_job(site, run):
    secrets = ["hf_inline_token", "urlpassword"]
    line = "true hf_inline_token db://me:{}@host unrecognised $PIN; echo a >> $RAN; [ -e ok ]"
    env = {"HF_TOKEN": secrets[0], "PIN": "pin4711"}
    assert run(line.format("urlpassword"), code=1, **env) == "a"
    shown = site.jobs[-1].stderr + json.dumps(site.report())
    assert "[redacted]" in shown
    assert not [secret for secret in secrets if secret in shown]
    assert site.holders(*secrets, "pin4711", hashlib.sha256(b"pin4711").hexdigest()[:12]) == []
    assert not [name for name in site.holders("unrecognised") if name.startswith("tasks")]
    (site / "ok").touch()
    ran = [run(line.format(word), **env) for word in ("urlpassword", "urlpassword", "another")]
    assert ran == ["a", "", "a"]


def test_the_record_of_a_failure_has_no_secret_of_the_tasks_flags(site):
    site.batch(["sh -c 'echo bad $* >&2; exit 1' - --api-key sk-12345678"]).wait(1)
    shown = json.dumps(site.report())
    assert ("bad --api-key [redacted]" in shown, "sk-12345678" in shown) == (True, False)
    assert not [name for name in site.holders("sk-12345678") if not name.endswith(".log")]


@pytest.mark.parametrize("how", ["interrupt", "kill"])
def test_a_job_files_env_leaves_the_home_and_the_job_still_resumes(site, how):
    token = "hf_from_the_file"
    groups = [
        {"command": "echo first >> ran"},
        {"command": f"touch began; {GATE}; echo $HF_TOKEN > seen", "level": 1},
    ]
    spec = {"tasks": [{"name": "w", "env": {"HF_TOKEN": token}}]}
    site.write("job.yaml", json.dumps(batch("b", *groups, spec=spec)))
    job = site.start("job.yaml")
    job.marked("began")
    if how == "interrupt":
        job.process.send_signal(signal.SIGINT)
        job.wait(130)
    else:
        doomed = site.processes((REMUSTER, "remuster"))
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_all(doomed, number)
        job.process.wait()
        until(lambda: not site.processes((REMUSTER, "remuster")))
        assert site.call("batch", "-", input="true").returncode == 0
    assert site.holders(token) == []
    site.start("job.yaml").finish()
    assert (site.lines("ran"), site.lines("seen"), site.holders(token)) == (["first"], [token], [])


def test_a_file_gets_the_whole_output_again_and_a_terminal_only_what_is_new(site):
    commands = ["echo one; echo remark >&2", "echo half; [ -e ok ]", "echo three"]
    assert site.batch(commands, "-j1", "-k").wait(1).stdout == "one\nthree\n"
    (site / "ok").touch()
    again = site.batch(commands).wait()
    assert (again.stdout, "remark" in again.stderr) == ("one\nthree\nhalf\n", False)
    assert site.batch(commands).wait().stdout == "one\nhalf\nthree\n"
    screen, terminal = pty.openpty()
    site.batch([*commands, "echo new"], stdout=terminal).wait()
    assert os.read(screen, 100) == b"new\r\n"


@pytest.mark.parametrize("loop", ["until {} >> out; do {}; done", "until {}; do {}; done > out"])
def test_a_file_that_is_added_to_gets_each_result_once(site, loop):
    commands = ["echo same", "seq 100000", "echo same", "[ -e ok ] && echo same"]
    site.write("tasks.txt", "\n".join(commands))
    # The first result is in the home, and has never been in the file.
    site.call("batch", "--name", "b", "-", input="echo same\n[ -e ok ] && echo same")
    script = loop.format(f"{REMUSTER} batch --name b -j1 tasks.txt", "touch ok")
    assert site.call("-c", script, program="sh").returncode == 0
    assert sorted(site.lines("out")) == sorted(["same"] * 3 + [str(n + 1) for n in range(100000)])


@pytest.mark.parametrize("size", [1, 100_000, 108_894, 150_000])
def test_a_result_that_was_cut_short_in_a_file_is_completed(site, size):
    site.write("tasks.txt", "seq 20000\nseq 20000\n")
    appending = ["sh", "-c", '"$@" >> out', "-"]
    site.start("--name", "b", "-j1", "tasks.txt", verb="batch", prefix=appending).wait()
    whole = (site / "out").read_bytes()
    os.truncate(site / "out", size)
    for _ in range(2):
        site.start("--name", "b", "-j1", "tasks.txt", verb="batch", prefix=appending).wait()
        assert (site / "out").read_bytes() == whole


def test_a_tasks_standard_error_is_stored_without_secrets(site, run):
    run("set -x; true --password hunter2hunter2; echo $MY_TOKEN >&2", MY_TOKEN="hunter3hunter3")
    shown = site.call("logs").stdout
    assert (shown.count("[redacted]") >= 2, "hunter" in shown) == (True, False)


def test_a_file_lacks_exactly_the_results_that_were_not_printed_to_it(site):
    commands = ["printf 1", "printf 2; echo remark >&2; printf 3", "printf 12", "echo ok"]

    def resume(count, mode="a"):
        site.write("tasks.txt", "\n".join(commands[:count]))
        script = f"{REMUSTER} batch --name b -j1 tasks.txt {'>>' if mode == 'a' else '>'} out"
        assert site.call("-c", script, program="sh").returncode == 0
        return (site / "out").read_text()

    assert [resume(count) for count in (2, 3, 3)] == ["123", "12312", "12312"]
    # Equal text from elsewhere is not the task's.
    site.write("tasks.txt", "\n".join(commands))
    assert site.call("batch", "--name", "b", "tasks.txt").stdout == "12312ok\n"
    (site / "out").write_text("12312\nok\n")
    assert resume(4) == "12312\nok\nok\n"
    (site / "out").write_text("1x312")
    assert resume(4) == "1x31223ok\n"
    assert (resume(4, "w"), resume(4)) == ("12312ok\n",) * 2


DAMAGE = {
    "within a record": lambda log: (log.index(b"\n5000\n"), bytes(2048)),
    "one digit": lambda log: (log.index(b"\n5000\n"), b"\n6"),
    "a header": lambda log: (log.index(b"1\n2\n3\n") - 20, bytes(100)),
    "several records": lambda log: (log.index(b"\n5000\n"), bytes(200_000)),
}


@pytest.mark.parametrize("where", DAMAGE)
def test_damaged_output_is_never_given_out_and_only_its_task_runs_again(site, run, where):
    commands = [NOTE.format("a"), "echo b >> $RAN; seq 100000", NOTE.format("c")]
    run(*commands)
    whole = site.jobs[-1].stdout
    (segment,) = site.home.glob("jobs/*/logs/*tasks*/*.log")
    at, bytes_ = DAMAGE[where](segment.read_bytes())
    with open(segment, "r+b") as file:
        file.seek(at)
        file.write(bytes_)
    kept = site.call("logs", "--results")
    assert (kept.returncode, kept.stdout, "damaged" in kept.stderr) == (1, "a\nc\n", True)
    assert site.call("logs", "--task", 1).returncode == 1
    assert run(*commands) == "b"
    assert "1 task again, whose stored output is damaged" in site.jobs[-1].stderr
    assert sorted(site.jobs[-1].stdout.split()) == sorted(whole.split())
    kept = site.call("logs", "--results")
    assert (kept.returncode, kept.stdout, run(*commands)) == (0, whole, "")


def test_output_that_is_damaged_before_it_is_printed_fails_the_command(site):
    job = site.batch([f"echo precious; {GATE}"])
    segments = lambda: list(site.home.glob("jobs/*/logs/*tasks*/*.log"))  # noqa: E731
    job.until(lambda: any(b"precious" in path.read_bytes() for path in segments()))
    with open(segments()[0], "r+b") as file:
        file.seek(file.read().index(b"precious"))
        file.write(b"x")
    (site / "go").touch()
    assert ("damaged" in job.wait(1).stderr, job.stdout) == (True, "")


def test_a_damaged_record_of_the_tasks_counts_none_as_done(site, run):
    run(NOTE.format("a"), NOTE.format("b"))
    next(site.home.glob("jobs/*/tasks.versions")).write_bytes(bytes(100))
    assert (run(NOTE.format("b")), site.jobs[-1].stdout) == ("b", "b\n")
    assert "is damaged" in site.jobs[-1].stderr
