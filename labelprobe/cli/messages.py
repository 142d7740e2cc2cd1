from labelprobe.cli.terminal import FAULT_FOUND, print_json, printable, reporting  # noqa: F401
