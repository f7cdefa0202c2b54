"""A launcher on each node, as on a real cluster."""

import os
import signal
import socket
import subprocess

import pytest
from rig import DDP, PLACED, free_port, need, parent, pick, signal_all, state, until

SECRET = "0123456789abcdef"


def launchers(site, nnodes, *flags):
    """Gives a function that starts the same command on the node that it is told to."""
    meeting = (
        "--nnodes",
        nnodes,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"localhost:{free_port()}",
    )

    def start(name, *own, **options):
        job = site.start(*meeting, *flags, "--node-name", name, *own, "train.py", **options)
        # The first hosts the controller.
        job.until(lambda: site.call("report").returncode == 0)
        return job

    return start


def test_nodes_start_in_any_order_with_homes_and_sizes_of_their_own(site):
    site.script(DDP, "step(); print(RANK, os.environ['GROUP_RANK'], dist.get_world_size())")
    meeting = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    elsewhere = {"REMUSTER_HOME": str(site / "elsewhere")}
    guest = site.start(*meeting, "--node-rank", 1, "--nproc-per-node", 2, "train.py", env=elsewhere)
    guest.until(lambda: "waiting for the controller at 127.0.0.1" in guest.stderr)
    host = site.run(*meeting, "--node-rank", 0, "train.py")
    assert (host.stdout, sorted(guest.wait().stdout.splitlines())) == (
        "0 0 3\n",
        ["1 1 3", "2 1 3"],
    )
    assert "completed" in guest.stderr
    assert site.call("logs", "--rank", 2, env=elsewhere).stdout == "2 1 3\n"


def test_a_range_shrinks_and_grows_on_one_budget(site):
    site.script("mark(f'size-{ATTEMPT}', os.environ['WORLD_SIZE'])\n", PLACED)
    start = launchers(site, "1:2", "--max-restarts", 1, "--rdzv-conf", "last_call_timeout=60")
    host, guest = start("a"), start("b")
    os.kill(host.ready(2)[1], signal.SIGKILL)
    host.ready(2, attempt=1)
    guest.process.terminate()
    guest.wait(143)
    assert host.marked("size-2") == "1"
    guest = start("b")
    assert host.nodes(2, attempt=3) == ["a", "b"]
    site.inject("kill", "--rank", 1)
    for job in (host, guest):
        assert "its one restart is used" in job.wait(1).stderr
    incidents = [pick(incident, "kind", "charged") for incident in site.report()["incidents"]]
    assert incidents == [("signal", True), ("preempted", False), ("signal", False)]


def test_a_job_of_one_node_can_have_a_spare_and_share_its_port(site):
    site.script(PLACED)
    start = launchers(site, 1)
    host = start("a")
    host.ready()
    spare = start("b")
    host.until(lambda: site.report()["spares"] == ["b"])
    other = start("c", "--rdzv-id", "other", "--name", "other")
    other.until(lambda: site.call("report", "other").returncode == 0)
    host.finish()
    assert ("other completed" in other.wait().stderr, "train-" in spare.wait().stderr) == (
        True,
        True,
    )


def test_a_node_of_a_job_of_another_size_is_refused(site):
    site.script(PLACED)
    start = launchers(site, 2)
    start("a")
    assert "has --nnodes 2, not 2:8" in start("b", "--nnodes", "2:8").wait(1).stderr


def test_all_nodes_keep_to_the_controllers_lease(site):
    site.script(PLACED)
    start = launchers(site, 2)
    host, guest = start("a", "--lease", "2s"), start("b", "--lease", "1h", "--stop-on-lease-end")
    pid = host.ready(2)[1]
    (controller,) = site.processes("remuster controller")
    os.kill(controller, signal.SIGSTOP)
    guest.until(lambda: state(pid) is None)


def test_a_frozen_controller_on_the_same_machine_pauses_no_rank(site):
    """No network can come between them, so nobody else can have replaced the node."""
    site.script(PLACED)
    start = launchers(site, 2, "--lease", "3s")
    host, guest = start("a"), start("b")
    host.ready(2)
    (controller,) = site.processes("remuster controller")
    os.kill(controller, signal.SIGSTOP)
    host.until(lambda: "replacing it" in host.stderr)
    host.finish()
    assert "lease has ended" not in host.stderr + guest.wait().stderr
    assert pick(site.report(), "attempts", "incidents") == (1, [])


