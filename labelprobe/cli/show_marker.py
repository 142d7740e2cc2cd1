from labelprobe.cli.examine import show_proof  # noqa: F401
