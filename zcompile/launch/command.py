"""This module parses the command's flags, and works out what each host is to run."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

import torch

from zcompile.errors import ConfigError
from zcompile.launch import files, node, slots
from zcompile.launch.ssh import Ssh

_HOSTFILE = Path("/job/hostfile")
_PORT = 29500
_SHUTDOWN_SECONDS = 600
_SWITCH = "zcompile.integrations.switch"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# An environment variable is forwarded to every host if its name starts with one of these prefixes. The first five
# prefixes are DeepSpeed's.
_FORWARDED = (
    *("MLFLOW", "MV2", "NCCL", "PYTHON", "UCX"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_MODULE_LOADING", "GLOO_", "OMP_NUM_THREADS", "PYTORCH", "TORCH"),
)
_REFUSED = {
    "--autotuning": "zcompile plans its memory by itself",
    "--bind_cores_to_rank": "run the script under numactl, with --no_python",
    "--bind_core_list": "run the script under numactl, with --no_python",
    "--launcher_args": "put ssh's options in ~/.ssh/config",
    "--save_pid": "stop this command itself, which ends the whole job",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, values: object, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {_REFUSED[self.option_strings[0]]}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-H", "--hostfile", type=Path, help=f"lines of 'HOST slots=N' (default: {_HOSTFILE}, or else this host alone)")
    add("-i", "--include", default="", help="the hosts and slots to use, such as a:0,1@b")
    add("-e", "--exclude", default="", help="those to leave out")
    add("--num_nodes", type=_count, help="use the first this many hosts")
    add("--num_gpus", "--num_accelerators", type=_count, help="ranks on each host (default: one for each slot)")
    add("--master_addr", help="the first host's address (default: what `hostname -I` says there)")
    add("--master_port", type=_port, help=f"(default: {_PORT}, or on one host any that is free)")
    add("--max_restarts", "--max-restarts", type=_whole, default=0, help="times to restart the ranks after one fails")
    add("--min_nodes", "--min_elastic_nodes", type=_count, help="restart without lost hosts while this many are left")
    about = f"seconds that ranks get to save after SIGTERM or SIGUSR1 (default: {_SHUTDOWN_SECONDS})"
    add("--shutdown_timeout", "--shutdown-timeout", type=_whole, default=_SHUTDOWN_SECONDS, help=about)
    add("--no_ssh", action="store_true", help="start only this host's ranks; run the command on every host")
    add("--node_rank", type=int, default=-1, help="with --no_ssh, this host's place among the hosts, from 0")
    add("--force_multi", action="store_true", help="use ssh even for one host, which otherwise means this one")
    add("--ssh_port", type=_port)
    add("--no_ssh_check", action="store_true", help="there is no separate check, so this is always so")
    add("--launcher", default="pdsh", help="pdsh or ssh, which both mean ssh")
    add("--venv_script", help="a script to source on each host that ssh reaches")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--module", action="store_true", help="the script is a module, as for python -m")
    kinds.add_argument("--no_python", action="store_true", help="the script is a program")
    about = "run an unedited script whose trainer derives from transformers' Trainer. It implies --no_local_rank"
    add("--trainer", action="store_true", help=about)
    add("--no_local_rank", action="store_true", help="do not pass the script --local_rank=N")
    add("--enable_each_rank_log", metavar="FOLDER", help="write each rank's output to files there")
    levels = ["debug", "info", "warning", "error", "critical"]
    add("--log_level", choices=levels, default="info", help="above info, the hosts are not listed")
    add("-q", "--quiet", action="store_const", const="error", dest="log_level", help="the same as --log_level error")
    for flag in _REFUSED:
        add(flag, action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    add("script", nargs=argparse.REMAINDER, help="the script, and its arguments")


def launch(args: argparse.Namespace) -> int:
    try:
        return _launch(args)
    except (ConfigError, OSError) as error:
        return args.refuse(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _launch(args: argparse.Namespace) -> int:
    args.script = args.script[args.script[:1] == ["--"] :]
    if not args.script:
        raise ConfigError("Name a script to run.")
    if args.trainer and args.no_python:
        raise ConfigError("--trainer needs a Python script or module, so leave out --no_python.")
    if args.launcher.lower() not in ("pdsh", "ssh"):
        raise ConfigError(
            f"--launcher {args.launcher} is not supported. Have it run this command on each host, with --no_ssh."
        )
    chosen = slots.choose(_hosts(args), args.include, args.exclude, args.num_nodes, args.num_gpus)
    if args.no_ssh and not 0 <= args.node_rank < len(chosen):
        raise ConfigError(f"--no_ssh needs a --node_rank from 0 to {len(chosen) - 1}.")
    if args.node_rank >= 0 and not args.no_ssh:
        raise ConfigError("--node_rank needs --no_ssh.")
    if args.min_nodes and args.min_nodes > len(chosen):
        raise ConfigError(f"--min_nodes is {args.min_nodes}, but the hosts number {len(chosen)}.")
    if args.min_nodes and not args.max_restarts:
        raise ConfigError("--min_nodes needs --max_restarts, since the ranks must restart to go on without a host.")
    ssh = Ssh(args.ssh_port, args.venv_script) if (len(chosen) > 1 or args.force_multi) and not args.no_ssh else None
    from_files = files.read_variables()
    first = next(iter(chosen))
    if len(chosen) > 1 and not args.master_addr:
        args.master_addr = ssh.address_of(first) if ssh else first
    nodes = {host: _node(args, chosen, host, from_files) for host in chosen}
    if args.log_level in ("debug", "info") and args.node_rank <= 0:
        counts = ", ".join(f"{len(host_slots)} on {host}" for host, host_slots in chosen.items())
        print(f"zcompile launch: starting ranks, {counts}.", file=sys.stderr)
    if ssh:
        return ssh.run(nodes, args.min_nodes or len(nodes))
    return node.run(list(nodes.values())[max(args.node_rank, 0)])


def _hosts(args: argparse.Namespace) -> dict[str, int]:
    if args.hostfile or _HOSTFILE.is_file():
        return files.read_hostfile(args.hostfile or _HOSTFILE)
    if args.include or args.exclude:  # These flags number slots among all of the host's GPUs, visible or not.
        os.environ.pop(_VISIBLE, None)
    return {"localhost": torch.cuda.device_count() or args.num_gpus or 1}


def _node(args: argparse.Namespace, chosen: dict[str, list[int]], host: str, from_files: dict[str, str]) -> node.Node:
    index = list(chosen).index(host)
    host_slots = chosen[host]
    address = args.master_addr or "127.0.0.1"
    port = args.master_port or _PORT
    flags = [f"--nnodes={args.min_nodes or len(chosen)}:{len(chosen)}", f"--nproc-per-node={len(host_slots)}"]
    flags.append(f"--max-restarts={args.max_restarts}")
    # Only torch's elastic rendezvous restarts the ranks of all hosts together. It numbers the hosts by itself.
    is_elastic = args.max_restarts > 0 and bool(len(chosen) > 1 or args.master_port or args.master_addr)
    if is_elastic:
        endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-conf=is_host={int(not index)}"]
        flags += [f"--local-addr={address}"] * (len(chosen) == 1)
    elif len(chosen) > 1 or args.master_port or args.master_addr:
        flags += [f"--node-rank={index}", f"--master-addr={address}", f"--master-port={port}"]
    else:
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}:0", f"--local-addr={address}"]
    if args.enable_each_rank_log:
        flags += [f"--log-dir={Path(args.enable_each_rank_log).absolute()}", "--redirects=3"]
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    variables["LOCAL_SIZE"] = str(len(host_slots))
    if args.max_restarts:  # Otherwise restarted ranks would find the addresses of the dead ones in the agent's store.
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if not is_elastic or len(chosen) == 1:
        variables |= {"CROSS_RANK": str(index), "CROSS_SIZE": str(len(chosen))}
    if args.include or args.exclude:
        variables[_VISIBLE] = ",".join(map(str, host_slots))
    script, *arguments = args.script
    runner = ["-m", _SWITCH] * args.trainer
    command = [script] if args.no_python else [sys.executable, "-u", *runner, *["-m"] * args.module, script]
    return node.Node(
        flags,
        command,
        arguments,
        not (args.no_local_rank or args.trainer),
        os.getcwd(),
        variables,
        from_files,
        args.shutdown_timeout,
        finds_own_address=is_elastic and len(chosen) > 1,
    )


def _count(text: str) -> int | None:
    """Parse a count. DeepSpeed's -1 stands for all, and gives None."""
    if text != "-1" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return None if text == "-1" else int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 1 to 65535")
    return int(text)
