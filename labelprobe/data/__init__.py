"""Files, Hub sets and tables in memory, read into a Task."""
