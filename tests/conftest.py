import contextlib
import os
import signal

import pytest
from rig import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    for job in site.jobs:
        job.process.kill()
        job.process.wait()
    for pid in site.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
