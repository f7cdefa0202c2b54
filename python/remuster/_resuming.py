"""Keeps a restarted script that does not resume from destroying the checkpoints of the job.

Each rank tells its agent of the checkpoints that it writes, and whether it has read one. Many
scripts read on one rank only, so the controller decides for all. Until it has, a rank that has
read none waits before it writes a checkpoint, or deletes or replaces one.
"""

from __future__ import annotations

import os
import sys
import time
from itertools import islice

from remuster import _rank, _steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Substrings of the keys that a checkpoint has, and that saved samples or predictions do not.
STATE_WORDS = ("weights", "state_dict", "param_groups", "model", "optim")
COUNTERS = ("step", "global_step", "iteration", "epoch")
TEMPORARY_WORDS = ("tmp", "temp", "partial", "incomplete")
# These bound the inspection of a saved object, and the search for a renamed file.
ITEMS_MAX = 256
DEPTH_MAX = 4
# The files of one checkpoint are written within this time of each other.
SAME_SAVE_NS = 60_000_000_000
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Guard:
    def __init__(self, page: memoryview) -> None:
        self._page = page
        self._text = page.cast("B")[_rank.PATH_OFFSET : _rank.REPORT_OFFSET]
        self._optimizer: Any = None
        # The last checkpoint that was written since the last step.
        self._written: tuple[str, os.stat_result | None] | None = None
        # The last checkpoint that still existed at the step after it, and so is complete.
        self._whole: tuple[str, os.stat_result | None] | None = None
        # Where state was last saved before the first step.
        self._saved_before_steps = ""
        self._read_late = False
        # The script has loaded another job's optimizer, whose step count says nothing about this job.
        self._has_other_optimizer = False
        # The last file that the script has opened for reading before it has resumed.
        self._opened = ""
        self._is_watching = True
        # The newest checkpoint of earlier attempts.
        self._earlier = ""
        if page[_rank.MUST_RESUME]:
            self._earlier = os.fsdecode(bytes(self._text).partition(b"\0")[0])
            sys.addaudithook(self._audit)

    def _is_pending(self) -> bool:
        return bool(self._page[_rank.MUST_RESUME]) and not self._page[_rank.RESUMED]

    def stand_down(self) -> None:
        self._is_watching, self._page[_rank.RESUMED] = False, 1

    def note_resumed(self) -> None:
        """remuster has restored the script's state by itself."""
        self._page[_rank.RESUMED] = 1

    def after_step(self, optimizer: Any) -> None:
        page = self._page
        if self._optimizer is None:
            import weakref

            self._optimizer = weakref.ref(optimizer)
        if self._written is not None:
            (path, stat), self._written = self._written, None
            found = _find_renamed(path, stat)
            self._whole = (found, stat) if found else self._whole
            if self._whole is not None:
                self._publish(*self._whole, whole=True)
        if self._read_late:
            # The steps before the read only made the optimizer allocate its state.
            page[_rank.STEPS], page[_rank.RESUMED_FROM] = 1, _steps.steps_before(optimizer)
            self._read_late = False
        # An optimizer that has more steps than this attempt has made must have been restored somehow.
        is_telling = not (_steps.StepCounter.muted or self._has_other_optimizer)
        if self._earlier and self._is_pending() and is_telling:
            page[_rank.RESUMED] = _steps.steps_before(optimizer) >= page[_rank.STEPS]

    def after_read(self, path: str | None, content: object) -> None:
        if not self._earlier or self._page[_rank.RESUMED]:
            return
        if self._is_of_this_job(path):
            self._note_read()
        else:
            self._has_other_optimizer |= _holds_optimizer(content, DEPTH_MAX)

    def after_failed_read(self, path: str | None) -> None:
        """A script whose only checkpoint is torn has nothing to lose by starting over."""
        if path is None or "://" in path or (os.path.exists(path) and not _has_alike(path)):
            self.after_read(path, None)

    def _note_unpickling(self) -> None:
        """`pickle` is loading a tensor, most likely from the file that was opened last."""
        stat = _stat(self._opened) if self._is_pending() else None
        if stat is not None:
            is_beside = os.path.dirname(self._opened) == os.path.dirname(self._earlier)
            slack_ns = SAME_SAVE_NS if is_beside else 0
            if stat.st_mtime_ns + slack_ns >= self._page[_rank.FIRST_SAVED_NS]:
                self._note_read()

    def _note_read(self) -> None:
        self._read_late = self._optimizer is not None and not _steps.StepCounter.muted
        self._page[_rank.RESUMED] = 1

    def _is_of_this_job(self, path: str | None) -> bool:
        """Whether this job wrote `path`. Pretrained weights and datasets do not count; doubtful cases do."""
        stat = _stat(path) if path else None
        if path is None or stat is None or f"{path}/".startswith(f"{self._earlier}/"):
            return True
        if path == self._saved_before_steps:
            return False
        # A script may pass over a torn checkpoint, for one that an earlier job has left.
        is_alike = _alike(path, self._earlier) or _in_alike_directories(path, self._earlier)
        if is_alike and not self._page[_rank.SAVED_WHOLE]:
            return True
        # A spare downloads pretrained weights after the job has begun.
        return stat.st_mtime_ns >= self._page[_rank.FIRST_SAVED_NS] and "/hub/" not in path

    def before_write(self, path: str, is_state: bool) -> bool:
        """Returns whether this writes a checkpoint, rather than a part of one or something else."""
        if not self._is_watching or self._page[_rank.WRITING]:
            return False
        is_checkpoint = is_state and self._optimizer is not None
        if is_checkpoint or self._is_protected(path):
            self._await_verdict()
        elif is_state:
            self._saved_before_steps, self._page[_rank.SAVED_BEFORE_STEPS] = path, 1
        return is_checkpoint

    def after_write(self, path: str) -> None:
        stat = _stat(path)
        self._written = (path, stat)
        # No script would resume from a temporary file that it had not yet renamed.
        last_names = "/".join(path.lower().split("/")[-2:]).removeprefix("tmp/")
        if not any(word in last_names for word in TEMPORARY_WORDS):
            self._publish(path, stat, whole=False)

    def _publish(self, path: str, stat: os.stat_result | None, whole: bool) -> None:
        page, text = self._page, os.fsencode(path)[: len(self._text) - 1] + b"\0"
        # The file system's clock may not be this machine's.
        saved_ns = stat.st_mtime_ns if stat else time.time_ns()
        page[_rank.SAVED_NS] = 0
        self._text[: len(text)] = text
        page[_rank.FIRST_SAVED_NS] = page[_rank.FIRST_SAVED_NS] or max(saved_ns, 1)
        page[_rank.SAVED_WHOLE], page[_rank.SAVED_NS] = whole, max(saved_ns, 1)

    def is_state(self, content: object) -> bool:
        torch = sys.modules["torch"]
        groups = getattr(self._optimizer and self._optimizer(), "param_groups", [])
        shapes = {parameter.shape for group in groups for parameter in group["params"]}

        def names_state(key: str, value: object) -> bool:
            if isinstance(value, torch.Tensor):
                return key.endswith(("weight", "bias"))
            return isinstance(value, (dict, list)) and any(word in key for word in STATE_WORDS)

        def holds_state(value: object, depth: int) -> bool:
            if isinstance(value, torch.Tensor):
                return value.dim() > 0 and not value.is_nested and value.shape in shapes
            if isinstance(value, dict):
                keys = [key for key in islice(value, ITEMS_MAX) if isinstance(key, str)]
                if any(names_state(key, value[key]) for key in keys):
                    return True
                if keys and all(key in COUNTERS for key in keys):
                    return True
                value = value.values()
            elif not isinstance(value, (list, tuple)):
                return isinstance(value, (torch.nn.Module, torch.optim.Optimizer))
            items = islice(value, ITEMS_MAX >> 2 * depth)
            return depth < DEPTH_MAX and any(holds_state(item, depth + 1) for item in items)

        return holds_state(content, 0)

    def _is_protected(self, path: str) -> bool:
        """Whether replacing or deleting `path` would cost a checkpoint."""
        if not (self._earlier and self._is_pending()):
            return False
        earlier = self._earlier
        if self._optimizer is not None:
            earlier, path = earlier.translate(_NO_DIGITS), path.translate(_NO_DIGITS)
        elif not os.path.exists(path):
            return False
        return f"{earlier}/".startswith(f"{path}/") or os.path.dirname(path) == earlier

    def _may_prepare_to_resume(self, event: str, path: str) -> bool:
        """Whether a script that has not stepped may need this before it can load."""
        if event in ("open", "os.rename"):
            # The script may be downloading its checkpoint, unless it has already saved state of its own.
            return not self._saved_before_steps
        # The script may be deleting a torn checkpoint: one file, or a directory named for its step.
        directory = os.path.dirname(self._earlier)
        is_numbered = any(map(str.isdigit, os.path.basename(directory)))
        torn = directory if is_numbered else self._earlier
        return not self._page[_rank.SAVED_WHOLE] and f"{path}/".startswith(f"{torn}/")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "pickle.find_class" and args == ("torch.storage", "_load_from_bytes"):
            self._note_unpickling()
        if event not in ("open", "os.remove", "os.rename", "shutil.rmtree"):
            return
        target = args[1] if event == "os.rename" else args[0]
        if isinstance(target, int) or not self._is_pending():
            return
        try:
            path = os.path.abspath(os.fsdecode(target))
        except OSError:
            return  # The working directory has gone.
        if event == "open" and not args[2] & os.O_TRUNC:
            # Unpickling may import modules.
            self._opened = self._opened if path.endswith((".py", ".pyc")) else path
        elif self._is_protected(path) and not (
            self._optimizer is None and self._may_prepare_to_resume(event, path)
        ):
            self._await_verdict()

    def _await_verdict(self) -> None:
        """Wait until the agent either clears `MUST_RESUME` or ends this process."""
        while self._is_pending():
            self._page[_rank.WAITING_NS] = self._page[_rank.WAITING_NS] or time.monotonic_ns()
            time.sleep(0.005)
        self._page[_rank.WAITING_NS] = 0


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _alike(one: str, other: str) -> bool:
    return one.translate(_NO_DIGITS) == other.translate(_NO_DIGITS)


