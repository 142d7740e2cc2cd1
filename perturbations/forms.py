"""How a class is written: as its code, its synonym or its paraphrase."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from perturbations.errors import InputError, listing, option
from perturbations.wording import Wording

# The tokens of a label, or None where one of them is the unknown token.
Tokenize = Callable[[str], Sequence[Hashable] | None]


@dataclass(frozen=True)
class LabelForms:
    """Each class's three forms, in class order.

    Class names that are "numbers", "unknown" to the tokenizer or "alike" in it make no paraphrases, and synonyms take
    their place. `name_fault` then says which, and `example` is one such paraphrase.
    """

    codes: tuple[str, ...]
    synonyms: tuple[str, ...]
    paraphrases: tuple[str, ...]
    name_fault: str = ""
    example: str = ""

    def of(self, field: str) -> tuple[str, ...]:
        """The forms that fill a template field."""
        return {"synonym": self.synonyms, "paraphrase": self.paraphrases}.get(field, self.codes)


def choose_forms(
    classes: Sequence[str],
    wording: Wording,
    tokenize: Tokenize = str.split,
    spare_words: Iterable[str] = (),
) -> LabelForms:
    """Pick codes and synonyms that `tokenize` makes single, known and distinct tokens.

    A user's own forms come first, then the wording's candidates, then `spare_words`.
    """
    if unknown := [name for name in wording.classes if name not in classes]:
        raise InputError(f"The wording gives forms for {listing(unknown)}, but the classes are {listing(classes)}.")
    taken: dict[Hashable, str] = {}
    codes = _given_forms("code", classes, wording, tokenize, taken)
    synonyms = _given_forms("synonym", classes, wording, tokenize, taken)
    spare = iter(spare_words)
    reserved = {word.casefold() for word in wording.synonyms}
    spare_codes = (word for word in spare if word.casefold() not in reserved)
    for kind, chosen, candidates in (
        ("code", codes, chain(wording.codes, spare_codes)),
        ("synonym", synonyms, chain(wording.synonyms, spare)),
    ):
        free = _unused_single_tokens(candidates, tokenize, taken)
        for name in classes:
            if name not in chosen:
                chosen[name] = next(free, "")
            if not chosen[name]:
                raise InputError(
                    f"Too few single-token words for {len(classes):,} classes: none is left as the {kind} of "
                    f'"{name}". Use a tokenizer with a larger vocabulary, or list more {kind}s in {option("wording")}.'
                )
    in_order = tuple(synonyms[name] for name in classes)
    paraphrases, fault, example = _paraphrases(classes, in_order, wording, tokenize)
    return LabelForms(tuple(codes[name] for name in classes), in_order, paraphrases, fault, example)


def is_number(name: str) -> bool:
    return re.fullmatch(r"[+-]?\d+(\.\d+)?", name) is not None


def _given_forms(
    kind: str, classes: Sequence[str], wording: Wording, tokenize: Tokenize, taken: dict[Hashable, str]
) -> dict[str, str]:
    given = {name: wording.classes[name][kind] for name in classes if kind in wording.classes.get(name, {})}
    faults = []
    for name, word in given.items():
        tokens, this = tokenize(word), f'the {kind} "{word}" of class "{name}"'
        if not tokens:
            faults.append(f"{this} is unknown to the tokenizer")
        elif len(tokens) > 1:
            faults.append(f"{this} takes {len(tokens)} tokens")
        elif taken.setdefault(tokens[0], this) != this:
            faults.append(f"{this} is the same token as {taken[tokens[0]]}")
    if faults:
        raise InputError(
            f"Codes and synonyms must be single, distinct tokens, but {'; '.join(faults)}. Choose other words, "
            f"or train a decoder on whole class names with {option('head', 'answer')}."
        )
    return given


def _unused_single_tokens(words: Iterable[str], tokenize: Tokenize, taken: dict[Hashable, str]) -> Iterator[str]:
    for word in words:
        tokens = tokenize(word)
        if tokens and len(tokens) == 1 and tokens[0] not in taken:
            taken[tokens[0]] = word
            yield word


def _paraphrases(
    classes: Sequence[str], synonyms: Sequence[str], wording: Wording, tokenize: Tokenize
) -> tuple[tuple[str, ...], str, str]:
    given = {name: forms["paraphrase"] for name, forms in wording.classes.items() if "paraphrase" in forms}
    if unreadable := [name for name, words in given.items() if not tokenize(words)]:
        raise InputError(f"The paraphrase of {listing(unreadable)} holds words unknown to the tokenizer.")
    rest = [name for name in classes if name not in given]
    spellings = [tuple(tokenize(name) or ()) for name in rest]
    fault = ""
    if any(is_number(name) for name in rest):
        fault = "numbers"
    elif not all(spellings):
        fault = "unknown"
    elif len(set(spellings)) < len(spellings):
        fault = "alike"
    paraphrases = tuple(
        given.get(name) or wording.paraphrase.format(name=synonym if fault else name)
        for name, synonym in zip(classes, synonyms, strict=True)
    )
    return paraphrases, fault, paraphrases[classes.index(rest[0])] if fault else ""
