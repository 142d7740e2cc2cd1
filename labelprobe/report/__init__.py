"""The page and the tables that people read. Never loads a model."""
