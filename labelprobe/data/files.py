"""A file's name, bytes and text, whether it is plain, compressed, or the one table in a zip."""

import bz2
import codecs
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO, TextIOWrapper
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

import pyarrow as pa

from labelprobe.data.table import FILE_BYTES
from perturbations.errors import InputError, listing, option

LFS_POINTER = b"version https://git-lfs."
CHUNK = 1 << 24
# A class may be called "license", so those names count in capitals alone.
DOCUMENTATION = re.compile(r"((?i:read_?me)|LICEN[CS]E|COPYING|CITATION|CHANGELOG|NOTICE)(\..*)?|.*\.md")


class Compression(NamedTuple):
    open: Callable[[Path], Any]
    compress: Callable[[bytes], bytes]


COMPRESSIONS = {
    ".gz": Compression(gzip.open, lambda data: gzip.compress(data, mtime=0)),
    ".bz2": Compression(bz2.open, bz2.compress),
    ".xz": Compression(lzma.open, lzma.compress),
    ".zst": Compression(lambda path: pa.input_stream(path, "zstd"), lambda data: pa.compress(data, "zstd", True)),
}
PACKED = (*COMPRESSIONS, ".zip")


def is_packed(path: PurePath) -> bool:
    return path.suffix.lower() in PACKED


def is_clutter(name: str) -> bool:
    """What editors, Excel, Git and file managers leave beside data."""
    return name.startswith((".", "~")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def files_under(folder: Path) -> Iterator[Path]:
    """In order of name, at any depth. Hidden folders such as `.git` are passed by."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not is_clutter(path.name):
            yield from files_under(path)


def unpacked_name(path: Path) -> PurePath:
    """The name that a file has once it is unpacked."""
    if path.suffix.lower() != ".zip":
        return PurePath(path.stem if is_packed(path) else path.name)
    with reading(path), ZipFile(path) as archive:
        return PurePath(_member(archive, path))


def _member(archive: ZipFile, path: Path) -> str:
    files = [member.filename for member in archive.infolist() if not member.is_dir()]
    names = [name for name in files if not any(map(is_clutter, PurePath(name).parts))]
    names = [name for name in names if not DOCUMENTATION.fullmatch(PurePath(name).name)]
    if len(names) != 1:
        raise InputError(
            f"{path} holds {listing(names, 5) or 'no data'}, not one table. Unzip it, and give the folder."
        )
    return names[0]


def check_size(path: Path, size: int) -> None:
    if size > FILE_BYTES:
        raise InputError(
            f"{path} holds {size / 1024**3:.1f} GiB or more, and the limit is {FILE_BYTES // 1024**3} GiB. "
            "Give a sample of it."
        )


def check_downloaded(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in the clone.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuse a file that is too large or is not yet downloaded, and name it in a library's error."""
    try:
        check_size(path, path.stat().st_size)
        check_downloaded(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library has many kinds of error for a damaged file.
        raise InputError(f"{path} is not a readable {path.suffix} file: {error}") from error


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, unpacked."""
    with reading(path):
        if not is_packed(path):
            with path.open("rb") as file:
                yield file
        elif path.suffix.lower() == ".zip":
            with ZipFile(path) as archive:
                yield _unpacked(archive.open(_member(archive, path)), path)
        else:
            yield _unpacked(COMPRESSIONS[path.suffix.lower()].open(path), path)


def _unpacked(stream: Any, path: Path) -> BytesIO:
    data = BytesIO()
    with stream:
        while data.write(stream.read(CHUNK)):
            check_size(path, data.tell())
    data.seek(0)
    return data


def packed_like(path: Path, data: bytes) -> bytes:
    """The bytes of a file like this one that unpacks to `data`."""
    if path.suffix.lower() != ".zip":
        return COMPRESSIONS[path.suffix.lower()].compress(data) if is_packed(path) else data
    out = BytesIO()
    with ZipFile(path) as archive, ZipFile(out, "w") as copy:
        table = _member(archive, path)
        for member in archive.infolist():
            copy.writestr(member, data if member.filename == table else archive.read(member))
    return out.getvalue()


def read_text(path: Path, encoding: str | None, may_be_empty: bool = False) -> str:
    """Line endings stay as they are."""
    with opened(path) as file:
        try:
            text = file.read().decode(encoding or "utf-8-sig")
        except LookupError as error:
            raise InputError(
                f"{option('encoding', encoding)} is unknown. Examples are cp1252, utf-16 and gb18030."
            ) from error
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with {option('encoding')}, "
                "such as cp1252, utf-16 or gb18030."
            ) from error
    if not may_be_empty and (not text or text.isspace()):
        raise InputError(f"{path} is empty.")
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL characters, so it is not {encoding or 'UTF-8'} text. Check {option('encoding')}."
        )
    return text


def rewritten(path: Path, encoding: str | None, change: Callable[[str], str]) -> bytes:
    """A text file's unpacked bytes with its text changed, in its encoding and with its byte-order mark."""
    with opened(path) as file:
        data = file.read()
    # These codecs would choose a byte-order mark and an order of their own. Plain ones leave the file's.
    codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    text = data.decode(codec)
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    return (mark + change(text.removeprefix(mark))).encode(codec)


def lines_of(text: str) -> Iterator[str]:
    """Lines with their endings, as a CSV reader wants them. StringIO would hold four bytes for each character."""
    return TextIOWrapper(BytesIO(text.encode(errors="surrogatepass")), "utf-8", "surrogatepass", newline="")
