"""Fine-tune with LoRA through Trainer: `torchrun --nproc-per-node=2 trainer_lora.py --out run`. It needs peft.

Run it again, on 1, 2 or 4 ranks, and it resumes. It leaves `adapter` for PEFT and `merged` for transformers.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import peft
import torch
import transformers

import zcompile
from zcompile.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--eager", action="store_true", help="do not compile")
given = parser.parse_args()

args = transformers.TrainingArguments(
    given.out, max_steps=given.steps, learning_rate=1e-3, gradient_checkpointing=True, logging_steps=1, save_steps=5,
    save_total_limit=2, use_cpu=not torch.cuda.is_available(),
)  # fmt: skip
args.per_device_train_batch_size = max(4 // args.world_size, 1)  # the same batches on any of those numbers of ranks

tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
tokens = torch.tensor(tokenizer(" ".join(pydoc_data.topics.topics["types"].split()), verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]

transformers.set_seed(args.seed)
model = zcompile.from_pretrained(given.model, dtype="float32")  # each rank reads only its own rows
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"))
trainer = Trainer(model, args, train_dataset=rows, zcompile={"compiler": None if given.eager else "inductor"})
trainer.train(resume_from_checkpoint=any(given.out.glob("checkpoint-*/trainer_state.json")))

zcompile.export(model, given.out / "adapter")
zcompile.export(model.merge_and_unload(), given.out / "merged")
if trainer.is_world_process_zero():
    tokenizer.save_pretrained(given.out / "merged")
