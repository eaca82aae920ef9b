"""Lightning's checkpoint hooks and callbacks see and change what they would under DDP."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy
from support.jobs import assert_same
from support.ranks import on_ranks
from test_lightning import Module, assert_close, loader, network, trainer_for
from torch import nn

import zcompile
from zcompile.checkpoint.saving import save_checkpoint
from zcompile.integrations.lightning import ZCompileStrategy

BIAS = "net.0.bias"


def strategy(name, compiler=None):
    return name if name == "ddp" else ZCompileStrategy(compiler=compiler)


def rename(old, new):
    def hook(checkpoint):
        checkpoint["state_dict"] = {key.replace(old, new): value for key, value in checkpoint["state_dict"].items()}

    return hook


def halve_moments(checkpoint):
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state["exp_avg"] = state["exp_avg"] / 2


def put_ones(checkpoint):
    checkpoint["state_dict"][BIAS] = torch.ones(7)


def remove_bias(checkpoint):
    del checkpoint["state_dict"][BIAS]


def unchanged(checkpoint):
    pass


HOOKS = {
    "a new value": (put_ones, unchanged),
    "on the first rank only": (lambda saved: dist.get_rank() or put_ones(saved), unchanged),
    "an entry of the first rank's": (
        lambda saved: dist.get_rank() or saved.update(factor=2),
        lambda loaded: loaded["state_dict"][BIAS].mul_(loaded["factor"]),
    ),
    "a key that is not saved": (remove_bias, unchanged),
    "a key that is not loaded": (unchanged, remove_bias),
    "other keys in the file": (rename("net.", "old."), rename("old.", "net.")),
    "all values mapped": (
        lambda saved: saved.update(state_dict={k: v.half() for k, v in saved["state_dict"].items()}),
        unchanged,
    ),
    "an edit in place": (unchanged, lambda loaded: loaded["state_dict"][BIAS].mul_(3)),
    "saved moments": (halve_moments, unchanged),
    "loaded moments": (unchanged, halve_moments),
    "a learning rate": (unchanged, lambda loaded: loaded["optimizer_states"][0]["param_groups"][0].update(lr=0.1)),
    "no optimizer state": (unchanged, lambda loaded: loaded.update(optimizer_states=[])),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", HOOKS)
@on_ranks(3)
def test_a_resumed_run_is_ddps(case, tmp_path):
    results = []
    for name in ("ddp", "ours"):
        first, second = Module(), Module(seed=1)
        first.on_save_checkpoint, second.on_load_checkpoint = HOOKS[case]
        second.strict_loading = "not" not in case
        (trainer := trainer_for(strategy(name), 1)).fit(first, loader())
        trainer.save_checkpoint(tmp_path / name)
        trainer_for(strategy(name)).fit(second, loader(), ckpt_path=tmp_path / name)
        results.append(zcompile.full_state_dict(second))
    assert_close(results[1], results[0], 1e-3 if "mapped" in case else 1e-5)


@on_ranks(2)
def test_state_follows_the_names_of_parameters_that_come_in_another_order(tmp_path):
    class Reversed(Module):
        def parameters(self, recurse=True):
            return reversed(list(super().parameters(recurse)))

    (trainer := trainer_for(strategy("ours"), 1)).fit(Module(), loader())
    trainer.save_checkpoint(tmp_path / "first")
    for module in (modules := [Module(), Reversed()]):
        trainer_for(strategy("ours")).fit(module, loader(), ckpt_path=tmp_path / "first")
    assert_close(*map(zcompile.full_state_dict, modules))


class Built(Module):
    """Callbacks that copy or freeze layers need them to exist from the start."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.configure_model()
        self.net[1].down.weight = self.net[2].down.weight

    @property
    def backbone(self):
        return self.net[:2]

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], 0.02, eps=1e-3)


CALLBACKS = {
    "averaging": lambda: callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7)),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", None, ["bias"], amount=0.2),
}


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("kind", CALLBACKS)
@pytest.mark.filterwarnings("ignore")
@on_ranks(3)
def test_a_plain_model_loads_the_weights_that_a_callback_has_saved(kind, compiler, tmp_path):
    for name in ("ddp", "ours"):
        saver = callbacks.ModelCheckpoint(tmp_path / name, save_last=True, save_top_k=0)
        trainer_for(strategy(name, compiler), 3, callbacks=[CALLBACKS[kind](), saver]).fit(Built(), loader())
    zcompile.load_checkpoint(tmp_path / "ours/last.ckpt", plain := Built(1))
    assert_close(plain.state_dict(), torch.load(tmp_path / "ddp/last.ckpt")["state_dict"])


class ThawedDDP(DDPStrategy):
    """The stock one never averages the gradients of layers that were frozen when it was made, so its ranks drift."""

    def _setup_model(self, model):
        frozen = nn.ParameterList(param for param in model.parameters() if not param.requires_grad).requires_grad_()
        wrapper = super()._setup_model(model)
        frozen.requires_grad_(False)
        return wrapper


@pytest.mark.parametrize("make", ["averaging", "unfreezing"])
@on_ranks(2)
def test_a_run_resumes_with_a_callbacks_state(make, tmp_path):
    def fit(name, epochs, **given):
        callback = CALLBACKS[make]() if make in CALLBACKS else callbacks.BackboneFinetuning(1)
        chosen = ThawedDDP(find_unused_parameters=True) if name == "ddp" else strategy(name)
        trainer, module = (
            trainer_for(chosen, epochs, callbacks=[callback, callbacks.ModelCheckpoint(tmp_path / name)]),
            Built(epochs),
        )
        trainer.fit(module, loader(), **given)
        return zcompile.full_state_dict(module), trainer.checkpoint_callback.best_model_path

    assert_close(*(fit(name, 4, ckpt_path=fit(name, 2)[1])[0] for name in ("ours", "ddp")))


@on_ranks(2)
def test_a_checkpoint_that_has_the_hooks_changes_beside_the_weights_loads_with_them(tmp_path):
    """Version 0.2 wrote them so."""
    (trainer := trainer_for(strategy("ours"), 1)).fit(module := Module(), loader())
    trainer.save_checkpoint(tmp_path / "new")
    extra = zcompile.load_checkpoint(tmp_path / "new", nn.ModuleDict({"net": network()}))
    save_checkpoint(tmp_path / "old", module, trainer.optimizers, extra | {"state_dict": {BIAS: torch.ones(7)}})
    expected = zcompile.full_state_dict(module) | {BIAS: torch.ones(7)}
    trainer.validate(other := Module(seed=1), loader(), tmp_path / "old", verbose=False)
    assert_same(zcompile.full_state_dict(other), expected)
