import pytest
import torch
from torch._dynamo.testing import CompileCounter

from zcompile import compiler


def is_traced(decorator):
    @decorator
    def inner(x):
        return x + compiler.is_compiling()

    torch._dynamo.reset()
    counter = CompileCounter()
    traced = bool(torch.compile(lambda x: inner(x * 2) * 3, backend=counter)(torch.zeros(())))
    assert counter.frame_count == (1 if traced else 2)
    return traced


def test_with_no_version_it_is_open_bare_or_called():
    assert is_traced(compiler.enable)
    assert is_traced(compiler.enable())
    assert not is_traced(compiler.disable)


@pytest.mark.parametrize(
    ("running", "wanted", "traced"),
    [
        ("2.7.0", "2.7.0", True),
        ("2.6.1", "2.7.0", False),
        ("2.10.0", "2.7.0", True),
        ("2.7.0", "2.10", False),
        ("2.7.0+cu128", "2.7.0", True),
        ("2.7.0.dev20250101+cpu", "2.7.0", True),
        ("2.7.0rc1", "2.7.0", True),
        ("2.7.0a0+git1234", "2.7", True),
        ("2.6.0rc9", "2.7.0", False),
    ],
)
def test_it_opens_at_the_release(monkeypatch, running, wanted, traced):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", running)
        decorator = compiler.enable(min_version=wanted)
    assert is_traced(decorator) == traced


@pytest.mark.parametrize("version", ["latest", 2.7])
def test_a_bad_version_is_refused(version):
    with pytest.raises(ValueError, match="min_version must be a version"):
        compiler.enable(version)
