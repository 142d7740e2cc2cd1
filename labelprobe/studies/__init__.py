"""Many runs: designs, grids, the cluster, and the Study that reads them back."""
