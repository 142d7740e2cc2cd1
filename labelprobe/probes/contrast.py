"""TEMPORARY"""

from labelprobe.probing.contrast import Contrast as Contrast
from labelprobe.probing.contrast import Predict as Predict
from labelprobe.probing.contrast import conditions_table as conditions_table
from labelprobe.probing.contrast import ranked as ranked
