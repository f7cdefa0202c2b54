"""The manual says what the product does. The clusters' tests follow their own pages."""

import functools
import re
import subprocess

import pytest
from manual import PAGES, blocks, commands, follow
from rig import REMUSTER, ROOT

# What each page's commands print, if they have done what it says.
EXPECTED = {
    "guides/batches": [],
    "guides/first-job": ["rank 1: killed by SIGKILL", "goodput:"],
    "guides/fleet": ["no fault", "quarantined", "No job ended"],
    "guides/from-volcano": ["rank 0 of 2"],
    "guides/lightning": ["`max_steps=60` reached"],
    "guides/own-loop": ["step 74", "step 299"],
    "guides/server": ["Completed"],
    "guides/serving": ['{"results": [{"document": "a small dog"', "killed by SIGKILL"],
    "guides/several-nodes": ["by recover (steps lost: 0)"],
    "guides/trainer": ["train_loss", "restarted from a snapshot"],
    "reference/dashboard": ["#key="],
    "reference/mindcluster": [],
    "reference/resource-file": ["192.0.2.1"],
    "reference/server": ['"name":"ported"'],
    "reference/simulate": ["8 faults on 16 nodes", "Best:"],
    "reference/torchrun": ["step 299"],
}
# The model's own libraries are large, so the first stage is played.
EMBEDDER = """
def embedder():
    vector = lambda text: [1.0, 0.0] if "pet" in text or "dog" in text else [0.0, 1.0]
    return lambda own: {**own, "query": vector(own["query"]), "vectors": [*map(vector, own["documents"])]}

def rank("""


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pages_commands_do_what_it_says(site, name):
    site.env = {k: v for k, v in site.env.items() if not k.startswith("KUBE")}
    site.env["HOME"] = str(site.path)
    search = (ROOT / "examples/search.py").read_text().replace("\ndef rank(", EMBEDDER)
    job = follow(site, name, {"search.py": search})
    for text in EXPECTED[name]:
        assert text in job.stdout + job.stderr


def test_every_page_with_commands_is_followed_and_is_in_the_readme():
    followed = {*EXPECTED, "guides/kubernetes", "guides/slurm", "README"}
    # The README's one command is the Trainer guide's, which does more with it.
    (first,) = commands(PAGES["README"])
    assert commands(PAGES["guides/trainer"])[0].replace("--name tuned ", "").startswith(first)
    assert {name for name, page in PAGES.items() if commands(page)} == followed
    assert {*re.findall(r"docs/([\w/-]+)\.md", PAGES["README"].read_text()), "README"} == set(PAGES)


def test_the_reference_is_what_the_binary_prints(site):
    assert PAGES["reference/commands"].read_text() == site.call("reference").stdout


@functools.cache
def help_of(*words):
    result = subprocess.run([REMUSTER, *words, "--help"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", PAGES)
def test_the_commands_and_flags_that_a_page_mentions_exist(name):
    text = PAGES[name].read_text()
    marked = "".join(own for own, is_marked in blocks(PAGES[name], "sh") if is_marked)
    for mention in re.findall(r"`remuster ([a-z][^`]*)`", text) + re.findall(
        "^remuster (.*)", marked, re.M
    ):
        command, *rest = mention.split()
        below = rest[:1] if command in ("nodes", "token") and rest[:1] and rest[0].isalpha() else []
        below = rest[:2] if command == "inject" and len(rest) > 1 and rest[1].islower() else below
        known = help_of(command, *below)
        assert [flag for flag in re.findall(r"(?<= )--[a-z-]+", mention) if flag not in known] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for name, page in {**PAGES, "CHANGELOG": ROOT / "CHANGELOG.md"}.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {file}#{anchor}")
    assert broken == []


def test_the_files_that_are_shown_are_valid(site):
    texts = [text for page in PAGES.values() for text, _ in blocks(page, "(?:yaml|json)")]
    texts = [text for text in texts if re.search(r'^(apiVersion|partitions|{"cluster)', text)]
    assert len(texts) > 4
    shown = [site.write(f"{number}.yaml", text) for number, text in enumerate(texts)]
    result = site.call("check", *shown, *ROOT.glob("examples/*.yaml"))
    assert result.returncode == 0, result.stderr
