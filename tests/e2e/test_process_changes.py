"""The architecture page lists all that zcompile changes in a process. This finds what it really changes."""

import json
import re

from support.ranks import TESTS, run_script

JOB = """
import atexit, json, signal, sys, torch
from unittest import mock

def is_ours(value):
    if type(value).__name__ in ("method", "partial"):
        return is_ours(getattr(value, "func", None) or value.__func__)
    defined = value if issubclass(type(value), type) or type(value).__name__ == "function" else type(value)
    return str(defined.__module__).startswith("zcompile")

def holds_ours(value):
    if issubclass(type(value), dict):
        return any(map(is_ours, [*dict.keys(value), *dict.values(value)]))
    return any(map(is_ours, value)) if type(value) in (list, set, tuple) else is_ours(value)

with mock.patch.object(atexit, "register", wraps=atexit.register) as at_exit:
    import zcompile
    model = torch.nn.Sequential(torch.nn.Linear(3, 3))
    plain = set(vars(model[0]))
    run = torch.compile(model, backend="zero3", options={"compiler": "aot_eager"})
    run(torch.ones(3)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()

assert not {"bitsandbytes", "torchao", "liger_kernel", "peft", "transformers"} & set(sys.modules)
found = {}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "torch" and type(module) is type(sys):
        classes = [value for value in vars(module).values() if type(value) is type or type(value) is type(torch.Tensor)]
        for owner in (module, *(kind for kind in classes if kind.__module__ == name)):
            for key, value in list(vars(owner).items()):
                if holds_ours(value):
                    found.setdefault(id(value), key)
exits = [call.args[0].__module__ for call in at_exit.mock_calls if call.args and is_ours(call.args[0])]
found |= {number: number.name for number in signal.Signals if is_ours(signal.getsignal(number))}
if torch.distributed.get_rank() == 0:
    print(json.dumps([sorted(found.values()), sorted(set(vars(model[0])) - plain), sorted(exits)]))
"""


def test_the_list_is_complete(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = run_script(tmp_path / "job.py", ranks=2)
    assert done.returncode == 0, done.stderr
    in_torch, on_modules, exits = json.loads(done.stdout.splitlines()[-1])
    page = (TESTS.parent / "docs" / "architecture.md").read_text()
    section = page.partition("## What zcompile changes in the process")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`([\w./]+)`", section))
    files = {f"{module.removeprefix('zcompile.').replace('.', '/')}.py" for module in exits}
    assert len(in_torch) >= 6 and "SIGINT" in in_torch and on_modules and len(exits) == 1
    assert {*in_torch, *on_modules, *files} - listed == set()
    readers = re.findall(r"^def ([a-z]\w+)", (TESTS.parent / "zcompile/compat/frames.py").read_text(), re.MULTILINE)
    assert set(readers) - listed == set()
