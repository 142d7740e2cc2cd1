"""`scan`: find the label hidden in a data set, with no model, and write a copy without it."""

import logging
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from labelprobe.data.files import SUFFIXES
from labelprobe.data.loading import DataOptions
from labelprobe.data.sources import OTHER_DATA
from labelprobe.data.table import several
from labelprobe.data.task import Task
from labelprobe.notices import keeping_notices, notices_so_far
from labelprobe.scanning.account import Account
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import Progress, detect
from labelprobe.scanning.mending import Mend
from labelprobe.scanning.reading import TICKETS, Scanned, read_corpus
from labelprobe.scanning.result import Scan
from labelprobe.scanning.writing import check_free, check_target, local, write_copy
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")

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
    progress: bool = True,
    **options: Any,
) -> Scan:
    """Find what gives the class away in anything that `load_task` reads, or in chosen and rejected replies.

    `options` are those of `load_task`, and nothing is trimmed, normalised or split. `eval` has the prompts that the
    model will be served, and `model` adds what its tokenizer sees. `mend` is where to write a copy without the leaks.
    The mend itself is saved beside that copy, or at `save_mend`. Neither replaces a file, unless `overwrite` is set.
    `out` is a folder for a page.
    Without data it scans built-in support tickets, which are model-written and model-labelled.
    """
    if unknown := options.keys() - {each.name for each in fields(DataOptions)}:
        raise InputError(f"scan has no option {listing(sorted(unknown))}.")
    if max_length is not None and (model is None or max_length < 1):
        raise InputError("--max-length is a number of tokens above 0, and needs --model to count them.")
    command = _mend_command(data, options)
    data, given = TICKETS if data is None else data, DataOptions(**options)
    copy = Path(mend).expanduser() if mend else None
    saved = Path(save_mend).expanduser() if save_mend else copy and _beside(copy)
    if copy and saved and copy.resolve() == saved.resolve():
        raise InputError("--mend and --save-mend name one file. The first is the data, and the second how it changed.")
    for option, target in (("--mend", copy), ("--save-mend", saved)):
        if target:
            check_free(target, option, [data, eval, *(given.also_eval or {}).values()], overwrite)
    if saved and saved.is_dir():
        raise InputError(f"--save-mend takes a file, and {saved} is a folder.")

    # Python drops what is only information before it can be kept.
    said = list[str]()

    def say(level: int, notice: str) -> None:
        log.log(level, notice)
        said.append(notice)

    with _bar(progress) as tell:
        tell(0.0, "reading")
        if isinstance(data, Task):
            if options or copy or eval is not None:
                raise InputError("A Task is already read. For these options, give scan the data itself.")
            scanned, (corpus, unread) = None, _of_task(data)
        else:
            scanned = read_corpus(data, given, eval)
            corpus, unread = scanned.corpus, scanned.unread
            for notice in scanned.notices:
                say(logging.WARNING, notice)
            if copy:
                check_target(copy, data, scanned)
            elif not model:
                scanned = None  # The tables take more memory than the corpus.
        found = detect(corpus, progress=tell)
        found = replace(found, unchecked=(*unread, *found.unchecked), mend_command=command)
        if saved:
            found = _with_bared(found, corpus, tell)
        if model:
            tell(1.0, "tokenizing")
            found = _through_tokenizer(found, corpus, scanned, model, max_length, trust_remote_code)
        if copy and scanned:
            tell(1.0, "writing")
            account = write_copy(data, given, scanned, found.mend, copy)
            left = _left_in(copy, given, found) if account.rows_changed else found
            found = replace(found, account=(account := replace(account, left=_listed(left))))
            is_clear = not (left.at("leak") or account.wording_left or account.emptied)
            say(logging.INFO if is_clear else logging.WARNING, _written(copy, account, left))
            if given.also_eval and found.mend:
                say(
                    logging.WARNING,
                    f"The further test sets are not copied: {listing(given.also_eval)}. Apply the saved mend to them.",
                )
    if saved:
        saved.resolve().parent.mkdir(parents=True, exist_ok=True)
        found.mend.save(saved.resolve())
        say(logging.INFO, f"The mend is in {saved}. Apply it to live inputs with labelprobe.load_mend.")
    if out:
        page = replace(found, notices=notices_so_far(*said)).write_report(Path(out).expanduser())
        say(logging.INFO, f"The page is {page}.")
    return replace(found, notices=notices_so_far(*said))


def load_mend(path: Location) -> Mend:
    """A saved mend. Call it on one live input, a text or a row, so that serving matches training."""
    return Mend.load(Path(path).expanduser())


