"""The command line. It imports nothing heavy until a command runs."""

import io
import shlex
import sys

from labelprobe.cli.commands import app
from labelprobe.cli.jobs import arrange
from labelprobe.cli.options import Command
from labelprobe.cli.scan import scan
from labelprobe.experiments.command import COMMAND_LINE

app.command()(scan)
arrange(app)
for command in app.registered_commands:
    command.cls = Command


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that cannot show a class's name.
    COMMAND_LINE.set(shlex.join(["labelprobe", *sys.argv[1:]]))
    app(prog_name="labelprobe")
