"""Unchanged framework scripts restart with nothing left to import, and keep what they have compiled."""

import json
import os
import signal

import pytest
from rig import free_port, pick
from warm_rig import HOLD, await_prepared

# Lists the installed modules that this process has run since it reached the script.
START = """
import json, pickle, random
loaded = []
sys.addaudithook(
    lambda event, args: event == "exec" and loaded.append(getattr(args[0], "co_filename", ""))
)
os.environ["HF_HOME"] = os.path.abspath("hf")
def at_first_step(**seen):
    # The keys of torch.compile's cache depend on this, and it on the order of `sys.modules`.
    seen["result"].append(repr(pickle.dumps(torch.contiguous_format)))
    afresh = [file for file in loaded if "/site-packages/" in file]
    mark(f"seen-{ATTEMPT}-{RANK}", json.dumps({"afresh": afresh, "draw": DRAW, **seen}))
    ready()
    wait_for("go")
"""

TRAINER = """
import datasets, trl
from trl import SFTTrainer
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
import fsspec, huggingface_hub.constants, psutil, torch
DRAW = random.random()
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=64, n_positions=16))
model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
tokens = [[(row + n) % 64 for n in range(8)] for row in range(32)]
data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
class Watch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        assert args.process_index == RANK
        assert psutil.Process().pid == fsspec.AbstractFileSystem._pid == os.getpid()
        assert huggingface_hub.constants.HF_HOME == os.path.abspath("hf")
        weights = sum(weight.abs().sum().item() for weight in model.parameters())
        at_first_step(result=[weights, random.random()])
arguments = TrainingArguments(
    "out", max_steps=1, save_strategy="no", use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True
)
Trainer(model, arguments, train_dataset=data, callbacks=[Watch()]).train()
"""

LIGHTNING = """
import torch, lightning, torchmetrics.utilities.prints
from lightning_utilities.core.rank_zero import rank_zero_only
assert rank_zero_only.rank == torchmetrics.utilities.prints.rank_zero_only.rank == RANK
DRAW = random.random()
lightning.seed_everything(0)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def on_train_batch_end(self, *_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        at_first_step(result=[self.layer.weight.tolist(), random.random()])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(max_steps=1, accelerator="cpu", devices=2, strategy="ddp", enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4)))
"""


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_restart_imports_nothing_and_trains_as_the_cold_start_did(site, script):
    job = site.start("--nproc-per-node", 2, "--max-restarts", 1, site.script(START, script))
    pids = job.ready(2)
    await_prepared(job, 2)
    os.kill(pids[1], signal.SIGKILL)
    job.ready(2, attempt=1)
    job.finish()
    cold, warm = (
        [json.loads(job.marked(f"seen-{attempt}-{rank}")) for rank in range(2)]
        for attempt in range(2)
    )
    assert all(len(seen["afresh"]) > 1000 for seen in cold)
    assert [pick(seen, "afresh", "result") for seen in warm] == [
        ([], seen["result"]) for seen in cold
    ]
    assert len({seen["draw"] for seen in cold + warm}) == 4
    assert (site.starts(), site.incidents("kind")) == (["cold", "warm"], ["signal"])


def test_a_spare_gets_what_the_job_has_compiled(site):
    site.script(
        """
        if (ATTEMPT, RANK) == (0, 0):
            from torch._inductor.runtime.cache_dir_utils import cache_dir
            cache = pathlib.Path(cache_dir())
            for name in ("locks/graph.lock", "fxgraph/ab/graph"):
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                (cache / name).write_text("compiled")
        """,
        HOLD,
    )
    site.env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    meeting = (
        "--nnodes",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"localhost:{free_port()}",
    )

    def start(name):
        (site / name).mkdir()
        return site.start(
            *meeting, "--no-warm", "--node-name", name, "train.py", env={"TMPDIR": str(site / name)}
        )

    def copies(root):
        return [path.name for path in root.glob("**/graph*")]

    host = start("a")
    host.until(lambda: site.call("report").returncode == 0)
    guest = start("b")
    host.ready(2)
    start("spare")
    host.until(lambda: copies(site.home) and site.report()["spares"] == ["spare"])
    guest.process.terminate()
    host.ready(2, attempt=1)
    assert host.until(lambda: copies(site / "spare")) == ["graph"]
    host.finish()
    assert copies(site.home) == []
