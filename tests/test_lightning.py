"""Lightning with no edit for remuster."""

import signal

import pytest
from framework_rig import Script, kills

# Its worker draws random numbers, so only loading the epoch again puts it back.
NOISY = {"noise": True, "loader": {"num_workers": 1}}
RANKS = ("--nproc-per-node", 2)


@pytest.fixture
def lightning(site):
    return Script(site, "lightning")


def test_it_ends_with_the_same_bits_and_metrics_after_kills_and_a_notice(lightning, unprotected):
    faults = kills(("end", 5), ("save", 10), ("evaluation", 14), ("update", 19))
    lightning.run(*RANKS, "--max-restarts", 9, faults=[*faults, ["end", 24, 1, "SIGTERM"]], **NOISY)
    assert lightning.results() == unprotected("lightning", 2, **NOISY)
    assert lightning.site.incidents("restored_from", "inexact") == [("memory", [])] * 5
    assert lightning.redone_max() <= 2
    assert not (lightning.site / "_remuster").exists()


def test_without_its_snapshot_it_goes_on_exactly_from_its_checkpoint(lightning, unprotected):
    job = lightning.start("--local-nodes", 2, faults=[["end", 24, 0, "wait"]], **NOISY)
    lightning.pause_at(0)
    lightning.lose_agents()
    job.wait()
    assert lightning.results() == unprotected("lightning", 2, **NOISY)
    assert (lightning.origins()[-1], lightning.first_steps()[-1]) == ("checkpoint", 21)


def test_a_snapshot_that_keeps_failing_is_given_up_for_the_checkpoint(lightning):
    lightning.run(faults=[["end", 24, 0, "raise"]] * 3)
    assert (lightning.origins()[-1], lightning.first_steps()[-1]) == ("checkpoint", 21)


def test_on_sigterm_it_saves_what_its_own_resumption_finds(lightning):
    options = {"directory": "saved", "resume": "last", "pause": 0.1}
    job = lightning.start(*RANKS, arguments={"max_steps": 900}, **options)
    job.until(lightning.lines)
    job.process.send_signal(signal.SIGTERM)
    job.wait(143)
    last = lightning.lines()[-1]["step"]
    assert f"saved a checkpoint at step {last}" in job.stderr
    (lightning.site / "steps.log").unlink()
    lightning.run(*RANKS, arguments={"max_steps": last + 2}, **options)
    assert lightning.lines()[-1]["step"] == last + 2
    assert min(line["step"] for line in lightning.lines()) >= last


FOLDS = """
import os, signal, lightning, torch
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self, fold):
        super().__init__()
        self.fold, self.layer = fold, torch.nn.Linear(2, 1)
        self.sums = torch.zeros(100_000)

    def training_step(self, batch, _):
        if (self.fold, self.global_step) == (1, 1) and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.fold, self.global_step) == (2, 6) and not os.path.exists("killed again"):
            open("killed again", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        self.sums += self.fold + 1
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

class Trainer(lightning.Trainer):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)

for fold in range(3):
    if not os.path.exists(f"done-{fold}"):
        model = Model(fold)
        trainer = Trainer(max_epochs=1, devices=1, logger=False, enable_progress_bar=False)
        trainer.fit(model, DataLoader(torch.ones(8, 2)))
        print("fold", fold, "has", int(model.sums[-1]))
        open(f"done-{fold}", "w").close()
"""


def test_a_script_that_skips_its_finished_folds_gives_each_its_own_state(lightning):
    site = lightning.site
    job = site.run("--snapshots", 1, site.script(FOLDS))
    for fold in range(3):
        assert f"fold {fold} has {8 * (fold + 1)}\n" in job.stdout
    assert site.incidents("restored_from")[-1] == "memory"


RESHAPING = """
import lightning, torch
from lightning.pytorch import callbacks

def once(name):
    if not os.path.exists(name):
        mark(name)
        die()

class Model(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.backbone, self.head, self.faults = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), faults

    def training_step(self, batch):
        return self.head(self.backbone(batch)).square().mean()

    def on_train_batch_end(self, *_):
        self.global_step in self.faults and once(f"{self.faults}-{self.global_step}")

    def on_train_end(self):
        self.faults and once(f"{self.faults}-end")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.03)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)]

def train(faults):
    lightning.seed_everything(0)
    if sys.argv[1] == "averaging":
        callback = callbacks.StochasticWeightAveraging(0.01, 3, annealing_epochs=2, device=None)
    else:
        callback = callbacks.BackboneFinetuning(2, should_align=False)
    model = Model(faults)
    trainer = lightning.Trainer(max_epochs=7, callbacks=[callback], enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 2), 2, shuffle=True))
    return [weight.tolist() for weight in model.parameters()]

assert train((10, 13, 18)) == train(())
"""


@pytest.mark.parametrize("callback", ["averaging", "finetuning"])
def test_callbacks_that_change_the_optimization_end_with_the_same_bits(lightning, callback):
    site = lightning.site
    site.run("--snapshots", 1, "--max-restarts", 4, site.script(RESHAPING), callback)
    assert site.incidents("kind", "inexact") == [("signal", [])] * 4
