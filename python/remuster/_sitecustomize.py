"""Runs as `sitecustomize` in each Python that a rank starts, so any version must parse it."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_role = os.environ.pop("REMUSTER_SHIM", "").split(":")
_serving = _role[0] == "server"

try:
    try:
        if sys.version_info[:2] >= (3, 9):  # noqa: UP036
            from remuster import _rank
        else:
            _role = [""]
    finally:
        # From here on, the path and the environment are what they would be without remuster.
        sys.path[:] = [_entry for _entry in sys.path if _entry != _here]
        _rest = [
            _entry for _entry in os.environ.get("PYTHONPATH", "").split(":") if _entry != _here
        ]
        if any(_rest):
            os.environ["PYTHONPATH"] = ":".join(_rest)
        else:
            os.environ.pop("PYTHONPATH", None)

    # This module shadows any other `sitecustomize`, which must still run.
    _own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except Exception as _error:
        sys.modules["sitecustomize"] = _own
        if not isinstance(_error, ImportError) or "sitecustomize" not in str(_error):
            sys.stderr.write("Error in sitecustomize: " + repr(_error) + "\n")

    if _serving:
        from remuster._warm import server

        # This returns only in a forked rank, where the interpreter goes on to run the script.
        server.serve(
            control_fd=int(_role[1]), journal_path=_role[2], rank_variables=_role[3].split(",")
        )
        _serving = False
    elif _role[0] == "rank":
        _rank.attach(page_path=_role[1], journal_path=_role[2])
    elif _role[0] == "launcher":
        from remuster._launchers import LauncherWatch

        LauncherWatch(int(_role[1])).install()
finally:
    # The interpreter would ignore an error here, and run the script in the fork server.
    if _serving:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
