"""Finding the label hidden in data, with no model. `detector.detect` is the way in, and `settings` has its numbers."""
