"""`remuster batch` on one machine, and jobs of tasks from files."""

import collections
import json
import os
import pty
import resource
import shutil
import signal
import subprocess

import pytest
from rig import (
    GATE,
    REMUSTER,
    SWEPT,
    command_line,
    counting,
    leads_a_group,
    pick,
    signal_all,
    state,
    until,
)
from server_rig import batch


def runs(site):
    return collections.Counter(int(line.split()[0]) for line in site.lines("ran"))


def results(site):
    return site.call("logs", "b", "--results").stdout.split()


def counts(site):
    return pick(site.report()["tasks"], "total", "succeeded", "failed", "partial")


def test_a_file_reads_as_people_save_it_and_each_line_runs(site):
    text = "\ufeff# one\r\n\r\n  echo é \r\necho é\r\n\t# two\r\necho 'a  #b' \"$HOME\""
    (site / "tasks.txt").write_bytes(text.encode())
    expected = f"é\né\na  #b {site.env['HOME']}\n"
    assert site.call("batch", "-j1", "tasks.txt").stdout == expected
    assert site.call("batch", "-j1", "-", input=text).stdout == expected
    assert site.call("batch", "-", input="# nothing\n").returncode == 0
    assert (counts(site), site.processes()) == ((0, 0, 0, False), [])


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        (["absent.txt"], b"", "absent.txt"),
        (["t"], b"touch x\n\0", "t:2"),
        (["t"], b"touch x\n" + b"y" * 2**17, "128 KiB"),
        (["-j0", "t"], b"touch x", "from 1 to 1024"),
        (["--temporary", "(", "t"], b"touch x", "--temporary"),
        (["--nnodes", 2, "t"], b"touch x", "--backend slurm"),
        (["--partition", "p", "t"], b"touch x", "--backend slurm"),
        (["-j", "gpu", "t"], b"touch x", "has none"),
    ],
    ids=range(8),
)
def test_bad_input_runs_nothing_and_leaves_nothing(site, words, text, message):
    (site / "t").write_bytes(text)
    result = site.call("batch", *words, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert ((site / "x").exists(), list(site.home.glob("jobs/*"))) == (False, [])


def test_slots_bound_what_runs_at_once_and_can_have_a_gpu_each(site):
    task = f"echo $REMUSTER_SLOT $CUDA_VISIBLE_DEVICES >> ran; {GATE}; echo end >> ran"
    job = site.batch([task] * 7, "-j", "gpu", env={"CUDA_VISIBLE_DEVICES": "5,6,7"})
    job.until(lambda: len(site.lines("ran")) >= 3)
    job.finish()
    assert (sorted(site.lines("ran")[:3]), site.lines("ran")[3]) == (["0 5", "1 6", "2 7"], "end")


def test_output_is_whole_and_in_order_however_tasks_overlap(site):
    big = "head -c 3000000 /dev/zero | tr '\\0' {}"
    commands = [
        f"printf 'a\\377'; {GATE}; printf b",
        big.format("x"),
        f"{big.format('y')}; touch go",
    ]
    site.batch([*commands, "echo warning >&2"], "-j3", env={"REMUSTER_LOG_LIMIT": "64KiB"}).wait()
    whole = [b"a\xffb", b"x" * 3000000, b"y" * 3000000]
    raw = {"text": False, "errors": None}
    assert site.call("logs", "--results", **raw).stdout == b"".join(whole)
    assert site.call("logs", "--task", 0, **raw).stdout == whole[0]
    assert site.call("logs").stdout.endswith("\n[3] warning\n")
    assert all(part in site.jobs[0].stdout for part in ("a\ufffdb", "x" * 3000000, "y" * 3000000))


def test_a_permanent_failure_starts_nothing_more_and_waits_for_what_runs(site):
    failing = "echo half; echo why >&2; exit 3"
    job = site.batch([f"{GATE}; echo slow", failing, "touch never"], "-j2")
    job.until(lambda: "exited with code 3" in job.stderr)
    (site / "go").touch()
    assert (job.wait(1).stdout, (site / "never").exists()) == ("slow\n", False)
    assert counts(site) == (3, 1, 1, True)
    assert site.incidents("task", "class", "action", "detail") == [(1, "user", "fail", "why")]
    kept = site.call("logs", "--results")
    assert (kept.returncode, kept.stdout, "1 of 3" in kept.stderr) == (1, "slow\n", True)
    assert "[1, partial] half\n" in site.call("logs").stdout
    lines = map(json.loads, site.call("logs", "--json").stdout.splitlines())
    marks = {line["text"]: line.get("partial") for line in lines}
    assert (marks["half\n"], marks["slow\n"]) == (True, None)


def test_temporary_failures_have_three_tries_and_others_one(site):
    def task(name, failures, how):
        return f"echo $REMUSTER_TASK_TRY >> {name}; [ $(wc -l < {name}) -gt {failures} ] || {{ {how}; }}; echo {name}"

    commands = [
        task("a", 2, "echo no; exit 111"),
        task("b", 3, "exit 111"),
        task("c", 1, "echo Connection reset >&2; exit 1"),
        task("d", 1, "echo srun: error: Node failure on x >&2; exit 1"),
        task("e", 1, "kill -9 $$"),
        "echo Connection reset",
    ]
    site.batch(commands, "--keep-going", "--temporary", "^Connection (reset|lost)").wait(1)
    assert ["".join(site.lines(name)) for name in "abcde"] == ["012", "012", "01", "0", "0"]
    assert (results(site), counts(site)) == (["a", "c", "Connection", "reset"], (6, 3, 3, True))
    assert set(site.health().values()) == {"healthy"}


@pytest.mark.parametrize("how", ["interrupt", "launcher", "everything"])
def test_a_job_resumes_and_only_what_was_running_runs_twice(site, how):
    commands = counting(40)
    for held in (20, 21):
        commands[held] = f"trap 'exit 0' INT TERM; echo {held} >> ran; echo early; {GATE}"
    job = site.batch(commands, "-j2")
    job.until(lambda: len(runs(site)) == 22)
    if how == "interrupt":
        job.process.send_signal(signal.SIGINT)
        job.wait(130)
    else:
        doomed = (
            site.processes((REMUSTER, "remuster")) if how == "everything" else [job.process.pid]
        )
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_all(doomed, number)
        job.process.wait()
    again = site.batch(commands, "-j2")
    again.until(lambda: sum(runs(site).values()) == 24)
    shells = [pid for pid in site.processes("sh -c") if leads_a_group(pid)]
    assert len(shells) == len(set(map(command_line, shells))) == 2
    assert "20 of 40" in again.finish().stderr
    assert runs(site) == collections.Counter([*range(40), 20, 21])
    assert results(site) == ["early" if n in (20, 21) else str(n) for n in range(40)]
    assert len(json.loads(site.call("jobs", "--json").stdout)) == 1


def test_exit_0_is_no_success_if_a_signal_to_the_whole_job_may_have_caused_it(site):
    commands = [f"echo first half; [ -e armed ] || {{ {SWEPT}; }}; echo second half"]
    assert site.batch(commands).wait(143).stdout == ""
    assert site.report()["tasks"]["succeeded"] == 0
    assert "ended as its job was signalled" in site.call("logs").stdout
    assert site.batch(commands).wait().stdout == "first half\nsecond half\n"
    assert site.call("logs", "--results").stdout == "first half\nsecond half\n"


def test_a_log_cut_short_by_a_power_loss_costs_only_its_last_results(site):
    site.batch(counting(10), "-j1").wait()
    (segment,) = site.home.glob("jobs/*/logs/*tasks*/*.log")
    kept = segment.read_bytes()
    segment.write_bytes(kept[: kept.rindex(b"\x018\n") + 9] + bytes(4096))
    site.batch(counting(10), "-j1").wait()
    assert runs(site) == collections.Counter([*range(10), 8, 9])
    assert results(site) == list(map(str, range(10)))


def test_unchanged_lines_still_count_in_a_changed_file(site):
    def run(names, *flags, code=0):
        (site / "ran").write_text("")
        commands = [f"echo {name} >> ran; echo {name}; [ {name} != bad ]" for name in names.split()]
        site.batch(commands, "-j1", "-k", *flags).wait(code)
        return " ".join(site.lines("ran")), " ".join(results(site))

    assert run("a b bad a", code=1) == ("a b bad a", "a b a")
    assert run("new a a a bad", code=1) == ("new a bad", "new a a a")
    site.run("--name", "b", "--no-python", "true")
    assert run("a") == ("", "a")
    assert run("a new") == ("", "a new")
    assert run("b a", "--fresh") == ("b a", "b a")


def test_a_running_job_is_not_started_twice(site):
    job = site.batch([f"echo 0 >> ran; {GATE}"])
    job.until(lambda: runs(site))
    assert "still running" in site.batch(["touch x"], "--force").wait(2).stderr
    job.finish()
    assert (counts(site), runs(site)) == ((1, 1, 0, False), {0: 1})


def test_the_death_of_the_controller_or_an_agent_repeats_no_finished_task(site):
    job = site.batch(counting(300, 0.01), "-j2")
    for reached, role in [(30, "controller"), (90, "agent"), (150, "controller")]:
        job.until(lambda reached=reached: len(runs(site)) >= reached)
        # A task has its agent's command line for a moment.
        signal_all(job.children(f"remuster {role}"), signal.SIGKILL)
    assert sorted(map(int, job.wait().stdout.split())) == list(range(300))
    assert sum(runs(site).values()) <= 302


def test_tasks_leave_a_lost_node_at_no_cost_to_their_tries(site):
    task = f"echo $REMUSTER_TASK_TRY $REMUSTER_NODE >> ran; {GATE}"
    job = site.batch([task] * 2, "-j1", "--local-nodes", 2, "--lease", 2)
    job.until(lambda: len(site.lines("ran")) == 2)
    site.inject("node-loss", "--node", "n1")
    job.until(lambda: site.report()["incidents"])
    job.finish()
    assert sorted(site.lines("ran")) == ["0 n0", "0 n0", "0 n1"]
    assert site.incidents("kind", "node", "charged") == [("node", "n1", False)]
    assert site.health() == {"n0": "healthy", "n1": "held"}


def test_a_task_on_a_frozen_node_never_runs_beside_its_second_run(site):
    task = f"echo $REMUSTER_NODE $$ $PPID >> ran; {GATE}; echo $REMUSTER_NODE >> ended"
    job = site.batch([task] * 2, "-j1", "--local-nodes", 2, "--lease", 2)
    job.until(lambda: len(site.lines("ran")) == 2)
    _, shell, agent = max(site.lines("ran")).split()
    os.kill(int(agent), signal.SIGSTOP)
    job.until(lambda: site.report()["incidents"] and state(int(shell)) in ("T", None))
    (site / "go").touch()
    job.until(lambda: len(site.lines("ended")) == 2)
    signal_all([int(agent)], signal.SIGCONT)
    job.wait()
    assert site.lines("ended") == ["n0", "n0"]


def test_a_failure_is_the_nodes_if_its_probe_fails_too(site):
    breaking = "[ $REMUSTER_NODE = n0 ] || { touch n1.broken; exit 1; }"
    commands = [
        f"until [ -e n1.broken -o $REMUSTER_NODE = n1 ]; do sleep 0.02; done; {breaking}"
    ] * 4
    site.batch(
        commands, "-j1", "--local-nodes", 2, "--probe", "[ ! -e $REMUSTER_NODE.broken ]"
    ).wait()
    assert (site.incidents("class", "node"), site.health()["n1"]) == ([("node", "n1")], "held")


def test_tasks_that_fail_only_on_one_node_hold_it_and_never_quarantine_it(site):
    task = "[ $REMUSTER_NODE = n0 ] || { echo Xid 79: GPU has fallen off the bus >&2; exit 111; }"
    site.batch([f"sleep 0.05; {task}"] * 60, "-j1", "--local-nodes", 2).wait()
    assert site.health() == {"n0": "healthy", "n1": "held"}


def test_a_result_that_cannot_be_written_is_no_success(site):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    job = site.batch(["head -c 5000000 /dev/zero"], preexec_fn=limit).wait(1)
    assert ("cannot be recorded" in job.stderr, job.stdout, counts(site)[1]) == (True, "", 0)


def test_output_that_is_not_all_there_is_never_exit_0(site):
    with open("/dev/full", "w") as full:
        assert (
            site.batch(["echo a; echo b >&2", "echo c"], "-j1", stderr=full).wait().stdout
            == "a\nc\n"
        )
        assert "not all output" in site.batch(["echo d"], stdout=full).wait(1).stderr
    assert results(site) == ["d"]
    shutil.rmtree(next(site.home.glob("jobs/*")))
    assert site.call("logs", "--results").returncode == 1


def test_results_wait_for_their_order_and_a_stalled_reader_for_a_signal(site):
    job = site.batch([f"{GATE}; echo 0", "seq 100000"], "-j2", stdout=subprocess.PIPE)
    job.until(lambda: site.call("report").stdout.count("1 succeeded"))
    follower = site.spawn(REMUSTER, "logs", "--results", "--follow")
    (site / "go").touch()
    assert follower.communicate()[0].split()[:2] == [b"0", b"1"]
    until(lambda: job.process.terminate() or job.process.poll() == -signal.SIGTERM)


def test_a_terminal_shows_a_bar(site):
    screen, terminal = pty.openpty()
    job = site.batch(["true", GATE], stderr=terminal, env={"TERM": "xterm"})
    os.set_blocking(screen, False)
    shown = bytearray()

    def has_bar():
        with open(screen, "rb", buffering=0, closefd=False) as file:
            shown.extend(file.read() or b"")
        return b" 1/2" in shown

    until(has_bar)
    job.finish()


LEVELS = [
    {"command": "cat part-* > all; cat all", "level": 1},
    {
        "command": 'sleep 0.05; echo "$WORD$REMUSTER_TASK_INDEX" > part-$REMUSTER_TASK_INDEX',
        "count": 5,
    },
    {"command": ["echo", "$(WORD)$(REMUSTER_TASK_INDEX) it's $(NONE) $$(WORD) $WORD"], "level": 2},
]
PODS = {"tasks": [{"name": "w", "replicas": 2, "env": [{"name": "WORD", "value": "w"}]}]}
PRINTED = ["w0", "w1", "w2", "w3", "w4", "w0", "it's", "$(NONE)", "$(WORD)", "$WORD"]


def test_a_job_file_has_indexed_tasks_in_levels_and_resumes_by_its_name(site):
    site.write("job.yaml", json.dumps(batch("b", *LEVELS, spec=PODS, slots=3)))
    assert site.run("job.yaml").stdout.split() == PRINTED
    assert site.call("batch", "job.yaml").stdout.split() == PRINTED
    assert site.run("--fresh", "job.yaml").stdout.split() == PRINTED
    more = [LEVELS[0], {**LEVELS[1], "count": 6}]
    site.write("job.yaml", json.dumps(batch("b", *more, spec=PODS)))
    assert (site.run("job.yaml").stdout.split(), counts(site)[1]) == ([*PRINTED[:5], "w5"], 7)
    assert "5 of 7" in site.jobs[-1].stderr
    site.write("job.yaml", json.dumps(batch("b", *more)))
    assert site.run("job.yaml").stdout.split() == list("012345")


def test_a_level_waits_for_all_of_the_one_before_even_with_keep_going(site):
    groups = [
        {"command": "[ $REMUSTER_TASK_INDEX != 0 ]", "count": 3},
        {"command": "touch x", "level": 1},
    ]
    site.write("job.yaml", json.dumps(batch("b", *groups, keepGoing=True)))
    assert "1 task did not run" in site.run("job.yaml", code=1).stderr
    assert (counts(site), (site / "x").exists()) == ((4, 2, 1, True), False)


def test_a_server_runs_tasks_in_its_pods_through_its_own_death_and_a_suspension(server):
    site, held = server.site, {"command": f"echo 9 >> ran; {GATE}", "level": 1}
    first = {"command": "echo $REMUSTER_TASK_INDEX >> ran", "count": 9}
    server.with_nodes(2, "cpu=1").submit(batch("b", first, held, *LEVELS[1:], spec=PODS, slots=2))
    server.until(lambda: runs(site)[9])
    server.kill()
    server.again().call("suspend", "b")
    server.reach("b", "Aborted")
    server.call("resume", "b")
    server.until(lambda: runs(site)[9] == 2)
    server.release()
    assert server.wait("b")["tasks"]["succeeded"] == 16
    server.call("wait", server.submit(batch("c", {"command": r"printf 'a\377'"})).stdout.strip())
    sent = server.call("logs", "--server", server.url, "--results", text=False, errors=None)
    assert sent.stdout == b"a\xff"
    assert (runs(site), results(site)) == (collections.Counter([*range(10), 9]), PRINTED[5:])


def test_a_submitted_batch_leaves_a_quarantined_node_once_its_task_has_ended(server):
    group = {"command": f'echo "$REMUSTER_TASK_INDEX $REMUSTER_NODE" >> ran; {GATE}', "count": 3}
    server.with_nodes(2, "cpu=1").submit(batch("b", group, slots=1))
    node = server.until(lambda: server.site.lines("ran"))[0].split()[1]
    server.call("nodes", "quarantine", node)
    server.until(lambda: server.ask("/v1/nodes")[1][int(node[1:])]["state"] == "quarantined")
    server.release()
    assert server.wait("b")["tasks"]["succeeded"] == 3
    assert runs(server.site) == collections.Counter(range(3))
    assert server.site.lines("ran")[-1].split()[1] != node
