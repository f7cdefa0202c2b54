"""The ledger of nodes and devices, and the evidence that feeds it."""

import pytest
from rig import PLACED, pick

TWO_AND_A_SPARE = ("--local-nodes", 2, "--spares", 1)
ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"


def test_a_sick_node_is_avoided_from_the_next_restart_on(site):
    job = site.start(*TWO_AND_A_SPARE, site.script(PLACED))
    job.ready(2)
    site.inject("sick", "--node", "n1")
    job.until(lambda: site.health()["n1"] == "suspect")
    assert site.report()["attempts"] == 1
    site.inject("kill", "--rank", 0)
    assert job.nodes(2, attempt=1) == ["n0", "n2"]


def test_a_quarantine_holds_across_jobs_until_it_is_released(site):
    def nodes():
        site.run(*TWO_AND_A_SPARE, "--no-python", "true")
        return [place["node"] for place in site.report()["ranks"]]

    assert site.call("nodes", "quarantine", "n0", "--reason", "fan's broken").returncode == 0
    assert nodes() == ["n2", "n1"]
    assert (
        "n0 is quarantined (fan's broken)"
        in site.run("--local-nodes", 2, "--no-python", "true", code=1).stderr
    )
    assert site.call("nodes", "release", "n0").returncode == 0
    assert site.health()["n0"] == "probation"
    assert nodes() == ["n0", "n1"]
    assert site.health()["n0"] == "healthy"
    assert site.call("nodes", "release", "n7").returncode == 2


def test_an_error_that_stays_with_a_node_holds_it(site):
    site.run(
        *TWO_AND_A_SPARE,
        site.script("os.environ['REMUSTER_NODE'] == 'n1' and die(); time.sleep(1)"),
    )
    assert [incident["node"] for incident in site.report()["incidents"]] == ["n1"] * 3
    assert site.health() == {"n0": "healthy", "n1": "held", "n2": "healthy"}


def test_the_same_error_on_a_fresh_node_is_the_jobs_fault(site):
    site.run(
        *TWO_AND_A_SPARE,
        "--max-restarts",
        1,
        site.script(f"RANK or time.sleep(600)\n{ECC}"),
        code=1,
    )
    incidents = [
        pick(incident, "kind", "node", "charged") for incident in site.report()["incidents"]
    ]
    assert incidents == [("device", "n1", False), ("device", "n2", True), ("device", "n2", False)]
    assert set(site.health().values()) == {"healthy"}


def test_probes_run_before_the_job_and_after_a_fault(site):
    probe = 'echo "$REMUSTER_NODE" >> probed; if [ -e "broken-$REMUSTER_NODE" ]; then echo no link; exit 3; fi'
    (site / "broken-n0").touch()
    job = site.start(
        "--local-nodes", 2, "--spares", 4, "--probe", "true", "--probe", probe, site.script(PLACED)
    )
    first, second = job.nodes(2)
    assert (first != "n0", second) == (True, "n1")
    (site / "broken-n1").touch()
    site.inject("kill", "--rank", 1)
    assert "n1" not in job.nodes(2, attempt=1)
    job.finish()
    assert site.incident()["evidence"].endswith("exited with code 3: no link")
    assert site.report()["retries_used"] == 0
    assert (site / "probed").read_text().split().count(first) == 2
    assert pick(site.health(), "n0", "n1") == ("held", "held")


def test_a_second_bad_node_after_lasting_work_is_not_the_jobs_fault(site):
    script = f"""
        while not os.path.exists("go"):
            os.utime(os.environ["REMUSTER_HEARTBEAT_FILE"]); ready(); time.sleep(0.02)
            if os.path.exists("bad-" + os.environ["REMUSTER_NODE"]):
                {ECC}
    """
    # Lasting work shows in the ledger, by ending the probation of the spare that has done it.
    spares = ["n2", "n3", "n4", "n5"]
    for spare in spares:
        site.call("nodes", "quarantine", spare)
        site.call("nodes", "release", spare)
    job = site.start(
        "--local-nodes", 2, "--spares", 4, "--refill-after", "1ms", site.script(script)
    )
    job.ready(2)
    (site / "bad-n0").touch()
    job.until(lambda: "healthy" in pick(site.health(), *spares))
    (site / "bad-n1").touch()
    job.ready(2, attempt=2)
    job.finish()
    assert [incident["charged"] for incident in site.report()["incidents"]] == [False, False]
    assert pick(site.health(), "n0", "n1") == ("held", "held")


def test_one_job_cannot_quarantine_all_its_nodes_however_many_the_ledger_knows(site, gpus):
    site.run("--local-nodes", 12, "--no-python", "true")
    job = site.start("--local-nodes", 3, "train.py")
    job.ready(3)
    gpus("(PCI:0000:0b:00): 79, pid=1, GPU has fallen off the bus.")
    job.wait(1)
    assert list(site.health().values()).count("quarantined") == 1


