"""Each round of the Recover protocol, with a client of either style."""

import pytest
from manager import SICK
from recover_rig import EXIT
from rig import pick, state, until

pytestmark = pytest.mark.parametrize("recovering", ["python", "go"], indirect=True)

POD_1 = "ranks=2/1,3/1"
EXITS = f"globalFault [on_global_rank,fault_nodes_exit] {POD_1}"
SHRINK = 'changeStrategy downgrade [change_strategy] {} {{"scale-in-strategy": "DP"}}'.format
SWITCHES = {"subHealthyStrategy": "hotSwitch", "framework": "pytorch"}


def test_recover_replaces_the_faulty_pod_alone_round_after_round(recovering, site):
    manager = recovering.begin(" dump , recover,nonsense")
    assert (site / "j-a-1.env").read_text().split() == [site.report("j")["uid"], "127.0.0.1"]
    for run in (1, 2):
        manager.fault(3)
        assert manager.hear() == "stopTrain [stop_train] ranks=3/1"
        manager.stopped()
        assert manager.hear() == f"{EXITS} pods=1"
        recovering.counts(1, run + 1, 1)
        assert state(recovering.pid(1, run)) is None
        manager.offer("dump", "recover", "exit")
        assert manager.hear() == f"changeStrategy recover [change_strategy] {POD_1}"
        manager.succeed("recover")
    assert recovering.incidents(2) == [("recover",)] * 2
    assert [len(set(own)) for own in (manager.uuids[:3], manager.uuids[3:], manager.uuids)] == [
        1,
        1,
        2,
    ]
    assert pick(site.report("j"), "phase", "retries_used") == ("Running", 0)
    recovering.release()
    assert recovering.wait("j")["phase"] == "Completed"


def test_a_pod_that_dies_begins_a_round_and_is_its_cause(recovering, site):
    manager = recovering.begin("recover", resources=None)
    recovering.kill_pod(2)
    assert manager.hear() == "stopTrain [stop_train] ranks=2/1"
    manager.fault(2)
    manager.stopped()
    assert manager.hear() == "globalFault [on_global_rank,fault_nodes_exit] ranks=2/1"
    manager.offer("recover")
    assert manager.hear() == "changeStrategy recover [change_strategy] ranks=2/1"
    recovering.counts(1, 1, 2)
    manager.succeed("recover")
    assert recovering.incidents() == [("recover",)]
    assert site.incident()["rank"] == 2
    assert "SIGKILL" in site.incident()["evidence"]


@pytest.mark.parametrize(("kind", "timeout"), [(0, ""), (2, " timeout=33")])
def test_retry_touches_no_pod(recovering, kind, timeout):
    manager = recovering.begin("retry,recover")
    manager.fault(3, kind=kind)
    assert manager.open_round() == (
        f"globalFault [on_global_rank] ranks=3/{kind}{timeout}",
        f"changeStrategy retry [change_strategy] ranks=3/{kind} pods=1",
    )
    manager.succeed("retry")
    assert recovering.incidents() == [("retry",)]
    recovering.counts(1, 1, 1)


def test_each_strategy_that_fails_gives_way_to_the_next_and_last_all_start_again(recovering, site):
    manager = recovering.begin("retry,recover,dump")
    manager.fault(3, kind=0)
    manager.open_round()
    manager.status("retry", 405)
    assert manager.hear() == f"{EXITS} pods=1"
    recovering.counts(1, 2, 1)
    manager.offer("recover", "dump")
    assert manager.hear().startswith("changeStrategy recover")
    manager.status("recover", 499)
    assert manager.hear() == f"changeStrategy dump [change_strategy] {POD_1} pods=1"
    manager.status("dump")
    assert manager.hear() == f"{EXIT} {POD_1} pods=1 dump_exit"
    recovering.counts(2, 3, 2)
    assert recovering.incidents() == [("dump", "retry", "recover")]
    assert len(set(manager.uuids)) == 1
    assert pick(site.report("j"), "phase", "retries_used") == ("Running", 1)


def test_recover_in_place_keeps_the_pod(recovering):
    manager = recovering.begin("recover-in-place,recover")
    manager.fault(3)
    assert manager.open_round() == (
        "globalFault [on_global_rank,fault_nodes_exit] ranks=3/1",
        "changeStrategy recover [change_strategy,fault_nodes_restart] ranks=3/1 pods=1 "
        "recover-in-place",
    )
    manager.succeed("recover")
    assert recovering.incidents() == [("recover-in-place",)]
    recovering.counts(1, 1, 1)


