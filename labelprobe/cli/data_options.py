"""The options that say how data is read."""

from labelprobe.cli.declaring import Options, option

TEXTS: Options = {
    "text_column": option(str, "The column of texts, where it has no usual name.", "Data", metavar="NAME"),
    "config": option(str, "The configuration of a Hub data set.", "Data", metavar="NAME"),
    "encoding": option(str, "The encoding of a text file.", "Data", metavar="NAME", show_default="UTF-8"),
}
DATA: Options = {
    **TEXTS,
    "label_column": option(str, "The column of labels, where it has no usual name.", "Data", metavar="NAME"),
    "class_names": option(str, "Names in label order (bad,good), or pairs (0=bad,1=good).", "Data", metavar="NAMES"),
    "label_separator": option(str, "What joins the labels of a multi-label row.", "Data", metavar="TEXT"),
}
