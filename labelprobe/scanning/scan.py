"""`scan`: find the label hidden in a data set, with no model, and write a copy without it."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations, count
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import pyarrow.compute as pc

from labelprobe.data.formats import bare_name, is_data, whole_suffix
from labelprobe.data.loading import TICKETS, DataKeywords, Source
from labelprobe.data.reader import local
from labelprobe.data.table import several
from labelprobe.data.task import Task
from labelprobe.notices import Notice, keeping_notices, log, notices_so_far
from labelprobe.scanning.accepting import AcceptList, save_accepted
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus, read_corpus, scan_source, task_corpus
from labelprobe.scanning.detector import Progress, detect
from labelprobe.scanning.mending import Mend
from labelprobe.scanning.result import FAILING, FailOn, Scan
from labelprobe.scanning.tokenized import with_tokenizer
from labelprobe.scanning.writing import Account, check_free, check_target, write_copy
from perturbations.errors import InputError, option

Location = str | PathLike[str]


@keeping_notices()
def scan(
    data: Any = None,
    *,
    eval: Any = None,
    model: str | None = None,
    max_length: int | None = None,
    trust_remote_code: bool = False,
    mend: Location | None = None,
    save_mend: Location | None = None,
    overwrite: bool = False,
    out: Location | None = None,
    fail_on: FailOn = "leak",
    accept: Location | None = None,
    save_accept: Location | None = None,
    junit: Location | None = None,
    markdown: Location | None = None,
    progress: bool = True,
    **keywords: Unpack[DataKeywords],
) -> Scan:
    """Find what gives the class away in a data set. Nothing is trimmed, normalised or split.

    Args:
        data: anything that `load_task` reads, chosen and rejected replies, or a Task. By default it is the built-in
            support tickets, which are model-written and model-labelled.
        eval: the prompts that the model will be served, without labels.
        model: a Hub id or a folder. The scan then adds what its tokenizer sees.
        max_length: the tokens to which that model's inputs are cut.
        trust_remote_code: run the code that comes with the model.
        mend: where to write a copy without the leaks.
        save_mend: where to save the mend itself. By default it goes beside the copy.
        overwrite: let those two replace what is there. Never the data.
        out: a folder for a page.
        fail_on: the verdict from which the scan has `failed`: "leak", "suspect", "inconclusive" or "never".
        accept: a file of findings that a person has judged. They count in neither the verdict nor the mend.
        save_accept: such a file, new or not, to which this scan's other leaks and suspects are added.
        junit, markdown: files for the findings as JUnit XML, and for a summary.
        progress: show a bar.
        **keywords: those of `load_task`.

    Returns:
        The findings, the verdict and the mend, and the account of the copy if one was written.
    """
    if max_length is not None and (model is None or max_length < 1):
        raise InputError(f"{option('max_length')} is a number of tokens above 0, and needs {option('model')}.")
    if isinstance(data, Task) and (keywords or mend or eval is not None):
        raise InputError("A Task is already read. For these options, give scan the data itself.")
    if fail_on not in FAILING:
        raise InputError(f'{option("fail_on")} takes {", ".join(FAILING)}, not "{fail_on}".')
    source, notices = scan_source(data, keywords), list[Notice]()
    given = {"mend": mend, "save_mend": save_mend, "accept": accept, "save_accept": save_accept}
    given |= {"junit": junit, "markdown": markdown}
    files = _files(given, [source.data, eval, *source.also_eval.values()], overwrite)
    copy, saved, listed = files.get("mend"), files.get("save_mend"), files.get("save_accept")
    judged = AcceptList([path for path in (files.get("accept"), local(listed)) if path])
    command = _mend_command(source, accept)

    with _progress_bar(progress) as tell:
        tell(0.0, "reading")
        scanned = task_corpus(data) if isinstance(data, Task) else read_corpus(source, eval)
        corpus, guessed = scanned.corpus, source.guessed_label if scanned.source else ""
        notices += _logged(logging.WARNING, *scanned.notices)
        if copy:
            check_target(copy, source)
        elif not model and source is not data:
            source.release()  # The tables take more memory than the corpus.
        found = judged.apply(detect(corpus, progress=tell), corpus)
        unchecked = (*scanned.unread, *found.unchecked)
        found = replace(found, unchecked=unchecked, mend_command=command, guessed_label=guessed, fail_on=fail_on)
        if saved:
            found = _with_bared(found, corpus, judged, tell)
        if model:
            tell(1.0, "tokenizing")
            chats = scanned.chat if scanned.source and source.rows.reading.chat else None
            found = with_tokenizer(
                found, corpus, model, max_length=max_length, chats=chats, trust_remote_code=trust_remote_code
            )
            found = judged.apply(found, corpus)
        notices += _logged(logging.WARNING, *judged.notices())
        if copy:
            tell(1.0, "writing")
            found = _with_copy(found, source, copy, judged, notices)
    if saved:
        saved.resolve().parent.mkdir(parents=True, exist_ok=True)
        found.mend.save(saved.resolve())
        notices += _logged(logging.INFO, Notice("mend-saved", path=str(saved)))
    if listed:
        save_accepted(new := found.at("leak") + found.at("suspect"), listed)
        notices += _logged(logging.INFO, Notice("accept-saved", path=str(listed), count=len(new)))
    for name, written in (("junit", found.to_junit), ("markdown", found.to_markdown)):
        if name in files:
            files[name].parent.mkdir(parents=True, exist_ok=True)
            files[name].write_text(written(), encoding="utf-8")
    if out:
        page = replace(found, notices=notices_so_far(*notices)).write_report(Path(out).expanduser())
        notices += _logged(logging.INFO, Notice("scan-page-written", path=str(page)))
    return replace(found, notices=notices_so_far(*notices))


def load_mend(path: Location) -> Mend:
    """A saved mend. Call it on one live input, a text or a row, so that serving matches training."""
    return Mend.load(Path(path).expanduser())


def _logged(level: int, *notices: Notice) -> tuple[Notice, ...]:
    """Python drops what is only information before `keeping_notices` can see it, so the scan keeps its own."""
    for notice in notices:
        log.log(level, notice)
    return notices


def _files(given: Mapping[str, Location | None], sources: Sequence[Any], overwrite: bool) -> dict[str, Path]:
    """The path of each option that has one. None may be the data's, or another option's."""
    files = {name: Path(place).expanduser() for name, place in given.items() if place}
    if "mend" in files:
        files.setdefault("save_mend", _beside(files["mend"]))
    for one, other in combinations(files, 2):
        if files[one].resolve() == files[other].resolve() and {one, other} != {"accept", "save_accept"}:
            raise InputError(f"{option(one)} and {option(other)} name one file. Give each a file of its own.")
    for name, path in files.items():
        if name != "mend" and path.is_dir():
            raise InputError(f"{option(name)} takes a file, and {path} is a folder.")
        if name != "accept":
            # A report is written anew by every run of a pipeline. A file of data is none.
            is_report = "mend" not in name and (path.suffix.lower() == ".xml" or not is_data(path))
            check_free(path, name, sources, overwrite or is_report)
    return files


def _beside(copy: Path) -> Path:
    copy = copy if copy.name not in ("", "..") else copy.resolve()
    return copy.with_name(f"{bare_name(copy)}.mend.json")


def _mend_command(source: Source, accept: Location | None) -> str:
    """The command that reads the data as this scan does, and writes its copy to a free place."""
    if not all(isinstance(data, str | PathLike) for data in (source.data, *source.also_eval.values())):
        return ""
    path = local(source.data)
    words = ["labelprobe", "scan"] if path == TICKETS else ["labelprobe", "scan", str(path or source.data)]
    keywords: dict[str, Any] = {name: value for name, value in source.keywords.items() if name != "raw"}
    keywords["accept"] = accept
    for name, value in keywords.items():
        if isinstance(value, bool):
            words += [f"--{name.replace('_', '-')}"] if value else []
            continue
        values = [f"{key}={each}" for key, each in value.items()] if isinstance(value, Mapping) else several(value)
        for each in [",".join(values)] if values and name == "class_names" else values:
            words += [f"--{name.replace('_', '-')}", each]
    is_inside = path and path.resolve() in (Path.cwd(), *Path.cwd().parents)
    folder = path.resolve().parent if path and is_inside else Path()
    suffix = whole_suffix(path) if path and path.is_file() else ""
    targets = (folder / (f"mended-{number}{suffix}" if number > 1 else f"mended{suffix}") for number in count(1))
    target = next(each for each in targets if not each.exists() and not _beside(each).exists())
    return shlex.join([*words, "--mend", str(target)])


def _with_bared(found: Scan, corpus: Corpus, judged: AcceptList, tell: Progress) -> Scan:
    """The scan with the leaks that its mend lays bare, for as long as mending those changes anything."""
    mended = found.mend.apply(corpus)
    while found.mend:
        left = detect(mended, progress=lambda share, _: tell(share, "checking the mend"), notes=False)
        leaks, bared = found.at("leak"), [each for each in judged.apply(left, mended).at("leak") if each.is_mendable]
        if not bared:
            break
        more = replace(found, findings=(*leaks, *bared, *found.findings[len(leaks) :]))
        again = more.mend.apply(corpus)
        if again.columns == mended.columns or _blank(again) > _blank(mended):  # What fills a whole cell is its content.
            break
        found, mended = more, again
    return found


def _blank(corpus: Corpus) -> int:
    return sum(pc.sum(pc.equal(pc.utf8_trim_whitespace(cells), "")).as_py() or 0 for cells in corpus.columns.values())


def _with_copy(found: Scan, source: Source, copy: Path, judged: AcceptList, notices: list[Notice]) -> Scan:
    """Write the copy, add to `notices` what came of it, and give the scan with its account."""
    account = write_copy(source, found.mend, copy)
    left = _left_in(copy, source, found, judged) if account.rows_changed else found
    listed = (f"{each.level} in {quoted(each.column)}: {each.marker}" for each in left.at("leak") + left.at("suspect"))
    kept = (f"accepted {each.level} in {quoted(each.column)}: {each.marker}" for each, _ in left.accepted)
    account = replace(account, left=(*listed, *kept))
    is_clear = not (left.at("leak") or account.wording_left or account.emptied)
    notices += _logged(logging.INFO if is_clear else logging.WARNING, _written(copy, account, left), *account.details())
    if source.also_eval and found.mend:
        notices += _logged(logging.WARNING, Notice("test-sets-not-copied", names=list(source.also_eval)))
    return replace(found, account=account)


def _left_in(copy: Path, source: Source, found: Scan, judged: AcceptList) -> Scan:
    """A scan of the copy as written. A leak that the mend leaves is in it, even if this search passes it by."""
    config = source.settings.config if local(source.data) else None  # A clone's copy has its card too.
    written = scan_source(copy.resolve(), {**source.keywords, "config": config, "also_eval": None})
    try:
        corpus = read_corpus(written).corpus
    except InputError as error:
        raise InputError(
            f"{copy} is written, but without its markers it cannot be read as the data was: {error}"
        ) from error
    left = judged.apply(detect(corpus, notes=False), corpus)
    again = {(each.column, each.marker) for each in left.findings}
    kept = [each for each in found.at("leak") if each.handle and each.handle.in_content]
    return replace(left, findings=(*(each for each in kept if (each.column, each.marker) not in again), *left.findings))


def _written(copy: Path, account: Account, left: Scan) -> Notice:
    """There is no all-clear where the count finds what the scan does not, or data was copied unread."""
    unread = any(is_data(Path(name)) for name in account.unmended_files)
    if left.at("leak"):
        code = "copy-leaks"
    elif left.verdict == "inconclusive":
        code = "copy-too-small"
    else:
        is_accepted = any(each.level == "leak" for each, _ in left.accepted)
        code = "copy-in-doubt" if account.wording_left or unread or is_accepted else "copy-clean"
    return Notice(code, path=str(copy), changes=account.changes)


@contextmanager
def _progress_bar(show: bool) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (show and (console.is_terminal or console.is_jupyter)),
    ) as bars:
        task = bars.add_task("", total=1.0)
        yield lambda share, what: bars.update(task, completed=share, description="".join(filter(str.isprintable, what)))
