"""Run outside the checkout, against an installed wheel: are its data, wording and templates all there?"""

import sys
from importlib.resources import files
from pathlib import Path

import labelprobe as lp
from perturbations import Wording

for package in ("labelprobe", "perturbations"):
    assert Path(files(package)).is_relative_to(sys.argv[1]), f"{package} is not the installed one"
    assert (files(package) / "py.typed").is_file()
assert Wording.builtin("zh").cue
study = lp.perturb(cases=[8], epochs=1, train_per_class=2, eval_rows=5, progress=False)
assert len(study.runs) == 2 and "sortBy" in (study.out / "report.html").read_text()
assert lp.scan(progress=False).verdict == "leak"
repair = lp.repair(study.get(case=8), out="cured", train_rows=8, eval_rows=5, progress=False)
assert repair.before.rows == 5 and Path("cured/repair.html").is_file()
print("The wheel works.")
