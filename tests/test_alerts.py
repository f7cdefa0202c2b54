"""The shipped rules, in a real Prometheus."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
from rig import ROOT, free_port, need, until
from server_rig import queues, task, volcano
from service_rig import model_service, stage

RULES = ROOT / "charts/remuster/alerts.yaml"
STAGE = 'service="s",stage="a",kind'
QUEUE = 'queue="q",resource="gpu",kind'
REQUESTS = 'service_requests_total{service="s",router="r",outcome'
# For each alert: series, by the minute, with which it fires in the 70th, and some with which it does not.
CASES = {
    "Down": [{'up{job="remuster"}': v} for v in ("1x60 0x20", "1x68 0x9")],
    "StoreUnwritable": [{"store_writable": v} for v in ("0x80", "1x80")],
    "QueueFileBroken": [{"queue_file_errors": v} for v in ("2x80", "0x67 2x9")],
    "JobFailed": [{'jobs_ended_total{phase="Failed"}': v} for v in ("0x65 1x9", "0x9 1x65 0x9")],
    "RecoveryStuck": [{'jobs{phase="Restarting"}': v} for v in ("1x80", "1x60 0 1x20")],
    "HardwareFaultBurst": [
        {
            'incidents_total{kind="node"}': "0x65 4x9",
            f'incidents_total{{kind="{kind}"}}': "0x65 4x9",
        }
        for kind in ("device", "exit")
    ],
    "NodesOut": [
        {'nodes{state="healthy"}': f"{healthy}x80", 'nodes{state="quarantined"}': "2x80"}
        for healthy in (8, 98)
    ],
    "DevicesOut": [{"devices_out": v} for v in ("1x80", "0x80")],
    "QueueBelowGuarantee": [
        {f'queue_resources{{{QUEUE}="{kind}"}}': f"{n}x80" for kind, n in amounts.items()}
        for amounts in (
            {"guaranteed": 8, "pending": 2},
            {"guaranteed": 8, "pending": 2, "used": 6},
            {"guaranteed": 8, "used": 1},
        )
    ],
    **{
        name: [
            {
                f'service_instances{{{STAGE}="ready"}}': f"{ready}x80",
                f'service_instances{{{STAGE}="wanted"}}': f"{wanted}x80",
            }
            for ready, wanted in counts
        ]
        for name, counts in {
            "ServiceDown": [(0, 2), (1, 2), (0, 0)],
            "ServiceDegraded": [(1, 2), (2, 2), (0, 2)],
        }.items()
    },
    "ServiceFailsRequests": [
        {f'{REQUESTS}="answered"}}': "0+1000x80", f'{REQUESTS}="failed"}}': f"0+{n}x80"}
        for n in (50, 1)
    ],
}


def test_each_alert_fires_when_it_should_and_only_then(site):
    assert re.findall(r"alert: Remuster(\w+)", RULES.read_text()) == list(CASES)
    tests = [
        {
            "name": f"{name} {number}",
            "interval": "1m",
            "input_series": [
                {"series": re.sub("^(?!up)", "remuster_", series), "values": values}
                for series, values in inputs.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="Remuster{name}",alertstate="firing"}})',
                    "eval_time": "70m",
                    "exp_samples": [] if number else [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for name, cases in CASES.items()
        for number, inputs in enumerate(cases)
    ]
    site.write("tests.json", json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    result = site.call("test", "rules", "tests.json", program=need("promtool", "prometheus"))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def prometheus(site, server):
    site.write("queues.yaml", queues({"name": "q", "resources": {"guaranteed": {"vcore": 3}}}))
    server.with_nodes(2, "cpu=1", "--queues", "queues.yaml")
    scrape = {
        "job_name": "remuster",
        "authorization": {"credentials_file": str(site.home / "token")},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    site.write("prometheus.yml", json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    command = [need("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=site.path)

    def values(label, query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
                return {own["metric"][label] for own in json.load(answer)["data"]["result"]}
        except OSError:
            return set()

    yield values
    process.kill()
    process.wait()


def test_a_servers_troubles_raise_the_alerts(site, server, prometheus):
    def reach(*names):
        wanted = {f"Remuster{name}" for name in names}
        until(lambda: prometheus("alertname", "ALERTS") == wanted, wanted)

    until(lambda: prometheus("job", "remuster_store_writable"), "the first scrape")
    reach()
    server.submit(volcano("bad", task(command="exit 1"), queue="q", maxRetry=1))
    server.wait("bad", code=1)
    reach("JobFailed")
    server.call("nodes", "quarantine", "n1")
    server.submit(volcano("big", task(replicas=2, resources={"cpu": 1}), queue="q"))
    site.write("queues.yaml", "partitions: 7")
    reach("JobFailed", "NodesOut", "QueueBelowGuarantee", "QueueFileBroken")
    server.submit(
        model_service("s", stage(command=["sleep", "600"]), queue="q", listen=free_port())
    )
    until(lambda: "RemusterServiceDown" in prometheus("alertname", "ALERTS"), "the service's alert")
    server.kill()
    reach("JobFailed", "Down")
