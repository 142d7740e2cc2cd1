from labelprobe.plots.mechanism import plot_alignment  # noqa: F401
