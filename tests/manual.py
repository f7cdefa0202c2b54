"""Reads the manual, and types its commands as a reader would."""

import os
import re
import shlex
import shutil

from rig import PRELOAD, REMUSTER, ROOT, Job, until

PAGES = {"README": ROOT / "README.md"} | {
    str(page.relative_to(ROOT / "docs").with_suffix("")): page
    for page in sorted(ROOT.glob("docs/**/*.md"))
}
APART = "    # in a terminal of its own"
# What a reader waits for before going on, by a word of the command that is left running.
READY = {
    "server": "remuster queues",
    "service.yaml": "remuster wait --healthy search",
    "run": "remuster logs | grep loss",
    "dashboard": "curl --fail 127.0.0.1:7410",
}


def blocks(page, language):
    """Each with whether it is marked as one that no test can run."""
    pattern = rf"(<!-- not run: .+ -->\n)?^```{language}\n((?s:.*?))^```$"
    return [(text, bool(mark)) for mark, text in re.findall(pattern, page.read_text(), re.M)]


def commands(page):
    texts = (text for text, is_marked in blocks(page, "sh") if not is_marked)
    return "".join(texts).replace("\\\n", "").splitlines()


def typed(command):
    if not command.endswith(APART):
        return command + " || exit"
    command = command.removesuffix(APART)
    ready = next(check for word, check in READY.items() if word in shlex.split(command))
    return f"{command} & until ({ready}) >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.05; done"


def follow(site, name, files=None):
    """Runs a page's commands in a copy of the examples, with these files replaced."""
    shutil.copytree(ROOT / "examples", site.path, dirs_exist_ok=True)
    for file, text in (files or {}).items():
        site.write(file, text)
    lines = [typed(re.sub(r" +#(?! in a terminal).*", "", own)) for own in commands(PAGES[name])]
    env = {**PRELOAD, "PATH": f"{os.path.dirname(REMUSTER)}:{site.env['PATH']}", "no_proxy": "*"}
    job = Job(site, ["bash", "-xc", "\n".join(lines)], env, {})
    site.jobs.append(job)

    def progress():
        return job.stderr.count("\n+ "), job.process.poll()

    # Each command has a deadline of its own, since a page may train several times.
    for _ in lines:
        if (before := progress())[1] is None:
            until(lambda before=before: progress() != before, "the page's next command")
    return job.wait()
