"""The shape of the package, and what its public names say of themselves."""

import inspect
import re
from pathlib import Path

import pytest
from packaging.version import Version

import zcompile
from zcompile.options import Options

PACKAGE = Path(zcompile.__file__).parent


def test_each_folder_is_small_and_says_what_it_is_for():
    for init in PACKAGE.rglob("__init__.py"):
        assert len(list(init.parent.glob("*.py"))) <= 20 and init.read_text().startswith('"""'), init


@pytest.mark.parametrize("name", [name for name in zcompile.__all__ if callable(getattr(zcompile, name))])
def test_a_public_function_documents_its_arguments_its_errors_and_who_calls_it(name):
    function = getattr(zcompile, name)
    text = inspect.getdoc(function)
    assert function.__module__ == "zcompile" and "Raises:" in text and re.search("All ranks|Any rank", text)
    assert [argument for argument in inspect.signature(function).parameters if f"{argument}:" not in text] == []


def test_shard_lists_every_option():
    assert [name for name in vars(Options()) if f"`{name}`" not in zcompile.shard.__doc__] == []


def test_the_version():
    assert Version(zcompile.__version__) > Version("0.1.0")


def test_frames_and_the_heap_are_read_in_one_file():
    reads = re.compile(
        r"_getframe|_current_frames|\.f_(back|code|locals|globals)|gc\.get_|inspect\.(stack|currentframe)"
    )
    assert [file for file in PACKAGE.rglob("*.py") if reads.search(file.read_text())] == [PACKAGE / "compat/frames.py"]
