"""The `convengine` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import convengine
from convengine.cli import cache, diagnosis, models, tuning
from convengine.cli.output import Output
from convengine.cli.workloads import PASSES
from convengine.config import Config
from convengine.errors import ConfigError, ConvEngineError, printable
from convengine.ir.notation import EXAMPLE
from convengine.ir.tensor import ALL_DTYPES, Layout

_Command = Callable[[argparse.Namespace, Config, Output], int]


def _batches(text: str) -> list[int]:
    if not all(part.strip().isdecimal() and int(part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of batch sizes such as 1,8")
    return [int(part) for part in text.split(",")]


def _passes(text: str) -> Sequence[str]:
    names = PASSES if text == "all" else text.split(",")
    if not set(names) <= set(PASSES):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'all', or a list of {', '.join(PASSES)}")
    return names


class _Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises if it cannot print its help, where argparse would hide the failure."""

    def _print_message(self, message: str, file: Any = None) -> None:
        (file or sys.stderr).write(message)


def _parser() -> argparse.ArgumentParser:
    # These may stand before or after the command, so they have no defaults that could override each other.
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--config", type=Path, help="a TOML config (default: the environment's)")
    common.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser = _Parser("convengine", description=convengine.__doc__, parents=[common])
    parser.add_argument("--version", action="version", version=convengine.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(group: Any, name: str, run: _Command, summary: str) -> Any:
        command = group.add_parser(name, help=summary, description=summary, parents=[common])
        command.set_defaults(run=run)
        return command

    tune = add(commands, "tune", tuning.tune, "tune a workload's or an ONNX model's layers ahead of time")
    tune.add_argument("workload", type=Path, help="a JSON workload, or a model whose name ends in .onnx")
    tune.add_argument("--batch", type=_batches, help="batch sizes, such as 1,8 (default: the file's)")
    tune.add_argument(
        "--passes", type=_passes, default=PASSES[:1], help=f"all, or some of {','.join(PASSES)}"
    )
    tune.add_argument("--dtype", choices=list(ALL_DTYPES), help="default: the file's")
    tune.add_argument("--layout", choices=list(map(str, Layout)), default=str(Layout.ROW_MAJOR))
    tune.add_argument("--prepacked", action="store_true", help="for forward calls on prepacked weights")
    explain = add(commands, "explain", tuning.explain, "show one problem's candidates, or a model's steps")
    explain.add_argument(
        "problem", nargs="+", help=f"a model whose name ends in .onnx, or such as: {EXAMPLE}"
    )
    for command in (tune, explain):
        command.add_argument(
            "--shape",
            type=models.parse_shape,
            action="append",
            default=[],
            metavar="NAME=SHAPE",
            help="for each of a model's inputs that has open extents, such as x=1x3x224x224",
        )
    add(commands, "doctor", diagnosis.doctor, "list devices, backends and libraries, and why any is unusable")
    check = add(commands, "check", diagnosis.check, "run the conformance suite on a backend")
    check.add_argument("backend")
    for command in (tune, explain, check):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: that of the first backend)")

    manage = commands.add_parser("cache", help="manage the stored selections", parents=[common])
    actions = manage.add_subparsers(required=True, metavar="ACTION")
    add(actions, "list", cache.list_, "list the stored selections")
    export = add(actions, "export", cache.export, "write the stored selections as JSON")
    export.add_argument("file", type=Path, nargs="?", help="default: standard output")
    add(actions, "import", cache.import_, "add an export's selections").add_argument("file", type=Path)
    add(actions, "clear", cache.clear, "remove all stored selections")
    diff = add(actions, "diff", cache.diff, "show where devices chose different kernels for one problem")
    diff.add_argument(
        "files", type=Path, nargs="*", help="exports or selection files; with fewer than two, the cache too"
    )
    return parser


def _complain(kind: str, message: object) -> None:
    with contextlib.suppress(OSError):
        print(f"convengine: {kind}: {printable(message)}", file=sys.stderr)


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
            sys.stdout.reconfigure(errors="backslashreplace")  # A layer's name may be outside the locale.
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            config = Config.load(arguments.config) if "config" in arguments else Config.from_environment()
            return int(arguments.run(arguments, config, Output("json" in arguments)))
    finally:
        sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status.

    That is 0, or 1 if something did not tune or conform, or 2 for bad input or output that fails.
    """
    try:
        if sys.stdout is None:
            raise ConfigError("the output cannot be written: it is closed")
        return _run(argv)
    except ConvEngineError as error:
        _complain("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        with contextlib.suppress(OSError):  # What is still buffered would fail again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # As after `| head`.
            return 1
        _complain("error", f"{error.filename or 'the output cannot be written'}: {error.strerror}")
        return 2
