"""The one line, in a script of the user's, and the errors where it cannot work."""

import pytest
import torch
from support.models import WIDTH, Stack
from support.ranks import TESTS, on_ranks, run_script

EXAMPLES = TESTS.parent / "examples"


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("ranks", [2, None])
def test_the_one_line_script_trains_and_exits_cleanly(ranks, tmp_path):
    assert "zcompile" not in (EXAMPLES / "one_line.py").read_text()
    done = run_script(EXAMPLES / "one_line.py", ranks=ranks, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first, *_, last = (float(line.split()[-1]) for line in done.stdout.splitlines())
    assert last < first / 2
    assert "Traceback" not in done.stderr


@pytest.mark.rotated(4)
def test_the_main_job_lowers_its_loss_resumes_and_reports(tmp_path):
    small = ("--compiler=aot_eager", "--length=32")
    done = run_script(EXAMPLES / "train.py", "--steps=20", *small, f"--save={tmp_path}")
    assert done.returncode == 0, done.stderr
    done = run_script(EXAMPLES / "train.py", "--steps=23", *small, f"--resume={tmp_path}", ranks=2)
    assert done.returncode == 0, done.stderr
    words = next(line for line in done.stdout.splitlines() if line.startswith("loss")).split()
    assert float(words[3]) < float(words[1]) - 1
    assert "tokens/s" in done.stdout and "rank 1" in done.stdout


@pytest.mark.parametrize("suppress_errors", [False, True])
def test_an_unsharded_model_is_refused(suppress_errors):
    model = Stack()
    function = torch.compile(lambda x: model(x), backend="zero3")
    model.compile(backend="zero3")
    for run in (model, function):
        torch._dynamo.reset()
        with (
            torch._dynamo.config.patch(suppress_errors=suppress_errors),
            pytest.raises(RuntimeError, match=r"layers.*weight.*not sharded.*Call zcompile\.shard\(model\)"),
        ):
            run(torch.ones(WIDTH))


@on_ranks(2)
def test_compiling_only_some_blocks_of_an_unsharded_model_is_refused():
    model = Stack()
    model.layers[1] = torch.compile(model.layers[1], backend="zero3", options={"compiler": "aot_eager"})
    model(torch.ones(WIDTH)).sum().backward()
    with pytest.raises(RuntimeError, match=r"0\.weight is not sharded.*unsynchronized"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.rotated(3)
def test_with_the_compiler_switched_off_the_one_line_script_still_trains(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    done = run_script(EXAMPLES / "one_line.py", ranks=2)
    first, *_, last = (float(line.split()[-1]) for line in done.stdout.splitlines())
    assert last < first / 2 and "is compiling" not in done.stderr


def test_a_script_that_names_the_backend_and_shards_nothing_is_refused(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "torch.compile(lambda x: model(x), backend='zero3', disable=True)(torch.ones(2)).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
    )
    assert "has sharded no model" in run_script(script, variables={"WORLD_SIZE": "2"}).stderr


def test_another_backend_leaves_a_plain_model_alone():
    model = Stack()
    torch.compile(model, backend="eager")
    assert type(model.layers[0].weight) is torch.nn.Parameter
