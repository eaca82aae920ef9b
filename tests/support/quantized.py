"""Small models with quantized weights, and the comparison of one with its sharded self."""

import torch
import transformers
from torch import nn

from support.models import llama


def bits(double=True, storage=torch.uint8):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, bnb_4bit_quant_storage=storage
    )


def save_base(folder, **changes):
    if not torch.distributed.get_rank():
        torch.manual_seed(0)
        llama(**{"hidden_size": 64, "intermediate_size": 80, "attention_bias": True} | changes).save_pretrained(folder)
    torch.distributed.barrier()


def stock_4bit(folder, **settings):
    given = {"quantization_config": bits(**settings)} if settings else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"}, **given)
    for layer in model.modules():  # or evaluation would repack the weights, and round them otherwise
        layer.support_avx512bf16_for_cpu = False
    return model


class Adapted(nn.Module):
    """A frozen layer beside a trained one."""

    def __init__(self, frozen, width):
        super().__init__()
        self.frozen, self.scale = frozen.requires_grad_(False), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + self.frozen(x * self.scale).tanh()
