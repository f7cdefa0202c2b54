"""Hugging Face's Trainer with dropout, shuffling, accumulation, a scheduler, evaluation and a stateful callback."""

import copy

import torch
from accelerate import DistributedType, PartialState
from common import LENGTH, OPTIONS, VOCABULARY, Tokens, digest, finish_step, happen, report
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class Watcher(TrainerCallback):
    def __init__(self, stage):
        self.stage = stage
        self.steps, self.epochs, self.average = 0, [], None

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.global_step)

    def on_pre_optimizer_step(self, args, state, control, **_):
        happen("update", 100 * self.stage + state.global_step + 1)

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        if OPTIONS.get("average"):
            self.average = self.average or copy.deepcopy(model)
            for own, weight in zip(self.average.parameters(), model.parameters(), strict=True):
                own.data.lerp_(weight.data, 0.1)
        finish_step(100 * self.stage + state.global_step)
        happen("end", 100 * self.stage + state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        happen("evaluation", 100 * self.stage + state.global_step)


class Interruptible(Trainer):
    def _save_rng_state(self, directory):
        happen("save", self.state.global_step)
        super()._save_rng_state(directory)


def train(stage):
    set_seed(stage)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    if OPTIONS.get("lora"):
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        )
    defaults = {
        "output_dir": "out",
        "max_steps": 30,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "warmup_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 7,
        "logging_steps": 4,
        "save_steps": 10,
        "save_total_limit": 2,
    }
    arguments = TrainingArguments(
        **{**defaults, **OPTIONS.get("arguments", {})},
        use_cpu=not OPTIONS.get("as_on_gpus"),
        report_to=[],
        disable_tqdm=True,
    )
    watcher = Watcher(stage)
    data = Tokens(OPTIONS.get("samples", 140), stage, OPTIONS.get("noise", False))
    trainer = Interruptible(
        model, arguments, train_dataset=data, eval_dataset=Tokens(12, 9), callbacks=[watcher]
    )
    output = trainer.train(resume_from_checkpoint=OPTIONS.get("resume"))
    losses = [line.get("loss", line.get("eval_loss")) for line in trainer.state.log_history]
    happen("return", 100 * stage)
    digests = [digest(each) for each in (model, watcher.average) if each]
    return [digests, output.training_loss, losses, watcher.steps, watcher.epochs]


if OPTIONS.get("as_on_gpus"):
    # Accelerate offers FSDP and DeepSpeed only on GPUs, although both can run on CPUs.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
if OPTIONS.get("attach"):
    import remuster

    remuster.attach()
report([train(stage) for stage in range(OPTIONS.get("stages", 1))])
