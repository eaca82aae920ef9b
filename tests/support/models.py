"""Small models whose sizes no world size divides."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY = 11, 47


class Stack(nn.Module):
    """Runs the layers that `order` names, by default each in turn."""

    def __init__(self, depth=3, width=WIDTH, checkpointed=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.checkpointed = checkpointed

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            layer = self.layers[index]
            x = checkpoint(_activate, layer, x, use_reentrant=False) if self.checkpointed else _activate(layer, x)
        return x


def _activate(layer, x):
    return layer(x).tanh()


class Custom(Stack):
    """A stack with a forward pass, and further parameters, of the test's own."""

    def __init__(self, body, depth=3, **params):
        super().__init__(depth)
        self.body = body
        for name, value in params.items():
            self.register_parameter(name, nn.Parameter(value, requires_grad=value.is_floating_point()))

    def forward(self, x, *args):
        return self.body(self, x, *args)


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM  # the CUDA tests must load without it

    sizes = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, eos_token_id=None, **sizes | config))


def gpt2(**config):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 29, "vocab_size": VOCABULARY}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes | config, **quiet))
    model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph under any backend
    return model


def language_loss(model, data, length=7):
    tokens = torch.randint(VOCABULARY, (2, length), generator=data.generator).to(data.device)
    return model(input_ids=tokens, labels=tokens).loss


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(width, width), nn.LayerNorm(width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x))).tanh()


class Blocks(nn.Module):
    """Equal blocks, which `torch.compile` makes regions of. `call` runs each, given its number, it and its input."""

    def __init__(self, depth=3, width=WIDTH, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, x, call=lambda number, block, x: block(x)):
        for number, block in enumerate(self.blocks):
            x = call(number, block, x)
        return x
