"""TEMPORARY"""

from labelprobe.probing.measuring import Scoring as Scoring
from labelprobe.probing.measuring import Trained as Trained
from labelprobe.probing.measuring import label_use_table as label_use_table
from labelprobe.probing.measuring import measured_files as measured_files
from labelprobe.probing.measuring import score_layouts as score_layouts
