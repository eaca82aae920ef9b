"""Other people's trainers under the switch, each with the versions that it pins. `make test-trainers` runs this."""

import json
import os
from pathlib import Path

import peft
import pytest
import transformers
from support import switched


def python_with(trainer):
    return str(Path(os.environ["TRAINER_ENVIRONMENTS"].replace("%", trainer), "bin/python").absolute())


def as_yaml(folder, values):
    (folder / "job.yaml").write_text(json.dumps(values))
    return [str(folder / "job.yaml")]


@pytest.mark.parametrize(("stage", "method"), [("sft", "full"), ("sft", "lora"), ("dpo", "full")])
def test_llamafactory(stage, method, tmp_path):
    switched.prepare(tmp_path, "aot_eager")
    pairs = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
    datasets = {
        "sft": {"file_name": "answers/train.jsonl", "columns": {"prompt": "instruction", "response": "output"}},
        "dpo": {"file_name": "pairs/train.jsonl", "columns": pairs, "ranking": True},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(datasets))
    own = {"model_name_or_path": "model", "stage": stage, "finetuning_type": method, "do_train": True}
    own |= {"dataset": stage, "dataset_dir": ".", "template": "default"}
    switched.matches_ddp_and_resumes(
        python_with("llamafactory"),
        tmp_path,
        "llamafactory.launcher",
        lambda settings: as_yaml(tmp_path, switched.COMMON | own | settings),
    )


@pytest.mark.parametrize("method", ["full", "lora"])
def test_ms_swift(method, tmp_path):
    switched.prepare(tmp_path, "aot_eager")
    own = {"model": "model", "model_type": "llama", "template": "default", "dataset": "answers/train.jsonl"}
    own |= {"tuner_type": method, "torch_dtype": "float32", "add_version": False, "check_model": False, "use_hf": True}
    switched.matches_ddp_and_resumes(
        python_with("ms-swift"),
        tmp_path,
        "swift.cli.sft",
        lambda settings: switched.flags(switched.COMMON | own | settings),
    )


@pytest.mark.parametrize("method", ["full", "lora"])
def test_axolotl(method, tmp_path):
    switched.prepare(tmp_path, "aot_eager")
    own = {
        key: value for key, value in switched.COMMON.items() if key not in ("per_device_train_batch_size", "use_cpu")
    }
    own |= {"base_model": "model", "micro_batch_size": 2, "sequence_len": 64, "optimizer": "adamw_torch", "seed": 0}
    own |= {"datasets": [{"path": "plain/train.jsonl", "type": "completion"}], "dataset_num_proc": 1, "float32": True}
    if method == "lora":
        own |= {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_linear": True}
        # Axolotl makes its adapters before it seeds, so two runs are comparable only if they load the same ones.
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).save_pretrained(tmp_path / "start")
        own["lora_model_dir"] = "start"
        own |= dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"], False)
    switched.matches_ddp_and_resumes(
        python_with("axolotl"), tmp_path, "axolotl.cli.train", lambda settings: as_yaml(tmp_path, own | settings)
    )
