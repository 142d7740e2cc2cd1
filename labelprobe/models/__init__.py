"""A backbone, a head and a LoRA adapter, with a plain and a packed forward pass."""
