"""Write docs/api.md from the docstrings of the public names. `make api` runs this."""

import importlib
import inspect
import re
from pathlib import Path

import zcompile
from zcompile import errors
from zcompile.tensor.subclass import ShardedTensor

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

This page lists every public name. `make api` generates it from the docstrings, so edit those and not this page.

`torch.compile(model, backend="zero3", options={...})` does what `zcompile.shard` does, and also compiles the model.
Other pages list the [options](usage.md#options), the names in [`zcompile.deepspeed`](deepspeed.md#names), and the
commands [`plan`](memory.md#will-it-fit), [`export`](checkpoints.md#export), [`check`](deepspeed.md) and
[`launch`](launching.md). `zcompile.compiler.disable` and `zcompile.compiler.is_compiling` are torch's functions.
"""
HEADINGS = {"Args": "Argument", "Raises": "Raises"}


def exported(module_name):
    """Return the functions and classes that a module exports, by their full names."""
    module = importlib.import_module(module_name)
    values = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if callable(value) and "torch" not in value.__module__}


def sections():
    integrations = [f"zcompile.integrations.{name}" for name in ("transformers", "accelerate", "lightning")]
    return {
        "Functions": exported("zcompile"),
        "Sharded parameters": {
            "param.full_tensor": ShardedTensor.full_tensor,
            "param.to_local": ShardedTensor.to_local,
        },
        "Communication log": {
            f"zcompile.comm_log.{name}": getattr(zcompile.comm_log, name) for name in ("summary", "reset")
        },
        "Optimizers and tracing": exported("zcompile.optim") | exported("zcompile.compiler"),
        "Integrations": {name: value for module in integrations for name, value in exported(module).items()},
    }


def arguments(value):
    """Return a signature without annotations. A class that inherits its arguments shows none, as those vary."""
    if inspect.isclass(value) and "__init__" not in vars(value):
        return "..."
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def paragraph(text):
    """Turn one paragraph of a docstring into Markdown. Lists of arguments and errors become tables."""
    title, _, body = text.partition(":\n")
    if title == "Returns":
        return f"**Returns:** {' '.join(body.split())}"
    if title not in HEADINGS:
        return text
    items = [" ".join(item.split()).split(": ", 1) for item in re.split(r"\n(?=    \S)", body)]
    rows = [f"| `{name}` | {meaning} |" for name, meaning in items]
    return "\n".join([f"| {HEADINGS[title]} | {'Meaning' if title == 'Args' else 'When'} |", "|---|---|", *rows])


def render():
    parts = [HEAD.strip()]
    for title, values in sections().items():
        parts.append(f"## {title}")
        for name, value in values.items():
            parts += [f"### {name}", f"```text\n{name.rpartition('.')[2]}({arguments(value)})\n```"]
            parts += map(paragraph, inspect.cleandoc(value.__doc__).split("\n\n"))
    kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind) and issubclass(kind, Exception)]
    rows = [f"| `{kind.__name__}` | `{kind.__base__.__name__}` | {' '.join(kind.__doc__.split())} |" for kind in kinds]
    table = "\n".join(["| Error | Base class | Meaning |", "|---|---|---|", *rows])
    return "\n\n".join([*parts, "## Errors", "These classes are in `zcompile.errors`.", table]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
