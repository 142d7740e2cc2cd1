"""The options that say how data is read."""

from labelprobe.cli.declaring import Options, option
from perturbations import InputError

TEXTS: Options = {
    "text_column": option(
        list[str], "The column of texts, where it has no usual name. Repeat it for a pair.", "Data", metavar="NAME"
    ),
    "choices_column": option(
        list[str], "The column that lists a row's options, or repeated, one for each option.", "Data", metavar="NAME"
    ),
    "config": option(str, "The configuration of a Hub data set.", "Data", metavar="NAME"),
    "encoding": option(str, "The encoding of a text file.", "Data", metavar="NAME", show_default="UTF-8"),
}
DATA: Options = {
    **TEXTS,
    "label_column": option(str, "The column of labels, where it has no usual name.", "Data", metavar="NAME"),
    "class_names": option(str, "Names in label order (bad,good), or pairs (0=bad,1=good).", "Data", metavar="NAMES"),
    "label_separator": option(str, "What joins the labels of a multi-label row.", "Data", metavar="TEXT"),
    "answer_pattern": option(
        str, "The part of a reply that is the label, such as 'Answer: (\\w+)'.", "Data", metavar="REGEX"
    ),
    "gold_form": option(
        str, "How the right option is given: key, letter, text, from-0 or from-1.", "Data", metavar="FORM"
    ),
    "also_eval": option(list[str], "A further test set. Repeatable.", "Data", metavar="NAME=FILE"),
    "group_column": option(
        str, "Keep rows with one value here, such as a customer, in one split.", "Data", metavar="NAME"
    ),
    "time_column": option(str, "Hold out the rows that are latest by this column.", "Data", metavar="NAME"),
}


def by_name(items: list[str], flag: str) -> dict[str, str]:
    """Items of the form NAME=VALUE, of which no two may have one name."""
    names = [item.partition("=")[0] for item in items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'--{flag} has "{twice[0]}" twice, and takes one value for it. Give it once.')
    return dict(item.split("=", 1) for item in items)


def data_arguments(values: Options) -> Options:
    """`values`, with the data options as `load_task` takes them. Others, and those already converted, are kept."""
    values = dict(values)
    for name in values.keys() & {"text_column", "choices_column"}:
        if isinstance(values[name], list) and len(values[name]) == 1:
            values[name] = values[name][0]
    if isinstance(values.get("class_names"), str):
        names = [item.strip() for item in values["class_names"].split(",")]
        values["class_names"] = by_name(names, "class-names") if all("=" in n for n in names) else names
    if isinstance(values.get("also_eval"), list):
        sets = [item.partition("=") for item in values["also_eval"]]
        if not all(name and file for name, _, file in sets):
            raise InputError("--also-eval takes a name, an equals sign and a file, as in revised=revised.csv.")
        values["also_eval"] = {name: file for name, _, file in sets}
        if len(values["also_eval"]) < len(sets):
            raise InputError("--also-eval has one name twice. Give each test set its own.")
    return values
