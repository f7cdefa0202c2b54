import json
import xml.etree.ElementTree as ET

import pytest
from rig import ROOT, pick

TRACE = ROOT.parent / "shared/samples/traces/fault_trace.json"
CLEAN = "node,start,end\na,0.5,1\nb,0.75,3\na,4,4.25\nc,9,10\n"


def simulate(site, *flags, **options):
    result = site.call("simulate", *flags, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def goodputs(forecast):
    return {pick(own, "strategy", "spares"): own["goodput"] for own in forecast["results"]}


def test_a_real_year_of_faults_is_replayed(site):
    if not TRACE.exists():
        pytest.skip("the sample trace is not beside this checkout")
    forecast = simulate(site, "--trace", TRACE, "--nodes", 400, "--job-nodes", 360)
    assert pick(forecast, "faults", "down_max") == (584, 35)
    assert round(forecast["duration_ms"] / 86_400_000) == 349
    by = goodputs(forecast)
    assert by["exit", 0] < 0.1 < 0.95 < by["elastic-training", 0] < by["elastic-training", 35]
    assert by["exit", 35] < by["dump", 35] < by["recover", 35] < 1
    assert forecast["best"]["goodput"] > max(by.values()) - 0.001
    assert pick(forecast["thriftiest"], "strategy", "spares") == ("elastic-training", 0)
    parts = ("goodput", "checkpoints", "redone", "down", "waiting", "shrunk")
    assert all(sum(pick(own, *parts)) == pytest.approx(1, abs=1e-5) for own in forecast["results"])


def test_all_has_a_default_and_the_seed_decides(site):
    flags = ("--nodes", 40, "--rate", 8)
    first, again = (site.call("simulate", *flags).stdout for _ in range(2))
    assert first == again != site.call("simulate", *flags, "--seed", 2).stdout
    for expected in ("Best:", "█", "--checkpoint-interval", "default", "Assumptions:", "8 times"):
        assert expected in first
    assert simulate(site, "--job-nodes", 8, "--rate", 0)["best"]["strategy"] == "exit"


def test_a_spreadsheets_file_reads_as_a_clean_one(site):
    site.write("clean.csv", CLEAN)
    saved = CLEAN.replace(",", ";").replace(".", ",").replace("\n", ";\r\n").title() + ";;;\r\n"
    (site / "saved.csv").write_bytes(saved.encode("utf-8-sig"))
    flags = ("--nodes", 4, "--job-nodes", 3)
    clean = simulate(site, "--trace", "clean.csv", *flags)
    assert clean["faults"] == 4
    assert simulate(site, "--trace", "saved.csv", *flags) == clean
    assert simulate(site, "--trace", "-", *flags, input=CLEAN) == clean


def test_the_plot_has_a_point_for_each_result(site):
    flags = ("--job-nodes", 20, "--spares", "2,0,1", "--strategies", "recover,exit")
    forecast = simulate(site, *flags, "--plot", "plot.svg")
    assert list(goodputs(forecast)) == [(s, n) for s in ("exit", "recover") for n in (0, 1, 2)]
    points = ET.parse(site / "plot.svg").iterfind(".//{*}circle/{*}title")
    shown = {float(point.text.split(": ")[1].rstrip("%")) for point in points}
    assert sorted(shown) == pytest.approx(
        sorted({100 * g for g in goodputs(forecast).values()}), abs=0.01
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--trace none.csv", "none.csv: No such file"),
        ("--trace bad.csv", "bad.csv:3: end: cannot read `soon`"),
        ("--trace clean.csv --nodes 2", "the trace has 3"),
        ("--trace clean.csv --job-nodes 360", "raise --nodes"),
        ("--trace clean.csv --rate 2", "cannot be used with"),
        ("--nodes 10 --job-nodes 9 --spares 0,2", "9 nodes and 2 spares"),
        ("--job-nodes 4 --min-nodes 5", "the job has 4"),
        ("--nodes 60000 --rate 5000 --repair 1s", "the limit is 1000000"),
        ("--nodes 0", "not in 1..="),
        ("--rate nan", "faults a year"),
        ("--strategies retry", "possible values"),
        ("--checkpoint-interval 0", "above zero"),
        ("--from nobody", "no job named"),
    ],
)
def test_bad_input_is_refused(site, flags, complaint):
    site.write("clean.csv", CLEAN)
    site.write("bad.csv", "node,start,end\na,1,2\nb,1,soon\n")
    result = site.call("simulate", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_costs_are_taken_from_a_past_run(site):
    site.script(
        """
        beat = pathlib.Path(os.environ["REMUSTER_HEARTBEAT_FILE"])
        while not os.path.exists("go"):
            beat.touch()
            ready()
            time.sleep(0.02)
        """
    )
    job = site.start("--name", "past", "--local-nodes", 2, "--spares", 1, "train.py")
    job.ready(2)
    site.inject("node-loss", "--node", "n1")
    job.until(lambda: any(site.incidents("downtime_ms")), "the recovery")
    job.finish()
    phases = site.incident()["phases_ms"]
    costs = simulate(site, "--from", "past", "--job-nodes", 2, "--stop", "7s")["costs"]
    assert costs["restart"] == {"ms": phases["start"], "source": "measured"}
    assert costs["detect"] == {"ms": phases["detect"], "source": "measured"}
    assert costs["stop"] == {"ms": 7000, "source": "given"}
    assert costs["resume"] == {"ms": 30_000, "source": "default"}
