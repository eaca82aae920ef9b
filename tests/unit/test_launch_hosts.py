"""What `zcompile launch` makes of hostfiles, flags and `.deepspeed_env`."""

import pytest

from zcompile import cli
from zcompile.launch import files, slots

HOSTS = {"a": 3, "b": 2, "c": 0, "d": 2}


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_hostfile_as_people_save_it(encoding, newline, tmp_path):
    lines = ["a slots=3", "# größer", "", " b\tslots=2 max_slots=4", "c slots=0# down", "d slots=2 "]
    (tmp_path / "hosts").write_bytes(newline.join(lines).encode(encoding))
    assert list(files.read_hostfile(tmp_path / "hosts").items()) == list(HOSTS.items())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("", "", None, None), {"a": [0, 1, 2], "b": [0, 1], "d": [0, 1]}),
        (("d@a:2,0@a:2", "", None, None), {"a": [2, 0], "d": [0, 1]}),
        (("", "a:1@b", None, None), {"a": [0, 2], "d": [0, 1]}),
        (("", "", 2, 1), {"a": [0], "b": [0]}),
    ],
)
def test_flags_choose_slots_in_the_hostfiles_order(flags, expected):
    assert list(slots.choose(HOSTS, *flags).items()) == list(expected.items())


def test_variables_of_the_current_folder_win(tmp_path):
    (tmp_path / "home/.deepspeed_env").write_text("A=1  # why\nB=2\n")
    (tmp_path / ".deepspeed_env").write_text('# note\n\nexport B="x #y"\r\nC=a=b; `c`\nD=\nE= # off\nF=#1\n')
    assert files.read_variables() == {"A": "1", "B": "x #y", "C": "a=b; `c`", "D": "", "E": "", "F": "#1"}


@pytest.mark.parametrize(
    ("hostfile", "flags", "message"),
    [
        (b"a slots=1\nb 4", "", "Line 2 of hosts is not of the form 'HOST slots=N': 'b 4'"),
        (b"-oProxyCommand=x slots=1", "", "Line 1 of hosts"),
        (b"a slots=1\n\na slots=2", "", "Line 3 of hosts lists a a second time"),
        (b"# none", "", "lists no host"),
        ("a slots=1".encode("utf-16"), "", "as UTF-8 text"),
        (b"a slots=1", "--hostfile=absent", "Cannot read absent"),
        (b"a slots=1", "--include=b", "names b, which is not among"),
        (b"a slots=1", "--include=a:1", "slot 1 of a"),
        (b"a slots=1", "--include=a:x", "not of the form HOST"),
        (b"a slots=1", "--exclude=a", "No slot is left"),
        (b"a slots=1", "--include=a --num_gpus=1", "no two of those"),
        (b"a slots=1", "--num_gpus=2", "a has only 1"),
        (b"a slots=1", "--num_nodes=2", "the hosts number 1"),
        (b"a slots=1", "--no_ssh", "needs a --node_rank from 0 to 0"),
        (b"a slots=1", "--launcher=slurm", "with --no_ssh"),
        (b"a slots=1", "--autotuning=run", "plans its memory by itself"),
        (b"a slots=1", "--master_port=70000", "not a port"),
        (b"a slots=1", "", "Line 1 of .deepspeed_env is not of the form 'NAME=VALUE'"),
    ],
)
def test_bad_input_is_named(hostfile, flags, message, tmp_path, capsys):
    (tmp_path / "hosts").write_bytes(hostfile)
    (tmp_path / ".deepspeed_env").write_text("NCCL_DEBUG INFO")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["launch", "--hostfile=hosts", *flags.split(), "train.py"])
    assert message in capsys.readouterr().err
