"""`scan`: find the label hidden in a data set, with no model, and write a copy without it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from labelprobe.data.loading import DataOptions
from labelprobe.data.task import Task
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import Progress, detect
from labelprobe.scanning.mending import Mend
from labelprobe.scanning.reading import TICKETS, Scanned, read_corpus
from labelprobe.scanning.result import Scan
from labelprobe.scanning.writing import check_apart, check_target, emptied, write_copy
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")

ROUNDS = 3  # Taking one marker out can bare another.
Location = str | PathLike[str]


def scan(
    data: Any = None,
    *,
    eval: Any = None,
    model: str | None = None,
    max_length: int | None = None,
    trust_remote_code: bool = False,
    mend: Location | None = None,
    save_mend: Location | None = None,
    out: Location | None = None,
    progress: bool = True,
    **options: Any,
) -> Scan:
    """Find what gives the class away in anything that `load_task` reads, or in chosen and rejected replies.

    `options` are those of `load_task`, and nothing is trimmed, normalised or split. `eval` has the prompts that the
    model will be served, and `model` adds what its tokenizer sees. `mend` is where to write a copy without the leaks.
    The mend itself is saved beside that copy, or at `save_mend`. `out` is a folder for a page.
    Without data it scans built-in support tickets, which are model-written and model-labelled.
    """
    if unknown := options.keys() - {each.name for each in fields(DataOptions)}:
        raise InputError(f"scan has no option {listing(sorted(unknown))}.")
    if max_length is not None and (model is None or max_length < 1):
        raise InputError("--max-length is a number of tokens above 0, and needs --model to count them.")
    data, given = TICKETS if data is None else data, DataOptions(**options)
    copy = Path(mend).expanduser() if mend else None
    saved = Path(save_mend).expanduser() if save_mend else copy and _beside(copy)
    for option, target in (("--mend", copy), ("--save-mend", saved)):
        if target:
            check_apart(target, option, [data, eval, *(given.also_eval or {}).values()])
    if copy and saved and copy.resolve() == saved.resolve():
        raise InputError("--mend and --save-mend name one file. The first is the data, and the second how it changed.")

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
                log.warning(notice)
            if copy:
                check_target(copy, data, scanned)
            elif not model:
                scanned = None  # The tables take more memory than the corpus.
        found = detect(corpus, progress=tell)
        found = replace(found, unchecked=(*unread, *found.unchecked))
        if saved:
            found, mended, left = _mended(found, corpus, tell)
        if model:
            tell(1.0, "tokenizing")
            found = _through_tokenizer(found, corpus, scanned, model, max_length, trust_remote_code)
        if copy and scanned:
            tell(1.0, "writing")
            rows = write_copy(data, scanned, mended, copy)
            _say_written(copy, rows, _checked(copy, given, corpus, mended, left) if rows or found.mend else left, given)
            for column, count in emptied(corpus, mended).items():
                log.warning(f'The mend leaves "{column}" empty in {count:,} rows, since the marker was all it held.')
    if saved:
        saved.parent.mkdir(parents=True, exist_ok=True)
        log.info(f"The mend is in {found.mend.save(saved)}. Apply it to live inputs with labelprobe.load_mend.")
    if out:
        log.info(f"The page is {found.write_report(Path(out).expanduser())}.")
    return found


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


def _mended(found: Scan, corpus: Corpus, tell: Progress) -> tuple[Scan, Corpus, Scan]:
    """The scan with any leaks that its mend bares, the mended corpus, and a scan of that."""
    mended, left = corpus, found
    for turn in range(ROUNDS if found.mend else 0):
        mended = found.mend.apply(corpus)
        left = detect(mended, progress=lambda share, _: tell(share, "checking the mend"), notes=False)
        if not left.mend or turn == ROUNDS - 1 or emptied(mended, left.mend.apply(mended)):
            break
        leaks = found.at("leak")
        bared = [each for each in left.at("leak") if each.handle]
        found = replace(found, findings=(*leaks, *bared, *found.findings[len(leaks) :]))
    return found, mended, left


def _checked(copy: Path, given: DataOptions, corpus: Corpus, mended: Corpus, left: Scan) -> Scan:
    """A scan of the copy as it was written. That is `left`, if it reads back as the mended corpus."""
    try:
        written = read_corpus(copy, replace(given, config=None, also_eval=None)).corpus
    except InputError as error:
        raise InputError(
            f"{copy} is written, but without its markers it cannot be read as the data was: {error}"
        ) from error
    changed = [name for name, cells in mended.columns.items() if cells is not corpus.columns[name]]
    if all(name in written.columns and written.columns[name].equals(mended.columns[name]) for name in changed):
        return left
    return detect(written, notes=False)


def _say_written(copy: Path, rows: int, left: Scan, given: DataOptions) -> None:
    wrote = f"Wrote {copy}, with {rows:,} {'row' if rows == 1 else 'rows'} changed."
    if leaks := left.at("leak"):
        log.warning(f"{wrote} It STILL LEAKS. " + " ".join(f"{each.message} {each.mend}" for each in leaks))
    else:
        suspects = " What is only suspect is left as it was." if left.at("suspect") else ""
        log.info(f"{wrote} A scan of it finds no leak.{suspects}")
    if given.also_eval and rows:
        log.warning(f"The further test sets are not copied: {listing(given.also_eval)}. Apply the saved mend to them.")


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
