"""Hugging Face's Trainer, PEFT and TRL with no edit for remuster."""

import importlib.util
import json
import os

import pytest
from framework_rig import Script, kills
from training_rig import install

# With three ranks, the order of DDP's sums shows. An epoch has 12 steps.
RANKS = ("--nproc-per-node", 3)
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


@pytest.fixture
def script(site):
    return Script(site, "trainer")


def test_it_ends_with_the_same_bits_and_history_after_kills_and_a_lost_node(script, unprotected):
    faults = kills(("end", 2), ("evaluation", 7), ("update", 13), ("save", 20))
    flags = ("--local-nodes", 3, "--spares", 1, "--max-restarts", 9)
    job = script.start(*flags, faults=[*faults, ["end", 26, 0, "wait"]], noise=True)
    script.pause_at(4)
    script.site.inject("node-loss", "--node", "n0")
    assert "checkpoint-20, which was not written to its end" in job.wait().stderr
    assert script.results() == unprotected("trainer", 3, noise=True)
    assert script.origins() == ["memory"] * 4 + ["replica"]
    assert (script.site.incidents("inexact"), script.redone_max() <= 2) == ([[]] * 5, True)
    assert sorted(os.listdir(script.site / "out")) == ["checkpoint-20", "checkpoint-30"]


def test_without_its_snapshot_it_passes_over_a_torn_checkpoint_for_the_one_before(
    script, unprotected
):
    job = script.start(*RANKS, faults=[["save", 20, 1, "wait"]], noise=True)
    script.pause_at(0)
    script.lose_agents()
    job.wait()
    assert script.results() == unprotected("trainer", 3, noise=True)
    assert (script.origins(), script.first_steps()) == (["checkpoint"], [1, 11])


def test_each_stage_of_peft_gets_its_own_state_with_workers_that_persist(script, unprotected):
    options = {"stages": 2, "lora": True, "samples": 48, "arguments": {**WORKERS, "max_steps": 25}}
    script.run(faults=[["end", step, 0, "SIGKILL"] for step in (15, 101, 114)], **options)
    assert script.results() == unprotected("trainer", 1, **options)
    assert script.site.incidents("inexact") == [[]] * 3
    assert (
        max(line["step"] for line in script.lines() if line["attempt"] == 3 and line["step"] < 115)
        == 114
    )
    assert min(line["step"] for line in script.lines() if line["attempt"] == 3) >= 113


def test_an_average_that_a_callback_begins_late_is_restored_and_a_finished_call_is_not_redone(
    script, unprotected
):
    script.run(
        faults=[["end", 14, 0, "SIGKILL"], ["return", 0, 0, "SIGKILL"]], average=True, snapshots=4
    )
    assert (script.results(), script.first_steps()) == (
        unprotected("trainer", 1, average=True),
        [1, 13],
    )
    assert script.site.incidents("inexact") == [[]] * 2


def test_workers_that_cannot_be_put_back_are_said_to_be_inexact(script):
    script.run(faults=kills(("end", 16)), noise=True, samples=48, arguments=WORKERS)
    (note,) = script.site.incident()["inexact"]
    assert "the data loader is back at its batch, but gives other values" in note


def test_a_job_whose_budget_is_spent_leaves_a_checkpoint_that_the_script_resumes_from(script):
    job = script.run("--max-restarts", 0, faults=kills(("end", 18)), code=1, snapshots=5)
    assert "saved a checkpoint at step 15" in job.stderr
    assert script.site.incident()["steps_lost"] == 2
    (script.site / "steps.log").unlink()
    script.run(resume=True)
    assert script.first_steps() == [16]


def test_one_line_attaches_it_under_torchrun(script, unprotected):
    install(script.site)
    options = json.dumps({"attach": True, "noise": True, "faults": kills(("end", 24))})
    flags = ("--standalone", "--max-restarts", 1, "--monitor-interval", 0.1)
    assert script.site.call(*flags, script.path, options, program="torchrun").returncode == 0
    assert (script.first_steps(), script.results()) == (
        [1, 21],
        unprotected("trainer", 1, noise=True),
    )


SFT = """
import datasets, tokenizers, torch, transformers, trl
transformers.set_seed(0)
words = {word: number for number, word in enumerate(["end", *"abcdefg"])}
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", pad_token="end")
texts = datasets.Dataset.from_dict({"text": [" ".join("abcdefg"[n % 7:] + "abc"[n % 3]) for n in range(40)]})
class Fault(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        (ATTEMPT, state.global_step, args.output_dir) == (0, 7, "hit") and die()
def train(name):
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    config = trl.SFTConfig(name, max_steps=12, logging_steps=5, use_cpu=True, bf16=False, report_to=[])
    trainer = trl.SFTTrainer(model, config, train_dataset=texts, processing_class=tokenizer, callbacks=[Fault()])
    trainer.train()
    return [weight.tolist() for weight in model.parameters()], trainer.state.log_history[:-1]
hit = train("hit")
if sys.argv[1:]:
    sys.modules["transformers"].__version__ = sys.argv[1]
assert hit == train("spared")
"""


def test_trl_ends_as_a_call_does_that_an_unknown_version_has_left_alone(site):
    job = site.run("--snapshots", 1, site.script(SFT), "6.0.0")
    assert site.incident()["restored_from"] == "memory"
    assert "Trainer runs without snapshots, since transformers 6.0.0 is not a version" in job.stderr


FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": "GPT2Block"}}
AUTOMATIC = [
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
]
DEEPSPEED = {"deepspeed": {**dict.fromkeys(AUTOMATIC, "auto"), "zero_optimization": {"stage": 2}}}


@pytest.mark.parametrize(
    ("arguments", "origin"),
    [(FSDP, "memory"), (DEEPSPEED, "checkpoint")],
    ids=["fsdp", "deepspeed"],
)
def test_a_sharded_model_ends_with_the_same_bits(script, unprotected, arguments, origin):
    if arguments is DEEPSPEED and not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed, since it compiles its kernels when it first runs")
    options = {"as_on_gpus": True, "arguments": {**arguments, "max_steps": 14}}
    script.run("--nproc-per-node", 2, faults=kills(("end", 12)), **options)
    assert (script.results(), script.origins()) == (unprotected("trainer", 2, **options), [origin])
