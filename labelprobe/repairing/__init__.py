"""What a marker costs, and curing a model that leans on one."""
