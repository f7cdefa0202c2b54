"""Scripts in a framework's loop, to which remuster is not attached."""

import os
import signal

import pytest
from rig import pick

pytestmark = pytest.mark.usefixtures("preloading", "without_snapshots")

# At step 25 of 40 it does what its first argument says, once. It resumes if it is given a second.
TRAINER = """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
class Fault(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        mark(f"step-{ATTEMPT}", state.global_step)
        if (ATTEMPT, state.global_step) == (0, 25):
            os.kill(os.getpid(), int(sys.argv[1]))
arguments = transformers.TrainingArguments(
    "out", max_steps=40, save_steps=10, save_total_limit=1, use_cpu=True, report_to=[],
    disable_tqdm=True, enable_jit_checkpoint=True,
)
data = [{"x": torch.ones(4)}] * 80
trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=[Fault()])
trainer.add_callback(type("Pace", (transformers.TrainerCallback,), {
    "on_step_begin": lambda _, args, state, *__, **___: time.sleep(
        1 if not ATTEMPT and state.global_step >= 25 else 0
    )
})())
trainer.train(resume_from_checkpoint=bool(sys.argv[2:]))
"""

LIGHTNING = """
import torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        mark(f"step-{ATTEMPT}", self.global_step + 1)
        if (ATTEMPT, self.global_step) == (0, 25):
            os.kill(os.getpid(), int(sys.argv[1]))
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
saver = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=10, save_last=True)
trainer = lightning.Trainer(max_steps=40, callbacks=[saver], logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(80, 4)), ckpt_path="last" if sys.argv[2:] else None)
"""

SCRIPTS = {"trainer": TRAINER, "lightning": LIGHTNING}


@pytest.mark.parametrize(
    ("name", "kept"),
    [("trainer", ["checkpoint-20"]), ("lightning", ["epoch=0-step=20.ckpt", "last.ckpt"])],
)
def test_a_plain_script_keeps_its_checkpoints_after_a_kill(site, name, kept):
    job = site.run(site.script(SCRIPTS[name]), int(signal.SIGKILL), code=1)
    assert f"without reading its checkpoint {site / 'out'}/" in job.stderr
    # Trainer makes a checkpoint's directory before it writes there.
    assert sorted(set(os.listdir(site / "out")) - {"checkpoint-10"}) == kept


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_that_exits_0_on_sigterm_goes_on_to_its_last_step(site, name):
    site.run("--restart-args", "resume", site.script(SCRIPTS[name]), int(signal.SIGTERM))
    assert int((site / "step-0").read_text()) < 40 == int((site / "step-1").read_text())
    assert pick(site.incident(), "kind", "charged") == ("preempted", False)
    assert site.report()["attempt_history"][1]["resumed"]
