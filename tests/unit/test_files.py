"""Every file that zcompile parses has limits, and every typed file is decoded alike."""

import json
import os

import pytest

from zcompile import files
from zcompile.checkpoint import folder
from zcompile.checkpoint.deepspeed.files import latest_tag
from zcompile.deepspeed.reading import read_config
from zcompile.errors import CheckpointError, ConfigError
from zcompile.launch.files import read_hostfile, read_variables

TYPED = {
    "config.json": (read_config, '# é\n{"a": "é"}', {"a": "é"}),
    "hosts": (read_hostfile, "# é\na slots=1", {"a": 1}),
    ".deepspeed_env": (lambda _: read_variables(), "# é\nA=é", {"A": "é"}),
    "latest": (lambda path: latest_tag(path.parent), "é\n", "é"),
}
REFUSALS = (ConfigError, CheckpointError)


@pytest.fixture(params=TYPED)
def typed(request, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ENV_FILE", str(tmp_path / ".deepspeed_env"))
    return tmp_path / request.param, *TYPED[request.param]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_typed_file_as_editors_save_it(typed, encoding, newline):
    path, read, text, expected = typed
    path.write_text(text, encoding, newline=newline)
    assert read(path) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_no_byte_is_replaced(typed, encoding):
    path, read, text, _ = typed
    path.write_text(text, encoding)
    with pytest.raises(REFUSALS, match=f"[Ll]ine 1 of .*{path.name}.*Save the file as UTF-8"):
        read(path)


def test_a_typed_file_past_a_limit(typed):
    path, read, *_ = typed
    path.touch()
    os.truncate(path, 2**40)
    with pytest.raises(REFUSALS, match="larger than 1 MiB"):
        read(path)


def test_a_config_with_a_long_line_must_be_plain_json(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"a": [1] * 50_000}))
    assert len(read_config(path)["a"]) == 50_000
    path.write_text("{a: t" + "," * 10**6 + "\n}")
    with pytest.raises(ConfigError, match="a line of over 4,096 characters"):
        read_config(path)


def test_a_file_with_no_end():
    with pytest.raises(ConfigError, match=r"larger than .* MiB"):
        read_config("/dev/zero")


@pytest.mark.parametrize("name", [folder.MANIFEST, folder.INDEX])
def test_a_checkpoints_document_past_a_limit(name, tmp_path):
    path = tmp_path / name
    for depth in (33, 100_000):
        path.write_text("[" * depth + "]" * depth)
        with pytest.raises(folder.Damage, match="nested more than 32 deep"):
            folder.read_document(path)
    path.write_text("[" * 32 + "]" * 32)
    assert folder.read_document(path)
    os.truncate(path, 2**40)
    with pytest.raises(folder.Damage, match=r"larger than .* MiB"):
        folder.read_document(path)


@pytest.mark.parametrize("listed", [[], {"index.json": 1}, {"index.json": {"bytes": 1}, "../x": {"bytes": 1}}, None])
def test_a_manifest_that_lists_no_plain_files(listed, tmp_path):
    manifest = {"format": 1, "files": listed}
    (tmp_path / folder.MANIFEST).write_text(json.dumps(manifest | {"sha256": folder.seal(manifest)}))
    with pytest.raises(folder.Damage, match="does not list a checkpoint's files"):
        folder.read_manifest(tmp_path)


@pytest.mark.parametrize("tag", ["..", "../other", "/etc", "a/../../b"])
def test_a_tag_never_leads_outside_its_folder(tag, tmp_path):
    (tmp_path / "latest").write_text(tag)
    with pytest.raises(CheckpointError, match="outside its folder"):
        latest_tag(tmp_path)


def test_a_write_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "weights").write_text("old")
    with pytest.raises(OSError, match="full"), files.replacing(path) as unfinished:
        unfinished.write_text("ne")
        raise OSError("The disk is full.")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("weights", "old")]
