from labelprobe.pages.rendering import TextTable, to_csv  # noqa: F401
