"""The adapter for Lightning's `Trainer`, under either of the names by which it is imported.

Its boundary is just before a batch is fetched, if no gradients are waiting for their update. By then the last
batch's validation and checkpoint are over, and so are the hooks between two epochs.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import signal
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from remuster import _torch
from remuster._frameworks import identity, resumption
from remuster._frameworks.index import Entry
from remuster._frameworks.run import Process, Run, adapter_for, bind, patched
from remuster._frameworks.state import State, load_early
from remuster._training import loaders

# The trainer's attributes that are overridden or used.
NEEDED = [
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_logger_connector._callback_metrics",
    "_signal_connector._original_handlers",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_progress",
    "fit_loop.on_run_end",
]
SETTINGS = ["max_steps", "accumulate_grad_batches", "limit_train_batches"]


@contextlib.contextmanager
def attached(
    fit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[inspect.BoundArguments]:
    call = bind(fit, args, kwargs)
    adapter = adapter_for("Lightning", lambda: _objection(call.args[0], fit), lambda: Adapter(call))
    with adapter.attached() if adapter else contextlib.nullcontext():
        yield call


def _objection(trainer: Any, fit: Any) -> str | None:
    version = sys.modules[fit.__module__.partition(".")[0]].__version__
    major, minor = (int(number) for number in version.split(".")[:2])
    if major != 2 or minor < 5:
        return f"version {version} is not one that remuster knows"
    for name in NEEDED:
        owner = trainer
        for attribute in name.split("."):
            owner = getattr(owner, attribute)
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    if trainer.fast_dev_run or kinds & {"LearningRateFinder", "BatchSizeFinder"}:
        return ""
    if trainer.world_size != int(os.environ.get("WORLD_SIZE", "1")):
        return "its ranks are not those that were launched"
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        return f"it trains on {trainer.strategy.root_device.type}"
    return None


class Adapter:
    def __init__(self, call: inspect.BoundArguments) -> None:
        trainer, model = call.args[0], call.arguments["model"]
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._owns_state = "DeepSpeed" not in type(trainer.strategy).__name__
        self.loaders = loaders.Loaders(
            lambda: getattr(self._loop._combined_loader, "flattened", [])
        )
        data = getattr(call.arguments.get("train_dataloaders"), "dataset", None)
        settings = (
            [getattr(trainer, name) for name in SETTINGS],
            trainer.max_epochs,
            trainer.global_step,
            sorted(
                (str(key), value) for key, value in model.hparams.items() if type(value) is float
            ),
        )
        work = settings, identity.of_model(model), identity.of_dataset(data)
        root = str(trainer.default_root_dir)
        place = repr(
            [root, *(getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)]
        )
        root_or_none = None if "://" in root else os.path.abspath(root)
        self._run = Run(self, root_or_none, identity.of_next_call(place, work), self._owns_state)
        self._step: int | None = None
        self._saved_to = ""
        # What has been logged for this epoch before the restart, until the module logs the same name again.
        self._logged: dict[str, dict[str, torch.Tensor]] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer, loop = self._trainer, self._loop
        hooks: list[tuple[object, str, Any]] = [
            (
                trainer._checkpoint_connector,
                "_restore_modules_and_callbacks",
                self._restore_modules,
            ),
            (trainer, "save_checkpoint", self._save_checkpoint),
            (loop, "run", self._run_loop),
            (loop, "on_run_start", self._start_loop),
            (loop, "on_run_end", self._end_loop),
            (loop.epoch_loop, "advance", self._advance),
            (loop.epoch_loop._results, "update_metrics", self._update_metrics),
        ]
        sanity_steps = trainer.num_sanity_val_steps
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run.attached())
            stack.callback(setattr, trainer, "num_sanity_val_steps", sanity_steps)
            for hook in hooks:
                stack.enter_context(patched(*hook))
            yield

    def _position_sought(self) -> dict[str, Any] | None:
        chosen = self._run.resumption
        position: dict[str, Any] | None = (
            chosen.record["position"] if chosen and chosen.record else None
        )
        return position

    # The methods from here to `survey` stand in for Lightning's own, which each is given.

    def _restore_modules(self, original: Any, path: Any = None, *args: Any, **kwargs: Any) -> None:
        chosen = self._run.choose()
        if chosen is None:
            is_torn = path is not None and os.path.abspath(path) in self._run.torn
            return original(None if is_torn else path, *args, **kwargs)  # type: ignore[no-any-return]
        self._trainer.num_sanity_val_steps = 0
        # This job has written the file, so it may be trusted with whatever the script's hooks have put there.
        options = (
            {"weights_only": False}
            if "weights_only" in inspect.signature(original).parameters
            else {}
        )
        original(chosen.path, **options)
        if chosen.snapshot is not None and chosen.record is not None:
            # As with a checkpoint, callbacks count on having their state before their first hooks.
            self._load_directories(chosen.record["position"])
            for name, callback in self._callbacks().items():
                load_early(chosen.record["state"], chosen.snapshot, name, callback)

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("filepath", "weights_only"), args), **kwargs)
        path = str(given["filepath"])
        is_resumable = not given.get("weights_only") and "://" not in path
        with (
            self._run.saving(path, self._trainer.global_step)
            if is_resumable
            else contextlib.nullcontext()
        ):
            original(*args, **kwargs)

    def _run_loop(self, original: Any) -> None:
        self._take_back_sigterm()
        position, loop = self._position_sought(), self._loop
        if position is None:
            return original()  # type: ignore[no-any-return]
        self._load_progress(position)
        if position["is_last"]:
            # No step is left, but the hooks at the end of training may yet change the weights.
            loop.setup_data()
            loop.reset()
            loop.on_run_start()
            return loop.on_run_end()  # type: ignore[no-any-return]
        # The loop is to begin the epoch as usual, with its hooks, and counts it again when it does.
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed
        original()

    def _take_back_sigterm(self) -> None:
        """Lightning's handler runs a collective, which stalls if a peer has gone, and it saves nothing."""
        before = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if Process.link is not None and Process.link.is_handler(before):
            signal.signal(signal.SIGTERM, before)

    def _start_loop(self, original: Any) -> None:
        original()
        self._run.survey()

    def _advance(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._run.restore()
        step = self._trainer.global_step
        if step != self._step:
            self._step = step
            self._run.pass_boundary(step)
        original(*args, **kwargs)
        self._run.count(self._trainer.global_step)

    def _end_loop(self, original: Any) -> None:
        self._run.restore()
        self._run.pass_boundary(self._trainer.global_step, is_last=True)
        original()

    def _update_metrics(self, original: Any, key: str, *args: Any, **kwargs: Any) -> None:
        for name, value in self._logged.pop(key, {}).items():
            setattr(self._loop.epoch_loop._results[key], name, value)
        original(key, *args, **kwargs)

    def survey(self) -> tuple[State, Any]:
        trainer, state = self._trainer, State()
        model, wrapper = trainer.lightning_module, _torch.uncompiled(trainer.strategy.model)
        if self._owns_state:
            is_ddp = (
                isinstance(wrapper, DistributedDataParallel) and not wrapper.parameters_to_ignore
            )
            state.add_model(model, trainer.optimizers, is_ddp or self._run.world_size == 1)
            state.follow(self._optimization)
            state.add("the precision plugin", trainer.precision_plugin)
        for name, module in model.named_modules():
            # A metric of torchmetrics keeps its running sums in attributes.
            if module is not model and hasattr(module, "_defaults"):
                state.add_attributes(f"the metric {name}", module)
        state.add_members("the module", model)
        if trainer.datamodule is not None:
            state.add("the data module", trainer.datamodule)
        for name, callback in self._callbacks().items():
            state.add(name, callback)
            # Progress bars, timers and loggers belong to this process.
            if (
                not type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))
                or "Averaging" in name
            ):
                state.add_members(name, callback)
        return state, wrapper

    def _optimization(self) -> dict[str, Any]:
        optimizers, configs = self._trainer.optimizers, self._trainer.lr_scheduler_configs
        return {
            **{f"optimizer {number}": own for number, own in enumerate(optimizers)},
            **{f"scheduler {number}": own.scheduler for number, own in enumerate(configs)},
        }

    def _callbacks(self) -> dict[str, Any]:
        return {f"{type(own).__name__} {n}": own for n, own in enumerate(self._trainer.callbacks)}

    def position(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        logged = {
            key: {
                name: getattr(metric, name)
                for name in ("value", "cumulated_batch_size")
                if hasattr(metric, name)
            }
            for key, metric in loop.epoch_loop._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        return {
            "progress": loop.state_dict(),
            "reloaded_in": loop._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop,
            "logged": {**self._logged, **logged},
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "directories": [
                getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks
            ],
        }

    def _load_progress(self, position: dict[str, Any]) -> None:
        loop = self._loop
        loop.load_state_dict(position["progress"])
        # Lightning would guess at which hook the state was saved, and make up for it.
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        self._load_directories(position)

    def _load_directories(self, position: dict[str, Any]) -> None:
        """A logger gives each start a new directory, and the saver would then forget its best checkpoints."""
        for saver, directory in zip(self._trainer.checkpoint_callbacks, position["directories"]):
            if directory is not None:
                saver.dirpath = directory

    def seek(
        self, position: dict[str, Any], captured: dict[str, Any], world_size: int
    ) -> list[str]:
        trainer, loop = self._trainer, self._loop
        self._load_progress(position)
        loop._last_train_dl_reload_epoch = position["reloaded_in"]
        trainer.should_stop, self._logged = position["should_stop"], position["logged"]
        trainer._logger_connector._callback_metrics.update(position["metrics"])
        if position["is_last"]:
            return []
        batches = loop.epoch_loop.batch_progress.current
        taken = batches.completed
        if world_size != self._run.world_size:
            taken = min(
                taken * world_size // self._run.world_size, trainer.num_training_batches - 1
            )
            taken -= taken % trainer.accumulate_grad_batches
            batches.ready = batches.started = batches.processed = batches.completed = taken
            captured = loaders.moved(captured, taken)
        return self.loaders.restore(captured, taken, lambda: self._take_batches(position, taken))

    def _take_batches(self, position: dict[str, Any], count: int) -> None:
        combined, fetcher = self._loop._combined_loader, self._loop._data_fetcher
        states = position["progress"]["state_dict"].get("combined_loader", [])
        has_own_state = len(states) == len(combined.flattened)
        if has_own_state:
            combined._load_state_dicts(states)
        iter(fetcher)
        if has_own_state:
            fetcher.fetched += count
        else:
            for _ in range(count):
                batch = next(fetcher)
                # A module that takes the iterator as its argument fetches for itself.
                if isinstance(batch, Iterator):
                    next(batch)

    def save(self, has_failed: bool) -> None:
        """Write the file that `ckpt_path="last"` finds. It replaces none of another run, nor a link's target, and
        the state of a job that has failed replaces none at all."""
        trainer = self._trainer
        saver = trainer.checkpoint_callback
        path = getattr(saver, "last_model_path", "")
        if not path or has_failed or os.path.islink(path):
            directory = getattr(saver, "dirpath", None) or os.path.join(
                trainer.default_root_dir, "checkpoints"
            )
            stem = os.path.join(directory, getattr(saver, "CHECKPOINT_NAME_LAST", "last"))
            names = itertools.chain(
                [f"{stem}.ckpt"], (f"{stem}-v{n}.ckpt" for n in itertools.count(1))
            )
            path = self._saved_to or next(name for name in names if not os.path.lexists(name))
            self._saved_to = path
        trainer.save_checkpoint(trainer.strategy.broadcast(path))

    def inspect(self, entry: Entry) -> str:
        if os.path.isdir(entry.path):
            # A sharded checkpoint has no file that is written last.
            return resumption.WHOLE if entry.record is not None else resumption.UNSEEN
        if not os.path.isfile(entry.path):
            return resumption.UNSEEN
        if not zipfile.is_zipfile(entry.path):
            # A plugin may write another format than `torch.save`, of which nothing can be said.
            with open(entry.path, "rb") as file:
                return resumption.TORN if b"PK".startswith(file.read(2)) else resumption.UNSEEN
        step = torch.load(entry.path, map_location="cpu", mmap=True, weights_only=False).get(
            "global_step"
        )
        # Another rank may begin its save after the first has written the file.
        is_new = self._run.rank > 0 or os.stat(entry.path).st_mtime_ns >= entry.began_ns
        return resumption.WHOLE if step == entry.step and is_new else resumption.UNSEEN
