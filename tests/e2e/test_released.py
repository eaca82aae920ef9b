"""All that a program or a file from release 0.1.0 may name."""

import importlib
import importlib.metadata
import pickletools
import zipfile

import pytest
import torch
from support import released
from support.ranks import TESTS, on_ranks, run_script
from support.reference import count, patient
from support.released import TOKENS, TinyForCausalLM

import zcompile
from zcompile import profiling
from zcompile.options import Options
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of

STORED = TESTS / "fixtures" / "0.1.0"
NAMES = {
    "zcompile": "add_config_arguments comm_log compiler explain export from_pretrained full_state_dict gathered "
    "init_distributed initialize load_checkpoint no_sync save_checkpoint shard",
    "zcompile.compiler": "enable disable is_compiling",
    "zcompile.errors": "ConfigError ShardingError RankMismatchError BudgetError CheckpointError PeerError",
    "zcompile.integrations.transformers": "Trainer Seq2SeqTrainer TrainerMixin",
    "zcompile.integrations.accelerate": "Accelerator",
    "zcompile.entry": "zero3",
    "zcompile.cli": "main",
    "zcompile.backend": "zero3",
    "zcompile.runtime.order": "record_module",
    "zcompile.compat.eager": "apply_to_module",
    "zcompile.runtime.tiled_loss": "_loss",
    "zcompile.runtime.input_gradients": "_require",
    "zcompile.config.optimizers": "Lion",
}
# What a pickle written today names. When one of these moves, its old name goes into zcompile/_moved.py.
IN_NEW_PICKLES = {
    "zcompile.backend.compile zero3",
    "zcompile.compat.modules apply_to_module",
    "zcompile.deepspeed.optimizers Lion",
    "zcompile.sharding.buffers begin_call",
    "zcompile.sharding.buffers end_call",
    "zcompile.sharding.record_order record_module",
    "zcompile.transforms.input_gradients _require",
    "zcompile.transforms.tiled_loss _loss",
}


def test_every_name_is_there():
    for module, names in NAMES.items():
        assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []
    assert zcompile.errors.PeerError and zcompile.comm_log is profiling.comm_log
    assert importlib.metadata.entry_points(name="zcompile").names == {"zcompile"}
    options = "compiler stage memory_budget transport param_dtype reduce_dtype mesh timeout leaf_modules fp32_modules "
    options += "offload secondary_shards quantize_weights quantize_gradients tile_tokens tile_modules"
    assert set(options.split()) <= set(vars(Options()))
    operators = "begin allgather wait take release reduce_scatter weight gradient parameter tiled tiled_backward"
    assert all(hasattr(torch.ops.zcompile, name) for name in operators.split())


@pytest.mark.parametrize("kind", ["eager", "compiled", "tiled", "input-gradients"])
def test_an_old_pickle_of_a_model_is_whole_and_trains(kind):
    model, fresh = torch.load(STORED / f"{kind}.pt", weights_only=False), TinyForCausalLM()
    for each in (getattr(model, "_orig_mod", model), fresh):
        released.train(each, torch.optim.SGD(each.parameters(), lr=0.1), 2)
    torch.testing.assert_close(list(model.parameters()), list(fresh.parameters()))


def test_an_old_pickle_of_an_optimizer_loads_in_a_process_that_has_imported_nothing_of_ours(tmp_path):
    (tmp_path / "load.py").write_text(
        "import sys, torch\n"
        "lion = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.save([state['exp_avg'] for state in lion.state.values()], sys.argv[2])\n"
    )
    done = run_script(tmp_path / "load.py", STORED / "lion.pt", tmp_path / "moments.pt")
    assert done.returncode == 0, done.stderr
    fresh = TinyForCausalLM()
    fresh(TOKENS, TOKENS)[0].backward()
    torch.testing.assert_close(
        torch.load(tmp_path / "moments.pt"), [0.001 * param.grad for param in fresh.parameters()]
    )


@on_ranks(2, 3)
def test_an_old_checkpoint_resumes_and_on_as_many_ranks_with_its_plan():
    _beside = released.to_pickle()
    model, optimizer = released.planned_job()
    assert zcompile.load_checkpoint(STORED, model, optimizer) == {"steps": 2}
    planned = runtime_of(weight_of(model.mix.weight)).budget.snapshot() is not None
    assert planned == (torch.distributed.get_world_size() == 2)
    zcompile.comm_log.reset()
    with patient():
        released.train(model, optimizer, 1)
    assert count("allgather") and count("reduce_scatter") and count("agreement")
    fresh = TinyForCausalLM()
    released.train(fresh, torch.optim.AdamW(fresh.parameters(), lr=0.1), 3)
    torch.testing.assert_close(zcompile.full_state_dict(model), fresh.state_dict())


@on_ranks(2)
def test_new_pickles_name_only_what_is_listed(tmp_path):
    released.store(tmp_path)
    named = set()
    for file in tmp_path.glob("*.pt"):
        operations = pickletools.genops(zipfile.ZipFile(file).read(f"{file.stem}/data.pkl"))
        named |= {name for kind, name, _ in operations if kind.name == "GLOBAL" and name.startswith("zcompile")}
    assert named == IN_NEW_PICKLES
