"""What the tests of warm starts share."""

from rig import command_line

# Says that the rank is ready, then runs until the test creates `go`.
HOLD = """\
ready()
wait_for("go")
"""


def await_prepared(job, count):
    """Waits until `count` standbys have made their own imports, and no other is about to."""

    def is_settled():
        processes = job.site.processes(("remuster standby", "remuster importing"))
        titles = [command_line(pid) for pid in processes]
        return len(titles) == count and all(title[-1:].isdigit() for title in titles)

    job.until(is_settled, "prepared standbys")
