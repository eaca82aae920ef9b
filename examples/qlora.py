"""Fine-tune with QLoRA and 8-bit AdamW: `torchrun --nproc-per-node=2 qlora.py --out run`. It needs peft, bitsandbytes.

Run it again with more `--steps`, on another number of ranks, and it resumes. It leaves `merged` for transformers.
"""

import argparse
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
    given.out, max_steps=given.steps, learning_rate=2e-3, optim="adamw_8bit", logging_steps=1, save_steps=5,
    save_total_limit=2, use_cpu=not torch.cuda.is_available(),
)  # fmt: skip
args.per_device_train_batch_size = max(6 // args.world_size, 1)  # the same batches on 1, 2, 3 or 6 ranks

tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
tokens = tokenizer("The best way to train a large model is to give every rank a slice of it.").input_ids
rows = [{"input_ids": tokens, "labels": tokens}] * 60

transformers.set_seed(args.seed)
four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = zcompile.from_pretrained(given.model, dtype="float32", quantization_config=four_bit)  # no rank holds it all
model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM"))
trainer = Trainer(model, args, train_dataset=rows, zcompile={"compiler": None if given.eager else "inductor"})
trainer.train(resume_from_checkpoint=any(given.out.glob("checkpoint-*/trainer_state.json")))

zcompile.export(model, given.out / "adapter")
dense = zcompile.from_pretrained(given.model, dtype="float32")  # merging into 4 bits would round much of it away
zcompile.export(peft.PeftModel.from_pretrained(dense, given.out / "adapter").merge_and_unload(), given.out / "merged")
if trainer.is_world_process_zero():
    tokenizer.save_pretrained(given.out / "merged")
    plain = transformers.AutoModelForCausalLM.from_pretrained(given.out / "merged")
    prompt = torch.tensor([tokens[:5]])
    print(tokenizer.decode(plain.generate(prompt, max_new_tokens=len(tokens) - 5, do_sample=False)[0]))
