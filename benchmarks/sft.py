"""The first steps of TRL's SFTTrainer at its defaults, on a Llama of 2 layers and with an empty compile cache.

Beside them is the first step of one such layer under plain `torch.compile`. Each runs in a process of its own.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time


def tiny_llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))


def sft(folder: str) -> list[float]:
    import datasets
    import tokenizers
    import transformers
    import trl

    from zcompile.integrations.transformers import TrainerMixin

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(256)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    texts, times = [" ".join(map(str, range(2, 6 + n * 7 % 60))) + " " for n in range(32)], []
    type("Sharded", (TrainerMixin, trl.SFTTrainer), {})(
        tiny_llama(), trl.SFTConfig(folder, max_steps=4, use_cpu=True, save_strategy="no", disable_tqdm=True),
        train_dataset=datasets.Dataset.from_dict({"text": texts}), processing_class=tokenizer, callbacks=[Clock],
    ).train()  # fmt: skip
    return [end - start for start, end in itertools.pairwise(times)]


def one_block(folder: str) -> list[float]:
    """As the trainer runs it: in bfloat16, checkpointed, with padding, and with a length that changes."""
    import torch

    model, times = tiny_llama().train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].compile()
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for length in (40, 50, 60, 30):
        tokens, start = torch.arange(length).repeat(8, 1), time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            model(tokens, tokens < length - 3, labels=tokens, use_cache=False).loss.backward()
        times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    if len(sys.argv) > 1:
        seconds = {"sft": sft, "one-block": one_block}[sys.argv[1]](sys.argv[2])
        print(f"{sys.argv[1]}: {', '.join(f'{step:.1f}' for step in seconds)} s", flush=True)
        sys.exit()
    for name in ("sft", "one-block"):
        with tempfile.TemporaryDirectory() as place:
            empty = {"TORCHINDUCTOR_CACHE_DIR": f"{place}/cache", "TMPDIR": place, "HF_HUB_OFFLINE": "1"}
            subprocess.run([sys.executable, __file__, name, place], env=os.environ | empty, check=True)