def test_a_kernel_log_is_followed_through_a_rotation(site, gpus):
    job = site.start("train.py")
    job.ready()
    (site / "kernel.log").rename(site / "kernel.log.1")
    gpus("(PCI:0000:0b:00): 79, pid=1, GPU has fallen off the bus.")
    assert "fallen off the bus" in job.wait(1).stderr
    missing = site.run(
        "--node-name", "b", "--no-python", "true", env={"REMUSTER_KERNEL_LOG": "absent"}
    )
    assert "cannot read absent" in missing.stderr


def test_a_probe_that_hangs_fails_and_leaves_nothing(site):
    job = site.run(
        "--probe",
        "sleep 600 & sleep 600",
        "--probe-timeout",
        "200ms",
        "--no-python",
        "touch",
        "ran",
        code=1,
    )
    assert "did not end in 200 ms" in job.stderr
    assert not (site / "ran").exists()
    assert not site.processes()


def test_a_node_with_too_few_devices_left_gives_way_but_stays_healthy(site):
    job = site.start(*TWO_AND_A_SPARE, site.script(PLACED))
    job.ready(2)
    site.inject("device", "--node", "n1")
    assert job.nodes(2, attempt=1) == ["n0", "n2"]
    assert pick(site.incident(), "kind", "class", "charged") == ("device", "device", False)
    assert pick(site.health(), "n1", "n1/0") == ("healthy", "quarantined")


@pytest.fixture
def gpus(site, gpus):
    site.script("mark(f'gpus-{ATTEMPT}', os.getenv('CUDA_VISIBLE_DEVICES'))\n", PLACED)
    return gpus


def test_a_bad_gpu_takes_out_only_what_uses_it(site, gpus):
    job = site.start("--node-name", "box", "train.py")
    assert job.marked("gpus-0") == "None"
    gpus("(PCI:0000:0a:00): 63, Row remapping recorded")
    gpus("(PCI:0000:0c:00): 48, pid=1, DBE on a GPU that no rank uses")
    job.until(lambda: "GPU-2" in job.stderr)
    assert site.report()["attempts"] == 1
    (site / "ecc-0").touch()
    assert job.marked("gpus-1") == "1"
    job.finish()
    assert (
        site.incident()["evidence"]
        == "GPU GPU-0 of box failed: NVML counts 2 uncorrected memory errors"
    )
    assert site.health() == {
        "box": "healthy",
        "box/GPU-0": "quarantined",
        "box/GPU-2": "quarantined",
    }


def test_a_gpu_that_falls_off_the_bus_takes_out_its_node(site, gpus):
    job = site.start("--node-name", "box", "train.py")
    job.ready()
    gpus("(PCI:0000:0b:00): 79, pid=1, GPU has fallen off the bus.")
    job.wait(1)
    assert pick(site.incident(), "kind", "node", "action") == ("node", "box", "fail")
    assert site.health() == {"box": "quarantined"}


SEEN = "mark(f'gpus-{ATTEMPT}', [os.environ.get(f'CUDA_{name}') for name in ('VISIBLE_DEVICES', 'DEVICE_ORDER')])\n"


def test_a_gpu_that_needs_a_reset_is_left_out_by_number_and_a_contained_error_is_not(site, gpus):
    job = site.start(
        "--node-name", "box", site.script(SEEN, PLACED), env={"REMUSTER_KERNEL_LOG": "absent"}
    )
    job.ready()
    # The count of errors and its Xid appear in one step, as they do with a driver.
    site.write("staged/xid", "1 94")
    for name in ("ecc-1", "xid"):
        (site / name).symlink_to("fault/xid")
    (site / "staged").rename(site / "fault")
    job.until(lambda: "): 94" in job.stderr)
    (site / "reset-0").touch()
    assert job.marked("gpus-1") == "['1,2', 'PCI_BUS_ID']"


def test_a_slice_goes_with_its_gpu_and_a_lost_gpu_shifts_no_other(site, gpus):
    (site / "lost-0").touch()
    job = site.start(
        "--node-name", "box", site.script(SEEN, PLACED), env={"CUDA_VISIBLE_DEVICES": "MIG-a,1"}
    )
    job.ready()
    (site / "reset-2").touch()
    assert job.marked("gpus-1") == "['GPU-1', None]"
    assert site.health()["box/MIG-a"] == "quarantined"


def test_a_restart_that_finds_the_gpus_memory_taken_waits_for_it(site):
    script = """
        pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"]).touch() if ATTEMPT == 0 else None
        die() if ATTEMPT == 0 else sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    """
    job = site.start("--no-warm", site.script(script))
    job.until(lambda: "CUDA out of memory.; restarting in 20" in job.stderr)