def test_a_job_shrinks_without_a_node_and_grows_when_that_is_back(recovering, site):
    manager = recovering.begin("elastic-training", nodes=4, pods=4)
    node = recovering.node(1)
    recovering.ail(node)
    assert manager.hear() == f"preExitProcess [pre exit process] {POD_1} pods=1"
    manager.fault(2)
    assert manager.open_round() == (f"{EXITS} pods=1", SHRINK(f"{POD_1} pods=1"))
    assert manager.uuids[0] != manager.uuids[1]
    manager.status("downgrade", 201, isolate=[2, 3, 6, 7])
    assert manager.hear() == "faultNodesExit [fault_nodes_exit] pods=3"
    manager.status("downgrade")
    assert recovering.incidents() == [("elastic-training",)]
    until(lambda: state(recovering.pid(1)) is None, "the faulty pod to end")
    assert (len(recovering.runs("j-a-1")), manager.endings) == (1, 0)
    recovering.ail(node, assertion="recover")
    assert manager.hear().startswith("changeStrategy upgrade [change_strategy] ")
    recovering.counts(1, 2, 1, 2)
    manager.succeed("upgrade")
    assert pick(site.incident(), "class", "node") == ("node", node)


def test_hardware_that_is_reported_is_left_and_is_named_as_the_cause(recovering, site):
    manager = recovering.begin("recover")
    node = recovering.node(1)
    recovering.ail(node, devices=[1], kind="NPU")
    assert manager.hear() == "preExitProcess [pre exit process] ranks=3/1 pods=1"
    assert site.health()[f"{node}/{recovering.running('j-a-1')[1].split(',')[1]}"] == "quarantined"
    manager.fault(3)
    assert manager.open_round()[0] == f"{EXITS} pods=1"
    assert recovering.node(1, run=2) != node
    manager.succeed("recover")
    assert pick(site.incident(), "class", "rank", "node") == ("device", 3, node)
    assert "SeparateNPU 220001001 (reported by CCAE" in site.incident()["evidence"]


def test_a_job_whose_best_strategy_is_dump_saves_at_once_even_if_only_sick(recovering):
    manager = recovering.begin("dump", subHealthyStrategy="graceExit")
    node = recovering.node(1)
    recovering.ail(node, SICK)
    assert manager.hear() == f"saveAndExit [save_and_exit] {POD_1} pods=1"
    manager.status("dump")
    assert manager.hear() == f"{EXIT} {POD_1} pods=1 dump_exit"
    recovering.counts(2, 2, 2)
    assert recovering.incidents() == [("dump",)]
    assert recovering.node(1, run=2) != node


def test_exit_is_all_that_is_left_and_spends_the_job_s_retries(recovering):
    manager = recovering.begin("recover", spec={"maxRetry": 2})
    manager.fault(3)
    assert manager.open_round("exit")[1] == f"{EXIT} {POD_1} pods=1 dump_exit"
    assert recovering.incidents() == [("exit",)]
    recovering.running("j-a-0", 2)
    manager.close()
    manager = recovering.manage(manager.job)
    manager.fault(3)
    manager.open_round("exit")
    assert recovering.wait("j", code=1)["phase"] == "Failed"


def test_processes_that_cannot_stop_have_their_master_killed(recovering):
    manager = recovering.begin("recover")
    manager.fault(3)
    manager.hear()
    manager.stopped(404)
    assert manager.hear() == "killMaster []"
    until(lambda: manager.endings, "the stream to end")
    recovering.counts(2, 2, 2)
    assert recovering.incidents() == [("exit",)]


def test_hot_switch_moves_a_sick_pod_once_its_backup_runs(recovering, site):
    manager = recovering.begin("", **SWITCHES)
    node = recovering.node(1)
    recovering.ail(node, SICK)
    assert manager.hear() == f"hot-switch [hot switch] {POD_1}"
    assert manager.hear() == f"hot-switch [new pod running] {POD_1}"
    assert recovering.node(1, run=2) != node
    assert state(recovering.pid(1))
    manager.offer("migration", "exit")
    assert manager.hear() == "changeStrategy migration [change_strategy]"
    assert state(recovering.pid(1)) is None
    manager.succeed("migration")
    assert recovering.incidents() == [("hot-switch",)]
    recovering.counts(1, 2, 1)
    recovering.release()
    assert recovering.wait("j")["phase"] == "Completed"


def test_a_switch_that_the_ranks_cannot_make_starts_the_job_again(recovering):
    manager = recovering.begin("", **SWITCHES)
    recovering.ail(recovering.node(1), SICK)
    manager.hear(), manager.hear()
    backup = recovering.pid(1, run=2)
    manager.offer("exit")
    recovering.counts(2, 3, 2)
    assert recovering.incidents() == [("exit", "hot-switch")]
    until(lambda: state(backup) is None, "the backup to end")


@pytest.mark.parametrize("answered", range(3))
def test_a_round_goes_on_after_the_server_s_death(recovering, answered):
    manager = recovering.begin("recover")
    answers = [
        manager.stopped,
        lambda: manager.offer("recover"),
        lambda: manager.succeed("recover"),
    ]
    manager.fault(3)
    for step, answer in enumerate(answers):
        signal = manager.hear()
        if step == answered:
            recovering.kill()
            recovering.again()
            until(lambda: manager.subscriptions == 2, "a new subscription")
            if not (manager.is_go and step == 0):
                assert manager.hear() == signal
        answer()
    assert len(set(manager.uuids)) == 1
    assert recovering.incidents() == [("recover",)]
    recovering.counts(1, 2, 1)
