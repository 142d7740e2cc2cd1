"""Other people's training batches, judged before any step is taken. Nothing here needs a layout or a run."""
