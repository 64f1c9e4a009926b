"""The `sparkopt` command. Each subcommand imports what it needs, so `--help` is instant."""

import argparse
import io
import json
import logging
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from sparkopt import __version__, extras
from sparkopt.errors import SparkOptError
from sparkopt.job.secrets import conceal, remember, remembering
from sparkopt.spark import interrupts

_FAULT, _BAD_ARGUMENT, _INTERRUPTED, _TERMINATED = 1, 2, 130, 143
_JAVA_LINE = re.compile(r"\s+at [\w$./<>]+\(|\s+\.\.\. \d+ more|Caused by: |Driver stacktrace")


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it gets the same clean-up as Ctrl-C."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(conceal(message))  # it quotes the arguments


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return conceal(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A known fault is one message, with no stack."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in an ASCII locale
    arguments = sys.argv[1:] if arguments is None else arguments
    with remembering():
        _remember_secrets(arguments)
        return _run(_parser().parse_args(arguments))


def _remember_secrets(arguments: Sequence[str]) -> None:
    """Note the secrets before parsing, since argparse quotes a mistyped argument in its error."""
    for argument, following in pairwise([*arguments, ""]):
        key, equals, value = argument.removeprefix("--set=").partition("=")
        if not key.startswith(("--", "read.", "model.")):
            continue
        if not equals or conceal(argument) != argument:  # `use_token=true` has no secret
            remember({key: value if equals else following})


def _run(args: argparse.Namespace) -> int:
    try:
        with ExitStack() as command:
            _log_to_console(command)
            interrupts.on_sigterm(command, _terminate)
            args.run(args)
    except _Terminated:
        return _report("terminated", _TERMINATED)
    except KeyboardInterrupt:
        return _report("interrupted", _INTERRUPTED)
    except Exception as error:
        message = None if args.debug else _explain(error)
        if message is None:
            if conceal(stack := traceback.format_exc()) == stack:
                raise
            message = stack.rstrip()  # Python would print it with the credentials
        return _report(message, _BAD_ARGUMENT if isinstance(error, ValueError) else _FAULT)
    return 0


def _train(args: argparse.Namespace) -> None:
    extras.require("pydantic", "chardet")
    from sparkopt.job.config import Config
    from sparkopt.job.parsing import load_config
    from sparkopt.job.train import train

    flags = {"data.path": args.data, "data.label": args.label, "output.path": args.output}
    settings = [
        f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in flags.items() if v is not None
    ]
    train(load_config(Config, args.config, [*args.set, *settings]), overwrite=args.overwrite)


def _predict(args: argparse.Namespace) -> None:
    extras.require("pydantic", "chardet")
    from sparkopt.job.config import PredictConfig
    from sparkopt.job.parsing import load_config
    from sparkopt.job.predict import predict

    config = load_config(PredictConfig, None, args.set)
    names = ["column", "overwrite", "trust_code"]
    names += ["batch_size", "on_invalid", "precision", "device", "timeout"]
    predict(args.model, args.data, args.output, config, **{n: getattr(args, n) for n in names})


def _export(args: argparse.Namespace) -> None:
    from sparkopt.checkpoint.weights import load_weights
    from sparkopt.job.export import export
    from sparkopt.optim.checks import require_number
    from sparkopt.storage.uris import local_path

    require_number("--max-file-gb", args.max_file_gb, ends="(]")
    with ExitStack() as held:
        if not (local_path(args.path) and local_path(args.output)):
            from sparkopt.job.session import spark_session

            held.enter_context(spark_session())
        weights, most = load_weights(args.path, args.step), args.max_file_gb * 1e9
        print(*export(weights, args.output, overwrite=args.overwrite, file_bytes=most), sep="\n")


def _inspect(args: argparse.Namespace) -> None:
    extras.require("pydantic", "chardet")
    from sparkopt.job.config import ReadConfig
    from sparkopt.job.output import recover_predictions
    from sparkopt.job.parsing import load_config
    from sparkopt.job.session import spark_session
    from sparkopt.tables import read_table

    read = load_config(ReadConfig, None, args.set).read
    with spark_session() as spark:
        recover_predictions(args.path, spark)
        print(conceal(read_table(spark, args.path, read).describe()))


def _fashion_mnist(args: argparse.Namespace) -> None:
    from sparkopt.job.fashion_mnist import convert

    for split, rows in convert(args.idx_dir, args.output, overwrite=args.overwrite).items():
        print(f"Wrote {rows:,} rows to {args.output / split}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("sparkopt", description="Train PyTorch models on Spark.")
    parser.add_argument("--version", action="version", version=f"sparkopt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        subparser.add_argument("--debug", action="store_true", help="show a fault's whole stack")
        return subparser

    train = command("train", _train, "train a model; with no data, on a cut of Fashion-MNIST")
    train.add_argument("config", nargs="?", metavar="CONFIG.toml")
    train.add_argument("--data", metavar="PATH", help="a file, a folder or a catalog table")
    train.add_argument("--label", metavar="COLUMN", help="the column to predict")
    train.add_argument("--output", metavar="DIR", help="default: a new folder under runs/")

    predict = command("predict", _predict, "write a table with its predictions as Parquet")
    predict.add_argument("model", metavar="DIR", help="the output of `sparkopt train`")
    predict.add_argument("--data", metavar="PATH", required=True, help="the rows to score")
    predict.add_argument("--output", metavar="PATH", required=True, help="a folder for the Parquet")
    predict.add_argument("--column", metavar="NAME", default="prediction", help="the new column")
    predict.add_argument("--batch-size", metavar="ROWS", type=int, default=1024)
    predict.add_argument("--on-invalid", choices=["error", "skip"], default="error")
    predict.add_argument("--precision", choices=["bf16", "fp16"])
    predict.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the task's GPU, if any"
    )
    predict.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="without progress, before it gives up"
    )
    predict.add_argument(
        "--trust-code", action="store_true", help="let the model name functions of any package"
    )

    export = command("export", _export, "write weights as files that other tools load")
    export.add_argument("path", metavar="PATH", help="a checkpoint_dir, or the output of `train`")
    export.add_argument("--output", metavar="DIR", required=True)
    export.add_argument("--step", type=int, help="default: that of the newest checkpoint")
    export.add_argument("--max-file-gb", type=float, default=5, metavar="GB", help="default: 5")

    inspect = command("inspect", _inspect, "show how a file will be read")
    inspect.add_argument("path", metavar="PATH")

    convert = command("fashion-mnist", _fashion_mnist, "turn Fashion-MNIST's files into Parquet")
    convert.add_argument("idx_dir", metavar="IDX_DIR", type=Path, help="holds the four IDX files")
    convert.add_argument("--output", metavar="DIR", type=Path, default="data/fashion-mnist")

    for reader in (train, predict, inspect):
        reader.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="set a config key"
        )
    for writer in (train, predict, export, convert):
        writer.add_argument("--overwrite", action="store_true", help="replace an earlier output")
    return parser


def _log_to_console(owner: ExitStack) -> None:
    logger, handler = logging.getLogger("sparkopt"), logging.StreamHandler()
    if not logger.hasHandlers():  # a calling program may have set up logging
        handler.setFormatter(_Formatter())
        owner.callback(logger.removeHandler, handler)
        owner.callback(logger.setLevel, logger.level)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _explain(error: Exception) -> str | None:
    """The message for a fault that the user can mend, or None for a bug."""
    if isinstance(error, ModuleNotFoundError) and error.name in ("pyspark", "py4j", "pandas"):
        return f'this command needs {error.name}: pip install "sparkopt[spark]"'
    if type(error).__module__.startswith(("py4j", "pyspark")):
        from sparkopt.spark.diagnosis import diagnose

        return str(diagnose(error)).partition("\n")[0]
    if isinstance(error, SparkOptError | ValueError | OSError):
        return "\n".join(line for line in str(error).splitlines() if not _JAVA_LINE.match(line))
    return None


def _report(message: str, status: int) -> int:
    print(f"sparkopt: {conceal(message)}", file=sys.stderr)
    return status
