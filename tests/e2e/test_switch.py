"""`zcompile launch --trainer` runs other people's scripts unedited, where DeepSpeed is not installed."""

import json
import sys

import pytest
from support import switched
from support.ranks import run_script


@pytest.mark.parametrize(("script", "data"), [("sft", "plain"), ("dpo", "pairs")])
def test_trls_scripts_give_ddps_results_and_resume(script, data, tmp_path):
    switched.prepare(tmp_path)
    own = {"model_name_or_path": "model", "dataset_name": data, "dtype": "float32"}
    fsdp = {"fsdp": "full_shard", "fsdp_config": json.dumps({"zcompile": {"compiler": None}})}
    switched.matches_ddp_and_resumes(
        sys.executable,
        tmp_path,
        f"trl.scripts.{script}",
        lambda settings: switched.flags(switched.COMMON | own | settings),
        fsdp if script == "dpo" else None,
    )


LOADS_ONLY = """
import sys
assert "transformers" not in sys.modules and sys.argv[1:] == ["-m", "$x"]
import torch, transformers, beside

transformers.TrainingArguments("out", use_cpu=True, deepspeed="zero3.json")
model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map={"": "cpu"})
model.resize_token_embeddings(100)
weight = model.to("cpu").to(torch.float64).get_input_embeddings().weight
print("rows:", len(weight.to_local()), weight.dtype)
"""


@pytest.mark.rotated(2)
def test_a_model_loads_sharded_and_a_job_with_no_trainer_fails(tmp_path):
    switched.prepare(tmp_path)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/beside.py").touch()
    (script := tmp_path / "scripts/load.py").write_text(LOADS_ONLY)
    ended = switched.run(sys.executable, tmp_path, script, ["-m", "$x"], switched=True)
    assert ended.stdout.count("rows: 50 torch.float64") == 2, ended.stderr
    assert ended.returncode == 1 and "made no trainer" in ended.stderr


PATCHES = """
import torch, transformers, zcompile
from transformers.integrations import HfDeepSpeedConfig
from zcompile.deepspeed.ops.adam import FusedAdam

functions = [transformers.TrainingArguments.__post_init__, transformers.PreTrainedModel.from_pretrained]
assert not any("zcompile" in f.__code__.co_filename for f in [*functions, HfDeepSpeedConfig.__init__])
assert "__new__" not in vars(transformers.Trainer)

import zcompile.deepspeed as deepspeed

def load():
    return transformers.AutoModelForCausalLM.from_pretrained("model")

config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}, "compile": {"disable": True}}
whole = load()
kept = HfDeepSpeedConfig(config)
model = load()
assert len(model.lm_head.weight.to_local()) < len(whole.lm_head.weight) == model.lm_head.weight.ds_shape[0]
engine = deepspeed.initialize(model=model, optimizer=FusedAdam, config=config)[0]
torch.testing.assert_close(zcompile.full_state_dict(model), dict(whole.state_dict()))
engine.backward(engine(torch.arange(5)[None], labels=torch.arange(5)[None]).loss)
engine.step()
del kept
assert type(load().lm_head.weight) is torch.nn.Parameter
"""


@pytest.mark.rotated(2)
def test_an_import_patches_nothing_and_an_hf_deepspeed_config_loads_sharded(tmp_path):
    switched.prepare(tmp_path)
    (tmp_path / "script.py").write_text(PATCHES)
    ended = run_script(tmp_path / "script.py", ranks=2, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