def test_a_launcher_that_was_suspended_takes_no_lease_to_have_ended(site):
    """A second job measures the time: it hangs for real, for longer than the lease."""
    flags = ("--name", "s", "--local-nodes", 2, "--lease", "3s", "--stop-on-lease-end")
    job = site.start(*flags, site.script(PLACED))
    job.ready(2)
    job.process.send_signal(signal.SIGTSTP)
    job.until(lambda: state(job.process.pid) == "T")
    site.run("--startup-timeout", 5, "--max-restarts", 0, "--no-python", "sleep", 600, code=1)
    job.process.send_signal(signal.SIGCONT)
    site.run("--startup-timeout", 2, "--max-restarts", 0, "--no-python", "sleep", 600, code=1)
    job.finish()
    assert pick(site.report("s"), "attempts", "incidents") == (1, [])


def test_the_ranks_of_a_frozen_agent_are_paused_before_they_are_replaced(site):
    site.script(
        "if ATTEMPT: mark('old-state', open(open('old-stat').read()).read().rpartition(') ')[2][0])\n",
        PLACED,
    )
    job = site.start("--local-nodes", 2, "--spares", 1, "--lease", "3s", "train.py")
    pid = job.ready(2)[1]
    site.write("old-stat", f"/proc/{pid}/stat")
    os.kill(parent(pid), signal.SIGSTOP)
    assert job.marked("old-state") == "T"
    job.finish()
    assert not state(pid)


def test_a_node_does_not_take_the_last_jobs_outcome_for_its_own(site):
    meeting = ("--nnodes", 2, "--master-port", free_port(), "--no-python", "sh", "-c")
    # Output that nobody reads keeps the host, and so its controller, from exiting. This is more
    # than one pipe holds, and less than would hold the rank back.
    first = site.start("--node-rank", 0, *meeting, "seq 20000", stdout=subprocess.PIPE)
    site.run("--node-rank", 1, *meeting, "true")
    guest = site.start("--node-rank", 1, *meeting, "echo second")
    guest.until(lambda: "waiting for the controller" in guest.stderr)
    first.process.communicate()
    site.run("--node-rank", 0, *meeting, "true")
    assert guest.wait().stdout == "second\n"


@pytest.mark.parametrize("cure", ["probe", "release"])
def test_a_job_that_waits_takes_back_a_node_that_is_cured(site, cure):
    site.script(PLACED)
    start = launchers(site, 2, "--probe", 'test ! -e "broken-$REMUSTER_NODE"')
    host, _ = start("a"), start("b")
    host.ready(2)
    if cure == "probe":
        (site / "broken-b").touch()
        site.inject("kill", "--rank", 1)
    else:
        site.inject("device", "--node", "b")
    host.until(lambda: "it has 1 of the 2 nodes that it needs; b " in host.stderr)
    if cure == "probe":
        (site / "broken-b").unlink()
    else:
        site.call("nodes", "release", "b")
    assert host.nodes(2, attempt=1) == ["a", "b"]


def test_a_short_join_timeout_is_kept_to(site):
    job = site.run(
        "--nnodes",
        2,
        "--master-port",
        free_port(),
        "--join-timeout",
        "1s",
        "--lease",
        "1h",
        "--no-python",
        "true",
        code=1,
    )
    # On a busy machine, even its own agent may take longer than that.
    assert "of the 2 nodes that it needs" in job.stderr


def test_a_node_beyond_the_maximum_parks_and_takes_over(site):
    site.script(PLACED)
    start = launchers(site, 2, "--lease", "1h")
    host, guest = start("a"), start("b")
    host.ready(2)
    spare = start("c")
    host.until(lambda: site.report()["spares"] == ["c"])
    guest.process.kill()
    assert host.nodes(2, attempt=1) == ["a", "c"]
    host.finish()
    spare.wait()
    assert pick(site.incident(), "kind", "node", "charged") == ("node", "b", False)


def test_stopping_the_controllers_node_stops_the_job_everywhere(site):
    site.script(PLACED)
    start = launchers(site, 2)
    host, guest = start("a"), start("b")
    host.ready(2)
    host.process.terminate()
    host.wait(143)
    guest.wait(143)
    assert not site.processes()


def test_too_few_nodes_and_no_controller_are_both_reported(site):
    site.script(PLACED)
    assert (
        "it has 1 of the 2 nodes" in launchers(site, 2, "--join-timeout", "2s")("a").wait(1).stderr
    )
    alone = site.run(
        "--nnodes",
        2,
        "--node-rank",
        1,
        "--master-port",
        free_port(),
        "--join-timeout",
        "1s",
        "train.py",
        code=1,
    )
    assert "could not be reached" in alone.stderr


