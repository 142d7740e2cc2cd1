from labelprobe.experiments.executing import Machine as Machine
