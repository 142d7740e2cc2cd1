"""TEMPORARY"""

from labelprobe.probing.measuring import attention_table as attention_table
