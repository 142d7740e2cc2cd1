"""The command line. It imports nothing heavy until a command runs."""

from labelprobe.cli.commands import app


def main() -> None:
    app(prog_name="labelprobe")
