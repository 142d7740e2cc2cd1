"""The command line. It imports nothing heavy until a command runs."""

import io
import sys

from labelprobe.cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that cannot show a class's name.
    app(prog_name="labelprobe")
