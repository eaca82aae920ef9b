"""Files that release 0.1.0 wrote still open, and new pickles name only what is listed here."""

import pickletools
import zipfile

import pytest
import torch
from support import released
from support.ranks import TESTS, on_ranks, run_script
from support.reference import count, patient
from support.released import TOKENS, TinyForCausalLM

import zcompile
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of

STORED = TESTS / "fixtures" / "0.1.0"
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
