"""`remuster check` reads job files and queue files offline, and says what is wrong with them."""

import json
import re

import pytest
from rig import ROOT, pick

SAMPLES = ROOT.parent / "shared" / "samples"

JOB = """\
apiVersion: remuster.dev/v1alpha1
kind: Job
metadata: {name: pretrain}
spec:
  tasks:
    - name: worker
      replicas: 2
      command: [python, train.py]
"""

QUEUES = """\
partitions:
  - name: default
    queues:
      - name: research
        resources: {max: {vcore: 8}}
"""


def outcome(result):
    return result.returncode, result.stdout.splitlines(), result.stderr.splitlines()


def test_files_are_told_apart_by_content(site):
    result = site.call("check", site.write("queues.yaml", JOB), site.write("job.yaml", QUEUES))
    lines = [
        "queues.yaml: job pretrain is valid: 1 task, 2 pods, with recovery",
        "job.yaml: partition default is valid: 2 queues",
    ]
    assert outcome(result) == (0, lines, [])
    assert not site.home.exists()


def test_every_error_has_a_place_and_a_hint(site):
    site.write("bad.yaml", JOB.replace("replicas", "replicsa").replace("worker", "Worker"))
    result = site.call("check", "bad.yaml", "missing.yaml", "-", input=JOB)
    assert outcome(result) == (
        2,
        ["<stdin>: job pretrain is valid: 1 task, 2 pods, with recovery"],
        [
            "error: bad.yaml:6: spec.tasks[0].name: `Worker` is not a valid name",
            "hint: use up to 63 lower-case letters, digits and inner hyphens, as in `worker`",
            "error: bad.yaml:7: spec.tasks[0].replicsa: unknown field `replicsa`",
            "hint: did you mean `replicas`?",
            "error: missing.yaml: No such file or directory (os error 2)",
            "hint: name a file you can read",
        ],
    )


def test_a_job_that_needs_an_image_is_valid_with_warnings(site):
    result = site.call("check", "-", input=JOB.replace("command: [python, train.py]", "image: a"))
    assert result.returncode == 0
    assert result.stdout.endswith("; the local backend cannot run it\n")
    assert "warning: <stdin>:8: spec.tasks[0].image: the local backend ignores" in result.stderr
    assert "hint: add a `command`" in result.stderr


def test_json_holds_the_verdicts_and_the_problems(site):
    texts = {"job": JOB, "queues": QUEUES, "bad": QUEUES.replace("8", "many")}
    result = site.call("check", "--json", *(site.write(*item) for item in texts.items()))
    assert (result.returncode, result.stderr) == (2, "")
    job, queues, bad = json.loads(result.stdout)
    assert [file["valid"] for file in (job, queues, bad)] == [True, True, False]
    assert pick(job["jobs"][0], "name", "pods", "runnable") == ("pretrain", 2, True)
    assert queues["queues"]["paths"] == ["root", "root.research"]
    field = "partitions[0].queues[0].resources.max.vcore"
    assert pick(bad["errors"][0], "file", "line", "field") == ("bad", 5, field)


def test_a_file_cannot_drive_the_terminal(site):
    site.write("\x1b[2J.yaml", JOB + '      "\\e]0;title\\a\\nerror: forged": 1\n')
    site.write("\x1b[1m.yaml", QUEUES.replace("default", '"\\e[2J"'))
    result = site.call("check", "\x1b[2J.yaml", "\x1b[1m.yaml")
    code, out, err = outcome(result)
    assert (code, len(out), len(err)) == (2, 1, 2)
    assert all(line.isprintable() for line in out + err)


@pytest.mark.parametrize(("path", "cause"), [("/dev/zero", "limit of 1 MiB"), (".", "directory")])
def test_what_is_not_a_file_of_modest_size(site, path, cause):
    result = site.call("check", path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_the_schema_is_the_published_one(site):
    assert site.call("check", "--schema").stdout == (ROOT / "docs/job.schema.json").read_text()


@pytest.mark.parametrize("page", ["job-files.md", "queues.md"])
def test_the_example_in_the_manual_is_clean(site, page):
    (example,) = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference" / page).read_text(), re.DOTALL
    )
    result = site.call("check", "-", input=example)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="../shared/samples is absent")
@pytest.mark.parametrize(("folder", "holds"), [("volcano", "jobs"), ("yunikorn", "queues")])
def test_upstream_samples_are_accepted_unchanged(site, folder, holds):
    paths = sorted((SAMPLES / folder).glob("*.yaml"))
    result = site.call("check", "--json", *paths)
    assert result.returncode == 0, result.stdout
    assert [file["file"] for file in json.loads(result.stdout) if file[holds]] == [*map(str, paths)]
