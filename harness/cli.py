"""The `slipstream` command."""

import argparse
import io
import json
import signal
import sys

from .commands import benchmark, calibrate, check, compare, demo, link, run, tune
from .errors import HarnessError

COMMANDS = {
    "run": run,
    "compare": compare,
    "check": check,
    "tune": tune,
    "calibrate": calibrate,
    "demo": demo,
    "link": link,
    "benchmark": benchmark,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slipstream", description="Drive a headless ComfyUI.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # No abbreviations: one that works today would break when a flag is added.
        about = module.__doc__
        module.add_flags(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    return parser


def run_command(arguments: list[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    try:
        return int(COMMANDS[flags.command].execute(flags))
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