def test_strangers_are_kept_out_and_told_why(site):
    site.script("assert 'REMUSTER_SECRET' not in os.environ\n", PLACED)
    port = free_port()
    meeting = ("--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "ours")
    own = {"REMUSTER_SECRET": SECRET}
    host = site.start(*meeting, "train.py", env=own)
    host.until(lambda: "waiting" in host.stderr)

    assert "export REMUSTER_SECRET=" in site.run(*meeting, "train.py", code=2).stderr
    assert (
        "another secret"
        in site.run(*meeting, "train.py", env={"REMUSTER_SECRET": SECRET * 2}, code=2).stderr
    )
    assert (
        "shorter than 16"
        in site.run(*meeting, "train.py", env={"REMUSTER_SECRET": "short"}, code=2).stderr
    )
    assert (
        "`ours`, not `theirs`"
        in site.run(*meeting, "--rdzv-id", "theirs", "train.py", env=own, code=1).stderr
    )
    with socket.create_connection(("127.0.0.1", port)) as plain:
        plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert plain.recv(1) in (b"", b"\x15"), "nothing but a TLS alert"
    assert "refused 127.0.0.1" in host.stderr
    assert site.report()["attempts"] == 0

    silent = [socket.create_connection(("127.0.0.1", port)) for _ in range(600)]
    assert silent[0].recv(1) == b""
    guest = site.start(*meeting, "train.py", env=own)
    host.ready(2)
    host.finish()
    guest.wait()


def start_on(network, site, host, *flags, **options):
    return site.start(
        *network.flags(host), *flags, "train.py", prefix=network.prefix(host), **options
    )


def start_apart(network, site, host, *flags):
    """Only the first host has the site's home, so no other can take over its controller."""
    home = site.home if host == "a" else site / f"home-{host}"
    return start_on(
        network, site, host, *flags, env={"REMUSTER_HOME": str(home), "REMUSTER_SECRET": SECRET}
    )


def test_a_node_that_is_cut_off_is_replaced_and_fenced_when_it_returns(network, site):
    site.script(
        "if ATTEMPT: mark('old-state', open(open('old-stat').read()).read().rpartition(') ')[2][0])\n",
        DDP,
        "step(); mark(f'node-{ATTEMPT}-{RANK}', os.environ['REMUSTER_NODE']); ready()\n",
        "while not ATTEMPT: step()\nwait_for('go')",
    )
    flags = ("--nnodes", 2, "--lease", "4s", "--max-restarts", 0)
    cut, host = start_on(network, site, "b", *flags), start_on(network, site, "a", *flags)
    before = host.nodes(2)
    old_rank = host.ready(2)[before.index("b")]
    spare = start_on(network, site, "c", *flags)
    host.until(lambda: site.report()["spares"] == ["c"])

    site.write("old-stat", f"/proc/{old_rank}/stat")
    network.unplug("b")
    assert host.nodes(2, attempt=1) == [node.replace("b", "c") for node in before]
    assert (site / "old-state").read_text() == "T", "it was paused before its replacement began"
    network.plug("b")
    assert "has been replaced" in cut.wait(1).stderr
    assert not state(old_rank)
    host.finish()
    spare.wait()
    assert pick(site.incident(), "kind", "node", "charged") == ("node", "b", False)


def test_a_node_can_be_told_to_stop_its_ranks_before_they_are_replaced(network, site):
    site.script(
        "assert ATTEMPT != 1 or not any(os.path.exists('/proc/' + open(f'ready-0-{r}').read()) for r in (0, 1))\n",
        PLACED,
    )
    flags = (
        "--nnodes",
        "1:2",
        "--lease",
        "3s",
        "--stop-on-lease-end",
        "--rdzv-conf",
        "last_call_timeout=60",
    )
    cut, host = start_on(network, site, "b", *flags), start_on(network, site, "a", *flags)
    host.ready(2)
    network.unplug("b")
    assert host.nodes(1, attempt=1) == ["a"]
    until(lambda: "lease has ended" in cut.stderr)
    network.plug("b")
    assert host.nodes(2, attempt=2) == ["a", "b"]
    host.finish()
    cut.wait()


def test_a_node_pauses_its_ranks_until_its_controller_answers_again(network, site):
    site.script(PLACED)
    host, guest = (
        start_apart(network, site, name, "--nnodes", 2, "--lease", "3s") for name in "ab"
    )
    pid = dict(zip(host.nodes(2), host.ready(2), strict=True))["b"]
    frozen = [host.process.pid, *site.processes("remuster controller")]
    signal_all(frozen, signal.SIGSTOP)
    guest.until(lambda: state(pid) == "T")
    signal_all(frozen, signal.SIGCONT)
    host.finish()
    assert "has its lease again" in guest.wait().stderr
    assert pick(site.report(), "attempts", "incidents") == (1, [])


@pytest.mark.parametrize("refused", ["bc", "b"])
def test_a_refusal_means_that_the_controller_is_down_only_if_a_peer_has_it_too(
    network, site, refused
):
    nft = need("nft", "nftables")
    site.script(PLACED)
    # The controller's own node is only a spare, so its peers have nobody else to ask.
    flags = ("--nnodes", 2, "--lease", "3s", "--probe", "test $REMUSTER_NODE != a")
    host, guest, _ = (start_apart(network, site, name, *flags) for name in "abc")
    pids = dict(zip(host.nodes(2), host.ready(2), strict=True))
    said = len(guest.stderr)
    sources = ", ".join(f"10.77.0.{'abc'.index(name) + 1}" for name in refused)
    rule = f"ip saddr {{ {sources} }} tcp dport 29400 reject with tcp reset"
    rules = f"table ip cut {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    subprocess.run(["ip", "netns", "exec", network.names["a"], nft, rules], check=True)
    if refused == "bc":
        signal_all([host.process.pid, *site.processes("remuster controller")], signal.SIGSTOP)
    # An agent says this 3 s after its connection broke, and so after the end of its lease.
    until(lambda: "waiting for the controller" in guest.stderr[said:] or state(pids["b"]) == "T")
    assert (state(pids["b"]) == "T") == (refused == "b")


def test_a_bad_link_is_found_by_tests_in_pairs_once_it_has_stalled_the_job_twice(network, site):
    nft = need("nft", "nftables")
    script = """
        import datetime, torch, torch.distributed as dist
        mark(f"node-{ATTEMPT}-{RANK}", os.environ["REMUSTER_NODE"])
        dist.init_process_group("gloo")
        dist.barrier(); ready()
        dist.all_reduce(torch.ones(1 << 20))
    """
    site.preloads = True
    site.script(script)
    # The link takes small messages, such as the agent's, and breaks a connection that carries much.
    rule = "ct bytes > 1000000 meta l4proto tcp reject with tcp reset"
    rules = f"table ip cut {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    subprocess.run(["ip", "netns", "exec", network.names["b"], nft, rules], check=True)
    flags = ("--nnodes", 2, "--max-restarts", 6)
    host, _ = (start_on(network, site, name, *flags) for name in "ab")
    host.ready(2)
    start_on(network, site, "c", *flags)
    assert "since faults that name no rank have repeated" in host.wait().stderr
    assert site.health() == {"a": "healthy", "b": "held", "c": "healthy"}
    assert {rank for rank, kind in site.incidents("rank", "kind") if kind != "node"} == {None}


def test_a_node_that_fails_its_test_before_the_start_gets_no_ranks(site):
    site.install("torch/__init__", "")
    site.install("torch/distributed", "raise ImportError('no torch here')")
    job = site.start("--local-nodes", 2, "--test-nodes", site.script("print('ran')")).wait()
    assert ("could not tell the nodes apart: ImportError" in job.stderr, job.stdout) == (
        True,
        "ran\n" * 2,
    )
    # Python loads this in the test's processes, so that one node's products are wrong.
    is_faulty = "os.environ['REMUSTER_NODE'] == 'n0' and '-c' in sys.orig_argv"
    breaking = f"if {is_faulty}: import torch; torch.ones = torch.zeros"
    site.write(
        "faulty/sitecustomize.py",
        f"import os, sys\nif 'REMUSTER_NODE' in os.environ:\n    {breaking}",
    )
    job = site.start(
        "--local-nodes",
        2,
        "--spares",
        1,
        "--test-nodes",
        site.script(PLACED),
        env={"PYTHONPATH": str(site / "faulty")},
    )
    assert (sorted(job.nodes(2)), site.health()["n0"]) == (["n1", "n2"], "held")
    assert "n0 failed a test in pairs: ArithmeticError" in job.finish().stderr
