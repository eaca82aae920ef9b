"""Lightning's Trainer and Fabric end with the weights of their own DDP strategies."""

import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from support.jobs import assert_same
from support.ranks import on_ranks, run_on, run_script
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, TensorDataset

import zcompile
from zcompile.errors import CheckpointError
from zcompile.integrations.lightning import ZCompileFabricStrategy, ZCompileStrategy
from zcompile.tensor.subclass import ShardedTensor

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Started(LightningEnvironment):
    """The test's ranks, which are running already."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 11), nn.Linear(11, 7)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def network(blocks=True):
    return nn.Sequential(nn.Linear(5, 7), *(Block() for _ in range(2 * blocks)), nn.Linear(7, 1))


def optimizing(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


def loader():
    """However many ranks there are, they take the same 6 samples in a step."""
    x = torch.randn(24, 5, generator=torch.Generator().manual_seed(1))
    data = TensorDataset(x, x.sum(1, keepdim=True).sin())
    return DataLoader(
        data, 6 // dist.get_world_size(), sampler=torch.utils.data.DistributedSampler(data, shuffle=False)
    )


class Module(lightning.LightningModule):
    def __init__(self, blocks=True, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = None

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(self.hparams.seed)
            self.net = network(self.hparams.blocks)
            self.built_as = type(self.net[0].weight)

    def training_step(self, batch, number):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, number):
        self.log("error", (self.net(batch[0]) - batch[1]).abs().mean(), sync_dist=True)

    def predict_step(self, batch, number):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer, scheduler = optimizing(self)
        return [optimizer], [scheduler]


def trainer_for(strategy, epochs=2, **changes):
    warnings.filterwarnings("ignore", ".*(does not have many workers|exists and is not empty|LeafSpec)")
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "enable_checkpointing": "callbacks" in changes}
    return lightning.Trainer(
        strategy=strategy, devices=dist.get_world_size(), plugins=[Started()], max_epochs=epochs,
        **QUIET | settings | changes,
    )  # fmt: skip


def assert_close(actual, expected, limit=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    ("options", "precision", "blocks"),
    [
        ({"compiler": "aot_eager"}, "32-true", True),
        ({"compiler": "aot_eager", "stage": 2}, "32-true", False),
        ({"compiler": None, "memory_budget": "min"}, "bf16-mixed", True),
        ({"compiler": None}, "64-true", True),
    ],
)
@on_ranks(3)
def test_the_trainer_fits_validates_and_predicts(options, precision, blocks):
    results = []
    counters.clear()
    for strategy in ("ddp", ZCompileStrategy(**options)):
        trainer, module = trainer_for(strategy, precision=precision), Module(blocks)
        trainer.fit(module, loader(), loader())
        scores = trainer.validate(module, loader(), verbose=False)
        results.append((zcompile.full_state_dict(module), scores, trainer.predict(module, loader())))
    assert module.built_as is ShardedTensor and bool(counters["stats"]["unique_graphs"]) is bool(options["compiler"])
    assert_close(results[1][0], results[0][0], 1e-5)
    assert_close(results[1][1:], results[0][1:], 1e-5)


def fit_and_save(folder):
    whole = Module()
    trainer_for("ddp", 4).fit(whole, loader())
    torch.save(whole.state_dict(), folder / f"expected{dist.get_rank()}.pt")
    trainer_for("ddp", 1, callbacks=[ModelCheckpoint(folder, save_last=True, save_top_k=0)]).fit(Module(), loader())
    assert (folder / "last.ckpt").is_file()

    saver, module = ModelCheckpoint(folder, "{epoch}", "error", save_last=True), Module(seed=1)
    trainer = trainer_for(ZCompileStrategy(compiler=None), 3, callbacks=[saver])
    trainer.fit(module, loader(), loader(), ckpt_path=folder / "last.ckpt")
    kept = sorted(folder.glob("*.ckpt"))
    assert len([path for path in kept if path.name.startswith("epoch")]) == 1 and Path(saver.best_model_path).is_dir()
    trainer.save_checkpoint(folder / "last.ckpt")
    trainer.save_checkpoint(folder / "weights", weights_only=True)
    plain = nn.ModuleDict({"net": network()})
    zcompile.load_checkpoint(folder / "weights", plain)
    assert_same(plain.state_dict(), zcompile.full_state_dict(module))
    assert trainer.validate(module, loader(), "best", verbose=False)[0]["error"] == pytest.approx(
        saver.best_model_score
    )
    with pytest.raises(CheckpointError, match="cannot see what rank 1 wrote"):  # Each process has its own memory.
        trainer.save_checkpoint("memory://bucket/model.ckpt")


def resume(folder):
    trainer, module = trainer_for(ZCompileStrategy(compiler=None), 4), Module(seed=2)
    trainer.fit(module, loader(), ckpt_path=folder / "last.ckpt")
    assert trainer.global_step == 8
    assert_close(zcompile.full_state_dict(module), torch.load(folder / "expected0.pt"))


def test_the_trainer_resumes_from_ddps_file_and_then_on_other_ranks(tmp_path):
    run_on(2, fit_and_save, folder=tmp_path)
    run_on(3, resume, folder=tmp_path)


def with_fabric(strategy, steps, precision="32-true", seed=0, load=None, save=None):
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=dist.get_world_size(), precision=precision, plugins=[Started()]
    )
    fabric.launch()
    torch.manual_seed(seed)
    with fabric.init_module():
        model, teacher = network(), network(blocks=False).requires_grad_(strategy == "ddp")
    optimizer, scheduler = optimizing(model)
    (model, optimizer), teacher = fabric.setup(model, optimizer), fabric.setup_module(teacher)
    state = {"model": model, "teacher": teacher, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if load:
        assert fabric.load(load, state) == {"note": "kept"}
    batches = list(fabric.setup_dataloaders(loader())) * 4
    while state["step"] < steps:
        for last in (False, True):
            x, y = batches[2 * state["step"] + last]
            with torch.no_grad():
                y = y + teacher(x)
            with fabric.no_backward_sync(model, enabled=not last):
                fabric.backward(nn.functional.mse_loss(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
    if save:
        fabric.save(save / "all", state | {"note": "kept"})
        fabric.save(save / "biases", {"model": model}, filter={"model": lambda key, _: "bias" in key})
        with pytest.raises(KeyError, match="has no 'epoch'"):
            fabric.load(save / "all", state | {"epoch": 0})
    return zcompile.full_state_dict(model.module)


@pytest.mark.parametrize(("compiler", "precision"), [("aot_eager", "32-true"), (None, "bf16-mixed")])
@on_ranks(3)
def test_fabric_trains(compiler, precision):
    ours = with_fabric(ZCompileFabricStrategy(compiler=compiler), 4, precision)
    assert_close(ours, with_fabric("ddp", 4, precision), 1e-5)


@on_ranks(2)
def test_an_empty_model_keeps_its_buffers_and_may_be_filled_before_setup():
    strategy = ZCompileFabricStrategy(compiler=None)
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2, plugins=[Started()])
    fabric.launch()
    plain = network()
    with fabric.init_module(empty_init=True):
        model = network()
        model.register_buffer("angles", torch.arange(3.0), persistent=False)
    assert type(model[0].weight) is ShardedTensor
    model.load_state_dict(plain.state_dict())
    assert_close(fabric.setup(model)(torch.ones(5)), plain(torch.ones(5)))
    assert model.angles.tolist() == [0, 1, 2]


def fabric_saves(folder):
    saved = with_fabric(ZCompileFabricStrategy(compiler=None), 2, save=folder)
    assert_same(torch.load(folder / "biases")["model"], {key: saved[key] for key in saved if "bias" in key})


def fabric_resumes(folder):
    assert_close(
        with_fabric(ZCompileFabricStrategy(compiler=None), 4, seed=1, load=folder / "all"), with_fabric("ddp", 4)
    )


def test_fabric_resumes_on_other_ranks(tmp_path):
    run_on(2, fabric_saves, folder=tmp_path)
    run_on(3, fabric_resumes, folder=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"param_dtype": "bf16"}, "precision="), ({"sequence_parallel": 2}, "own batch"), ({"stag": 2}, "stage")],
)
def test_options_are_checked_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        ZCompileStrategy(**options)


@pytest.mark.rotated(4)
def test_lightning_starts_the_ranks_itself(tmp_path):
    done = run_script(__file__, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("checkpoints/*.ckpt/checkpoint-*"))


if __name__ == "__main__":
    Module.train_dataloader = lambda _: loader()
    lightning.Trainer(strategy=ZCompileStrategy(compiler=None), devices=2, max_epochs=1, **QUIET).fit(Module())
