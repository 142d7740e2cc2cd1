"""Making and using one run: its plan, its job, and predicting, probing and examining."""
