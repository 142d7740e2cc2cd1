"""Runs and studies: their plans, their jobs, the cluster, and the Study that reads them back."""
