"""Every snippet in the README and the docs, and every link between them."""

import contextlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import bitsandbytes
import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import trl
from datasets import Dataset
from support.models import llama
from support.ranks import TESTS, on_ranks, run_on
from support.trainers import arguments, assert_alike, forget_accelerate, launched, texts, tokenizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zcompile
from zcompile import cli, compat

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PRETRAINED = "openai-community/gpt2"  # a folder of that name stands in for it


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class FeedForwardMLP(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([FeedForwardMLP()])

    def forward(self, x):
        return self.layers[0](x)


class Lit(Net, lightning.LightningModule):
    def training_step(self, batch):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _files():
    """What the snippets read."""
    if dist.get_rank() == 0:
        Path("ds_config.json").write_text('{"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Adam"}}')
        llama(num_hidden_layers=1).save_pretrained(PRETRAINED)
        tokenizer().save_pretrained(PRETRAINED)
    dist.barrier()


def _context(page, source):
    """The names that a snippet takes for granted."""
    torch.manual_seed(0)
    model = llama(num_hidden_layers=1) if page in ("huggingface.md", "sequences.md") else Net()
    if re.search(r"no_sync\(model|OutOfMemory|_checkpoint\(|export\(model, .out|dcp", source):
        zcompile.shard(model)
    names = {"torch": torch, "nn": nn, "zcompile": zcompile, "dcp": dcp, "peft": peft, "trl": trl, "model": model}
    names |= {"optimizer": torch.optim.AdamW(model.parameters()), "batches": torch.ones(2, 3, 4), "device_type": "cpu"}
    names |= {"data": [(torch.ones(4), torch.ones(4))] * 8, "hosts": 2, "gpus_per_host": 2, "on_cpu": True}
    names |= {"init_device_mesh": dist.init_device_mesh, "parallelize_module": parallelize_module}
    names |= {"plan": {"layers.0.0": ColwiseParallel(), "layers.0.2": RowwiseParallel()}}
    if page == "huggingface.md":
        forget_accelerate()
        rows = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * 8
        names |= {"dataset": rows, "loader": torch.utils.data.DataLoader(rows, 2), "tokenizer": tokenizer()}
        names |= {"args": arguments("run", max_steps=1), "sft_args": arguments("run", trl.SFTConfig, max_steps=1)}
        names |= {"texts": Dataset.from_dict({"text": texts(8, 0)})}
    if page == "lightning.md":
        names |= {"lightning": lightning, "loader": torch.utils.data.DataLoader(torch.ones(8, 4), 2)}
        names |= {"model": Lit()} if "Trainer" in source else {}
    if page == "finetuning.md":
        names |= {"transformers": transformers, "bitsandbytes": bitsandbytes, "engine": mock.Mock()}
    if "fsdp2-checkpoint" in source:
        theirs = fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        state = get_state_dict(theirs, torch.optim.AdamW(theirs.parameters()))
        dcp.save(dict(zip(["model", "optimizer"], state)), checkpoint_id="fsdp2-checkpoint")
        names["expected"] = {key: value.full_tensor() for key, value in state[0].items()}
    return names


@contextlib.contextmanager
def _as_a_user(folder):
    """Compiling has tests of its own."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        with (
            launched(),
            mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="manual"),
            torch.compiler.set_stance("force_eager"),
        ):
            _files()
            yield
    finally:
        os.chdir(before)


def _run_page(page, folder):
    with _as_a_user(folder):
        imported = {}
        for source in snippets(page, "python"):
            if "parallelize_module" in source and not compat.distributed.DTENSOR_SUBCLASSES:
                continue
            names = imported | _context(page.name, source)
            exec(source, names)
            imported = {name: value for name, value in names.items() if name == "Trainer"}
            model = names["model"]
            assert all(hasattr(param, "to_local") for param in model.parameters()) or "compiler.enable" in source
            if "expected" in names:
                assert_alike(dict(zcompile.full_state_dict(model)), names["expected"], 0)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run_and_leave_a_sharded_model(page, tmp_path):
    run_on(4 if page.name == "hosts.md" else 2, _run_page, page=page, folder=tmp_path)


@pytest.mark.rotated(4)
@on_ranks(1)
def test_shell_snippets(tmp_path):
    lines = [shlex.split(line, True) for page in PAGES for text in snippets(page, "sh") for line in text.splitlines()]
    with _as_a_user(tmp_path):
        zcompile.save_checkpoint("run", zcompile.shard(Net()))
        for program, *words in lines:
            if program == "make":
                subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
            elif program == "zcompile" and words[0] == "plan":  # it needs a process with no group
                llama(num_hidden_layers=1).config.save_pretrained(Path(words[1]).parent)
                subprocess.run([sys.executable, "-m", "zcompile.cli", *words], check=True, capture_output=True)
            elif program == "zcompile":
                assert cli.main(words) == 0
            else:
                assert [program, *words] == ["pip", "install", "."]


@on_ranks(2)
def test_the_engine_example_lowers_its_loss(tmp_path):
    with _as_a_user(tmp_path):
        assert runpy.run_path(str(ROOT / "examples/engine.py"))["loss"] < 2


@pytest.mark.rotated(4)
@on_ranks(2)
def test_the_long_sequence_example_lowers_its_loss(tmp_path):
    with _as_a_user(tmp_path), mock.patch.object(sys, "argv", ["", "--length=65"]):
        assert runpy.run_path(str(ROOT / "examples/long_sequences.py"))["loss"] < 2


def _run_lora_example(folder, steps):
    with _as_a_user(folder), mock.patch.object(sys, "argv", ["", "--out=run", f"--steps={steps}"]):
        trainer = runpy.run_path(str(ROOT / "examples/trainer_lora.py"))["trainer"]
        assert [line["step"] for line in trainer.state.log_history if "loss" in line] == list(range(1, steps + 1))
        merged, tokens = transformers.AutoModelForCausalLM.from_pretrained("run/merged"), torch.arange(5)[None]
        assert_alike(merged(tokens)[0], peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")(tokens)[0])


def test_the_lora_example_resumes_on_other_ranks_and_exports(tmp_path):
    run_on(2, _run_lora_example, folder=tmp_path, steps=2)
    run_on(1, _run_lora_example, folder=tmp_path, steps=3)


def _run_qlora_example(folder, steps):
    with _as_a_user(folder), mock.patch.object(sys, "argv", ["", "--out=run", f"--steps={steps}"]):
        names = runpy.run_path(str(ROOT / "examples/qlora.py"))
        losses = [line["loss"] for line in names["trainer"].state.log_history if "loss" in line]
        assert len(losses) == steps and losses[-1] < losses[0]
        tokens = torch.tensor([names["tokens"]])
        base = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
        assert dist.get_rank() or names["plain"](tokens, labels=tokens).loss < base(tokens, labels=tokens).loss


def test_the_qlora_example_resumes_on_other_ranks_and_generates(tmp_path):
    run_on(2, _run_qlora_example, folder=tmp_path, steps=2)
    run_on(1, _run_qlora_example, folder=tmp_path, steps=4)


def test_the_api_reference_is_what_the_docstrings_say():
    page = (ROOT / "docs/api.md").read_text()
    assert page == runpy.run_path(str(ROOT / "docs/make_api.py"))["render"](), "Run `make api`."
    assert [name for name in zcompile.__all__ if f"zcompile.{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
