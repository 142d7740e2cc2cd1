"""What is known of a pretrained model without its weights: tokenizer, architecture and revision."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from traceback import extract_tb
from typing import Any

from labelprobe.encoding.architectures import Architecture, architecture_of
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.notices import first_line
from labelprobe.spec import digest
from perturbations import InputError
from perturbations.errors import option

MODEL_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".safetensors", ".bin")
LARGE_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A language model. `location` is a Hub id or an absolute path."""

    location: str
    revision: str
    architecture: Architecture
    max_length: int | None
    config: Any
    vocabulary: Vocabulary
    options: dict[str, Any]

    @property
    def language_model_class(self) -> Any:
        return self.architecture.language_model_class(self.config)


def open_pretrained(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Pretrained:
    """Read a model's config and tokenizer. With `revision`, refuse any other content."""
    folder = Path(name).expanduser()
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(f"There is no model folder {name}. Say where it is with {option('model')}.")
    if not folder.is_dir():
        return _open(name, revision or _hub_revision(name), trust_remote_code)
    if not (folder / "config.json").is_file():
        raise InputError(f"The folder {name} has no config.json. Give a folder written by save_pretrained.")
    found = _folder_revision(folder)
    if revision not in (None, found):
        raise InputError(f"The files in {name} are not those of the model that this run was trained on.")
    return _open(str(folder.resolve()), found, trust_remote_code)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Keep Transformers quiet while it loads, and turn its many kinds of failure into a short message."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not isinstance(error, TypeError):
            raise InputError(
                f"{name} comes with code of its own. If you trust it, allow it with "
                f"{option('trust_remote_code', True)}."
            ) from error
        cause = first_line(error)
        if any("transformers_modules" in frame.filename for frame in extract_tb(error.__traceback__)):
            raise InputError(
                f"The code that comes with {name} fails under Transformers {version('transformers')}: {cause}\n"
                "It was probably written for Transformers 4. Use a copy of the model that is saved for one of "
                "Transformers' own classes; docs/data.md says how for mGTE."
            ) from error
        raise InputError(f"Cannot load {name}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@lru_cache(maxsize=8)
def _open(location: str, revision: str, trust_remote_code: bool) -> Pretrained:
    from transformers import AutoConfig, AutoTokenizer

    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    if not Path(location).is_dir():
        options["revision"] = revision
    with loading(location):
        config = AutoConfig.from_pretrained(location, **options)
        architecture_of(location, config)  # Its refusal says more than a tokenizer's would.
        tokenizer = AutoTokenizer.from_pretrained(location, **options)
    return describe_model(location, revision, config, tokenizer, **options)


def describe_model(location: str, revision: str, config: Any, tokenizer: Any, /, **options: Any) -> Pretrained:
    architecture = architecture_of(location, config)
    limit, rows = _max_length(config, tokenizer), getattr(config.get_text_config(), "vocab_size", None)
    vocabulary = Vocabulary(tokenizer, architecture, rows, limit, getattr(config, "decoder_start_token_id", None))
    return Pretrained(location, revision, architecture, limit, config, vocabulary, options)


def _max_length(config: Any, tokenizer: Any) -> int | None:
    text_config = config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return tokenizer.model_max_length if tokenizer.model_max_length < 10**9 else None
    # RoBERTa and its kin count positions from after the padding id, and make their table two rows longer.
    return positions - 2 if positions % 8 == 2 and getattr(text_config, "pad_token_id", None) == 1 else positions


def _hub_revision(name: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        # Only the config is fetched. The cache files it under its commit, also when offline.
        return Path(hf_hub_download(name, "config.json")).parent.name
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f'"{name}" is not a folder, is not in the local cache, and could not be fetched from the Hugging Face '
            "Hub. Check its spelling and the network, or give a model folder."
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f'"{name}" is neither a folder nor a model that you can read on the Hugging Face Hub. Check its '
            "spelling; an id looks like distilbert/distilgpt2."
        ) from error


def _folder_revision(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILES and path.is_file())
    return digest([(path.name, _file_hash(path.resolve(), _stamp(path.stat()))) for path in files])


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _file_hash(path: Path, stamp: tuple[int, int, int]) -> str:
    """A changed file has another `stamp`. A large file's hash is kept on disk, since reading it may take minutes."""
    from huggingface_hub import cached_assets_path

    kept = None
    if stamp[0] >= LARGE_BYTES:
        with suppress(OSError, ValueError):  # Nothing is kept yet, or the cache cannot be written.
            kept = cached_assets_path("labelprobe", subfolder="hashes") / digest(str(path), stamp)
            if found := re.fullmatch(r"[0-9a-f]{64}", kept.read_text()):
                return found[0]
    with path.open("rb") as file:
        hashed = hashlib.file_digest(file, "sha256").hexdigest()
    if kept:
        with suppress(OSError):
            kept.write_text(hashed)
    return hashed
