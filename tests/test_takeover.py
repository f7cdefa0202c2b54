"""The loss of the controller's node, with launchers that were started by hand."""

import signal

from framework_rig import Script
from rig import PLACED, pick, signal_all, state, until
from training_rig import COUNTING, saved_weights

# A rank notes the state of the first attempt's rank 0, which must not be running beside it.
WATCHFUL = """
    if ATTEMPT == 1:
        stat = pathlib.Path(f"/proc/{open('ready-0-0').read()}/stat")
        mark("old-state", stat.read_text().rpartition(") ")[2][0] if stat.exists() else "")
"""


def starter(network, site, *flags):
    def start(host, **options):
        words = (*network.flags(host), "--lease", 4, *flags, "train.py")
        return site.start(*words, prefix=network.prefix(host), **options)

    return start


def start_two_and_a_spare(start, site):
    a = start("a")
    a.until(lambda: site.call("report").returncode == 0)
    b = start("b")
    assert a.nodes(2) == ["a", "b"]
    c = start("c")
    a.until(lambda: site.report()["spares"] == ["c"])
    return a, b, c


def test_sharded_training_outlives_the_controllers_node(network, site, unprotected):
    loop, options = Script(site, "loop"), {"layouts": ["fsdp"]}

    def start(host):
        flags = (*network.flags(host), "--nnodes", 2, "--lease", 5)
        faults = [["end", 15, 0, "wait"]]
        return loop.start(*flags, prefix=network.prefix(host), faults=faults, **options)

    start("a").until(lambda: site.call("report").returncode == 0)
    survivor = start("b")
    loop.pause_at(0)
    spare = start("c")
    spare.until(lambda: site.report()["spares"] == ["c"])
    network.cut_power("a")
    survivor.wait(), spare.wait()
    assert pick(site.incident(), "node", "charged", "restored_from") == ("a", False, "replica")
    assert (loop.redone_max() <= 2, loop.results()) == (True, unprotected("loop", 2, **options))
    assert len(site.call("jobs").stdout.splitlines()) == 2


def test_a_node_that_comes_back_joins_the_job_and_can_take_over_in_turn(network, site):
    site.script(PLACED)
    start = starter(network, site, "--nnodes", 2)
    _, b, c = start_two_and_a_spare(start, site)
    network.cut_power("a")
    assert b.nodes(2, attempt=1) == ["c", "b"]
    network.plug("a")
    a = start("a")
    a.until(lambda: site.report()["spares"] == ["a"])
    lost, left = ("b", c) if "takes over" in b.stderr else ("c", b)
    network.cut_power(lost)
    assert a.nodes(2, attempt=2) == [name.replace(lost, "a") for name in "cb"]
    a.finish(), left.wait()
    assert (site.incidents("node"), site.report()["phase"]) == (["a", lost], "Completed")
    assert list(site.home.glob("rendezvous/*")) == []


def test_a_killed_launcher_is_a_lost_node_and_a_cancellation_meanwhile_counts(network, site):
    site.script(PLACED)
    first, second, spare = start_two_and_a_spare(
        starter(network, site, "--nnodes", 2, "--name", "j"), site
    )
    until(lambda: list(site.path.parent.glob("home/jobs/*/terms/standby")), "a standby")
    first.process.kill()
    first.process.wait()
    site.call("cancel", "j")
    second.process.wait(), spare.process.wait()
    assert site.report()["reason"].startswith("cancelled by")


def test_a_controller_that_is_cut_off_gives_way_and_its_ranks_are_paused_first(network, site):
    site.script(WATCHFUL, PLACED)
    a, b, c = start_two_and_a_spare(starter(network, site, "--nnodes", 2), site)
    old = a.ready(2)[0]
    network.unplug("a")
    assert (b.nodes(2, attempt=1), b.marked("old-state")) == (["c", "b"], "T")
    network.plug("a")
    assert "has been replaced" in a.wait(1).stderr
    assert not state(old)
    b.finish(), c.wait()
    assert site.incidents("node") == ["a"]


def test_a_frozen_controller_that_wakes_changes_nothing(network, site):
    site.script(PLACED)
    a, b, c = start_two_and_a_spare(starter(network, site, "--nnodes", 2), site)
    frozen = network.pids("a")
    signal_all(frozen, signal.SIGSTOP)
    assert b.nodes(2, attempt=1) == ["c", "b"]
    signal_all(frozen, signal.SIGCONT)
    assert "no longer runs the job's controller" in a.wait(1).stderr
    b.finish(), c.wait()
    assert pick(site.report(), "attempts", "incident_count") == (2, 1)


def test_only_the_controller_is_replaced_if_its_ranks_are_sound(network, site):
    site.script(PLACED)
    start = starter(network, site, "--nnodes", 2, "--lease", 10)
    a, b, c = start_two_and_a_spare(start, site)
    network.unplug("a")
    until(lambda: "takes over" in b.stderr + c.stderr)
    network.plug("a")
    a.until(lambda: site.call("status", "--json").stdout.count('"node"') == 2)
    a.finish(), b.wait(), c.wait()
    assert pick(site.report(), "attempts", "incidents") == (1, [])


def test_a_job_whose_nodes_were_all_killed_is_not_resumed(network, site):
    site.script(PLACED)
    start = starter(network, site, "--nnodes", 2)
    start("a"), start("b").ready(2)
    for host in "ab":
        network.cut_power(host)
        network.plug(host)
    site.script("print('again')")
    assert [job.wait().stdout for job in (start("b"), start("a"))] == ["again\n"] * 2


def test_without_a_shared_home_the_survivors_save_and_say_why_they_end(network, site, preloading):
    training = """
        dist.init_process_group("gloo")
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        for number in saving(None).steps(10**9):
            step(wrapper); time.sleep(0.02)
            number == 20 and ready()
    """
    site.script(COUNTING, training)
    start = starter(network, site, "--nnodes", 3, "--snapshots", 1)
    secret = {"REMUSTER_SECRET": "0123456789abcdef"}
    _, b, c = (start(host, env={"REMUSTER_HOME": str(site / host), **secret}) for host in "abc")
    b.ready(3)
    network.cut_power("a")
    for survivor in (b, c):
        assert "they share no REMUSTER_HOME" in survivor.wait(1).stderr
    ((step, weight),) = saved_weights(site).items()
    assert step == weight >= 18
