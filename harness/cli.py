"""The `slipstream` command."""

import argparse
import io
import json
import signal
import sys
from importlib import import_module

from .errors import HarnessError

COMMANDS = ("run", "compare", "check", "tune", "calibrate", "demo", "link", "benchmark", "selftest")


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    """Imports only the command that is asked for, since `selftest` must run with few libraries."""
    parser = argparse.ArgumentParser(prog="slipstream", description="Drive a headless ComfyUI.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = import_module(f".commands.{name}", __package__)
        about = module.__doc__
        # No abbreviations: one that works today would break when a flag is added.
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(execute=module.execute)
        module.add_flags(command)
    return parser


def run_command(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    flags = _parser(arguments).parse_args(arguments)
    try:
        return int(flags.execute(flags))
    except (HarnessError, OSError) as error:
        if getattr(flags, "json", False):
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"slipstream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("slipstream: interrupted", file=sys.stderr)
        return 130


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `finally` stops the server
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # titles outrun Windows' code pages
    return run_command()


if __name__ == "__main__":
    sys.exit(main())
