"""The adapter for Hugging Face's `Trainer`, and so for TRL's and any other subclass.

Its boundary is just before a step's batches are fetched. By then the last step's logging, evaluation and
checkpoint are over, and so are the hooks between two epochs.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from remuster import _torch
from remuster._frameworks import identity, resumption
from remuster._frameworks.index import Entry
from remuster._frameworks.run import Run, adapter_for, bind, patched
from remuster._frameworks.state import State
from remuster._training import loaders

# The methods that are overridden or called, with the parameters that are relied on.
METHODS = {
    "_init_training_state": ["max_steps", "num_update_steps_per_epoch", "num_train_epochs"],
    "_run_epoch": ["epoch", "resume_from_checkpoint", "steps_trained_in_current_epoch"],
    "_finalize_training": ["start_time"],
    "_load_rng_state": [],
    "_maybe_log_save_evaluate": [],
    "_save_checkpoint": ["model", "trial"],
    "get_batch_samples": ["epoch_iterator"],
    "get_resumed_dataloader": ["dataloader"],
}
# These begin at the restored step rather than at their first value, so they count as changed.
COUNTERS = ["_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen"]
# These fields of `TrainerState` belong to the present process and its number of peers.
LOCAL_FIELDS = [
    "is_local_process_zero",
    "is_world_process_zero",
    "max_steps",
    "num_train_epochs",
    "stateful_callbacks",
]
SETTINGS = [
    "learning_rate",
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "weight_decay",
]


@contextlib.contextmanager
def attached(
    train: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[inspect.BoundArguments]:
    call = bind(train, args, kwargs)
    adapter = adapter_for("Trainer", lambda: _objection(call), lambda: Adapter(call.args[0]))
    with adapter.attached(call) if adapter else contextlib.nullcontext():
        yield call


def _objection(call: inspect.BoundArguments) -> str | None:
    trainer, module = call.args[0], sys.modules["transformers.trainer"]
    version = sys.modules["transformers"].__version__
    for name, needed in METHODS.items():
        method = getattr(module.Trainer, name, None)
        if (
            not version.startswith("5.")
            or method is None
            or not set(needed) <= set(inspect.signature(method).parameters)
        ):
            return f"transformers {version} is not a version that remuster knows"
    if call.arguments.get("trial") is not None:
        return ""
    if type(trainer)._inner_training_loop is not module.Trainer._inner_training_loop:
        return f"{type(trainer).__name__} has a training loop of its own"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may begin its loop again"
    if trainer.args.world_size != int(os.environ.get("WORLD_SIZE", "1")):
        return "its ranks do not train together"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return f"it trains on {trainer.args.device.type}"
    return None


class Adapter:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loaders = loaders.Loaders(self._training_loaders)
        arguments = trainer.args
        settings = [getattr(arguments, name, None) for name in SETTINGS]
        work = (
            settings,
            identity.of_model(trainer.model),
            identity.of_dataset(trainer.train_dataset),
        )
        root = os.path.abspath(arguments.output_dir)
        self._run = Run(
            self, root, identity.of_next_call(root, work), not trainer.is_deepspeed_enabled
        )
        # The epoch that is under way, how many of its batches have been taken, and their iterator.
        self._epoch = self._taken = 0
        self._iterator: Any = None
        self._started_at = time.time()
        self._earlier_s = 0.0
        self._is_seeking = False

    @contextlib.contextmanager
    def attached(self, call: inspect.BoundArguments) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run.attached())
            chosen = self._run.choose()
            if self._run.is_later_attempt:
                asked = call.arguments.get("resume_from_checkpoint")
                call.arguments["resume_from_checkpoint"] = (
                    chosen.path if chosen else self._if_present(asked)
                )
            if chosen is not None and chosen.record is not None:
                self._is_seeking = True
                stack.enter_context(_overridden(trainer.args, eval_on_start=False))
            for name in METHODS:
                stack.enter_context(patched(trainer, name, getattr(self, "_" + name.lstrip("_"))))
            stack.enter_context(
                patched(trainer.callback_handler, "on_train_begin", self._on_train_begin)
            )
            yield

    def _if_present(self, asked: Any) -> Any:
        """A script that is told to resume in each later attempt may have nothing to resume from yet."""
        directory = self._trainer.args.output_dir
        if asked is True:
            last = sys.modules["transformers.trainer_utils"].get_last_checkpoint
            return last(directory) if os.path.isdir(directory) else None
        return None if asked and os.path.abspath(asked) in self._run.torn else asked

    def _training_loaders(self) -> list[Any]:
        loader = getattr(self._trainer.callback_handler, "train_dataloader", None)
        return [] if loader is None else [getattr(loader, "base_dataloader", loader)]

    def _bind(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> inspect.BoundArguments:
        """Name a call's arguments as `Trainer` does. A subclass may take them all as `*args`."""
        method = getattr(sys.modules["transformers.trainer"].Trainer, name)
        return bind(method.__get__(self._trainer), args, kwargs)

    # The methods from here to `survey` stand in for the trainer's own, which each is given.

    def _init_training_state(self, original: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start: tuple[int, int] = original(*args, **kwargs)
        chosen, trainer = self._run.resumption, self._trainer
        if chosen is None:
            return start
        given = self._bind("_init_training_state", args, kwargs).arguments
        trainer.state.global_step = chosen.step
        position = chosen.record and chosen.record["position"]
        if chosen.step >= given["max_steps"] or (position and position["is_last"]):
            return given["num_train_epochs"], 0
        if not position:
            return start
        self._epoch, self._taken = position["epoch"], position["taken"]
        if chosen.world_size != self._run.world_size:
            self._epoch, steps = divmod(chosen.step, given["num_update_steps_per_epoch"])
            self._taken = steps * trainer.args.gradient_accumulation_steps
        return self._epoch, self._taken

    def _on_train_begin(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        self._run.survey()
        return control

    def _maybe_log_save_evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._run.count(self._trainer.state.global_step)
        return original(*args, **kwargs)

    def _run_epoch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._bind("_run_epoch", args, kwargs)
        given = call.arguments
        if self._is_seeking:
            # The trainer heeds its position in the epoch only if it resumes from something.
            given["resume_from_checkpoint"] = given["resume_from_checkpoint"] or "a snapshot"
        else:
            is_resumed = given["resume_from_checkpoint"] and given["epoch"] == given.get(
                "epochs_trained"
            )
            self._epoch = given["epoch"]
            self._taken = given["steps_trained_in_current_epoch"] if is_resumed else 0
        with _overridden(
            self._trainer.args, **({"ignore_data_skip": False} if self._is_seeking else {})
        ):
            return original(*call.args, **call.kwargs)

    def _get_resumed_dataloader(
        self, original: Any, dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return dataloader if self._is_seeking else original(dataloader, *args, **kwargs)

    def _load_rng_state(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._run.resumption is None or self._run.resumption.record is None:
            original(*args, **kwargs)

    def _get_batch_samples(
        self, original: Any, epoch_iterator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._iterator = epoch_iterator
        self._run.restore()
        self._is_seeking = False
        self._run.pass_boundary(self._trainer.state.global_step)
        result = original(epoch_iterator, *args, **kwargs)
        self._taken += len(result[0])
        return result

    def _finalize_training(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._iterator = None
        self._run.restore()
        self._run.pass_boundary(self._trainer.state.global_step, is_last=True)
        call = self._bind("_finalize_training", args, kwargs)
        # The trainer's figures of speed count the earlier attempts' steps, and so need their time.
        call.arguments["start_time"] -= self._earlier_s
        return original(*call.args, **call.kwargs)

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.args.save_only_model:
            return original(*args, **kwargs)
        step = trainer.state.global_step
        with self._run.saving(os.path.join(trainer.args.output_dir, f"checkpoint-{step}"), step):
            return original(*args, **kwargs)

    def survey(self) -> tuple[State, Any]:
        trainer, state = self._trainer, State()
        wrapper = _torch.uncompiled(trainer.model_wrapped)
        if not trainer.is_deepspeed_enabled:
            is_ddp = (
                isinstance(wrapper, DistributedDataParallel) and not wrapper.parameters_to_ignore
            )
            model = _torch.uncompiled(trainer.model)
            optimizer = trainer.optimizer
            while type(optimizer).__name__ == "AcceleratedOptimizer":
                optimizer = optimizer.optimizer
            state.add_model(
                model,
                [optimizer],
                is_ddp or self._run.world_size == 1,
                hasattr(model, "peft_config"),
            )
            state.follow(lambda: {"the scheduler": trainer.lr_scheduler})
            state.add("the scaler", trainer.accelerator.scaler)
            state.add_attributes("the model", model)
        state.add_attributes("the trainer", trainer, COUNTERS)
        for number, callback in enumerate(trainer.callback_handler.callbacks):
            # The library's other callbacks hold progress bars and connections.
            if hasattr(callback, "state") or not type(callback).__module__.startswith(
                "transformers."
            ):
                state.add_members(f"{type(callback).__name__} {number}", callback)
        return state, wrapper

    def position(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in vars(self._trainer.state).items()
            if name not in LOCAL_FIELDS
        }
        elapsed_s = self._earlier_s + time.time() - self._started_at
        return {"state": state, "epoch": self._epoch, "taken": self._taken, "elapsed_s": elapsed_s}

    def seek(
        self, position: dict[str, Any], captured: dict[str, Any], world_size: int
    ) -> list[str]:
        vars(self._trainer.state).update(position["state"])
        self._earlier_s = position["elapsed_s"]
        if world_size != self._run.world_size:
            captured = loaders.moved(captured, self._taken)

        def advance() -> None:
            for _ in range(self._taken):
                next(self._iterator, None)

        # Accelerate iterates the loader only when the epoch's first batch is asked for.
        has_begun = self._iterator is not None and self._taken > 0
        return self.loaders.restore(captured, self._taken, advance if has_begun else None)

    def save(self, has_failed: bool) -> None:
        trainer = self._trainer
        # This checkpoint is in addition to the script's own, so it displaces none and is not uploaded.
        with _overridden(
            trainer.args, save_total_limit=None, save_only_model=False, push_to_hub=False
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)

    def inspect(self, entry: Entry) -> str:
        """The first rank writes `trainer_state.json` last, and each other rank its generators."""
        rank, arguments = self._run.rank, self._trainer.args
        if not os.path.isdir(entry.path):
            return resumption.UNSEEN
        own = "rng_state.pth" if entry.world_size == 1 else f"rng_state_{rank}.pth"
        own = os.path.join(entry.path, own)
        if rank < entry.world_size and not (
            zipfile.is_zipfile(own) and os.stat(own).st_mtime_ns >= entry.began_ns
        ):
            return resumption.TORN if entry.record is None else resumption.UNSEEN
        try:
            with open(os.path.join(entry.path, "trainer_state.json"), "rb") as file:
                # Another rank may begin its save after the writer has finished.
                is_new = (
                    not arguments.should_save
                    or os.fstat(file.fileno()).st_mtime_ns >= entry.began_ns
                )
                if is_new and json.load(file)["global_step"] == entry.step:
                    return resumption.WHOLE
        except (OSError, ValueError):
            pass
        return (
            resumption.TORN if arguments.should_save and entry.record is None else resumption.UNSEEN
        )


@contextlib.contextmanager
def _overridden(target: object, **values: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