def _of_task(task: Task) -> tuple[Corpus, list[str]]:
    used = [*task.text_columns, *(task.reading.choices_columns if task.reading else ()), "split"]
    others = [
        name
        for name in next(iter(task.splits.values())).fields
        if not f"{name}.".startswith(tuple(f"{own}." for own in used))
    ]
    unread = [f"Of a Task only the text is scanned, not {listing(others)}. Scan the data itself."] * bool(others)
    if not (task.reading and task.reading.raw):
        unread.append("A Task's texts are trimmed, so spaces and line endings round them are not seen.")
    return Corpus.of(task, task.text_columns if len(task.text_columns) > 1 else ()), unread


def _beside(copy: Path) -> Path:
    copy = copy if copy.name not in ("", "..") else copy.resolve()
    return copy.with_name(f"{copy.stem}.mend.json")


def _mend_command(data: Any, options: Mapping[str, Any]) -> str:
    """The command that reads the data as this scan does, and writes its copy to a free place."""
    sources = (
        [data or "", *(options.get("also_eval") or {}).values()] if isinstance(data, str | PathLike | None) else [data]
    )
    if not all(isinstance(source, str | PathLike) for source in sources):
        return ""
    path = TICKETS if data is None else local(data)
    words = ["labelprobe", "scan"] + ([] if data is None else [str(path or data)])
    for name, value in options.items():
        if value is None or name == "raw":
            continue
        values = [f"{key}={each}" for key, each in value.items()] if isinstance(value, Mapping) else several(value)
        for each in [",".join(values)] if name == "class_names" else values:
            words += [f"--{name.replace('_', '-')}", each]
    is_inside = path and path.resolve() in (Path.cwd(), *Path.cwd().parents)
    folder, suffix = (
        path.resolve().parent if path and is_inside else Path(),
        path.suffix if path and path.is_file() else "",
    )
    targets = (folder / f"mended{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
    target = next(each for each in targets if not each.exists() and not _beside(each).exists())
    return shlex.join([*words, "--mend", str(target)])


def _with_bared(found: Scan, corpus: Corpus, tell: Progress) -> Scan:
    """The scan with the leaks that its mend lays bare, for as long as mending those changes anything."""
    mended = found.mend.apply(corpus)
    while found.mend:
        left = detect(mended, progress=lambda share, _: tell(share, "checking the mend"), notes=False)
        leaks, bared = found.at("leak"), [each for each in left.at("leak") if each.is_mendable]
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


def _left_in(copy: Path, given: DataOptions, found: Scan) -> Scan:
    """A scan of the copy as written. A leak that the mend leaves is in it, even if this search passes it by."""
    try:
        written = read_corpus(copy.resolve(), replace(given, config=None, also_eval=None)).corpus
    except InputError as error:
        raise InputError(
            f"{copy} is written, but without its markers it cannot be read as the data was: {error}"
        ) from error
    left = detect(written, notes=False)
    again = {(each.column, each.marker) for each in left.findings}
    kept = [each for each in found.at("leak") if each.handle and each.handle.in_content]
    return replace(left, findings=(*(each for each in kept if (each.column, each.marker) not in again), *left.findings))


def _listed(left: Scan) -> tuple[str, ...]:
    return tuple(
        f"{each.level} in {quoted(each.column)}: {each.marker}" for each in (*left.at("leak"), *left.at("suspect"))
    )


def _written(copy: Path, account: Account, left: Scan) -> str:
    """There is no all-clear where the count finds what the scan does not, or data was copied unread."""
    first, *rest = account.sentences()
    if left.at("leak"):
        verdict = " It STILL LEAKS."
    elif left.verdict == "inconclusive":
        verdict = " It has too few rows for a scan to tell whether it leaks."
    else:
        unread = any(Path(name).suffix.lower() in (*SUFFIXES, *OTHER_DATA) for name in account.unmended_files)
        verdict = "" if account.wording_left or unread else " A scan of it finds no leak."
    return "\n".join([f"Wrote {copy}. {first}{verdict}", *rest])


def _through_tokenizer(
    found: Scan, corpus: Corpus, scanned: Scanned | None, model: str, max_length: int | None, trust_remote_code: bool
) -> Scan:
    from labelprobe.scanning.tokenized import with_tokenizer

    chats = scanned.chat if scanned and scanned.gathered.reading.chat else None
    return with_tokenizer(found, corpus, model, max_length=max_length, chats=chats, trust_remote_code=trust_remote_code)


@contextmanager
def _bar(show: bool) -> Iterator[Progress]:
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