def _in_alike_directories(one: str, other: str) -> bool:
    """Whether the files are in sibling directories such as `checkpoint-100` and `checkpoint-200`."""
    one, other = os.path.dirname(one), os.path.dirname(other)
    return one != other and os.path.dirname(one) == os.path.dirname(other) and _alike(one, other)


def _has_alike(path: str) -> bool:
    """Whether the checkpoint of another step lies beside it, as a file or as a directory."""
    for own in (path, os.path.dirname(path)):
        directory, name = os.path.split(own)
        try:
            names = os.listdir(directory)
        except OSError:
            continue
        others = (other for other in names if other != name and _alike(other, name))
        if any(os.path.exists(os.path.join(directory, o) + path[len(own) :]) for o in others):
            return True
    return False


def _holds_optimizer(content: object, depth: int) -> bool:
    if isinstance(content, dict):
        if "param_groups" in content:
            return True
        content = content.values()
    elif not isinstance(content, (list, tuple)):
        return False
    return depth > 0 and any(_holds_optimizer(item, depth - 1) for item in islice(content, 64))


def _find_renamed(path: str, stat: os.stat_result | None) -> str | None:
    """Where a checkpoint is now: it or its directory may have been renamed, or deleted."""
    if stat is None or os.path.exists(path):
        return path
    directory, name = os.path.split(path)
    renamed_itself = os.path.isdir(directory)
    try:
        with os.scandir(directory if renamed_itself else os.path.dirname(directory)) as entries:
            for entry in islice(entries, 16 * ITEMS_MAX):
                candidate = entry.path if renamed_itself else os.path.join(entry.path, name)
                found = _stat(candidate)
                if found is not None and os.path.samestat(found, stat):
                    return candidate
    except OSError:
        pass
    return None
