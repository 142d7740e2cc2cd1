"""Spelling: each class's forms in one tokenizer's tokens."""

from collections.abc import Collection
from dataclasses import replace

from labelprobe.data.task import Task
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from perturbations import InputError, LabelForms, Wording, choose_forms
from perturbations.errors import listing, option


class Spelling:
    """`space` goes before the answer, and `spaces` before the labels of a training input.

    GPT-2 makes one token of " 3", and SmolLM2 two. Where all codes come `apart` from their space like that, the space
    is a token of the cue. Otherwise it stays in the label, and a code must be one token with it.
    """

    def __init__(
        self, task: Task, wording: Wording, vocabulary: Vocabulary, whole: bool, space: str, spaces: Collection[str]
    ) -> None:
        self.task, self.wording, self.vocabulary, self.whole = task, wording, vocabulary, whole
        self.space, self.spaces = space, sorted({space, *spaces})
        self.apart = not vocabulary.joins_space
        self.forms = self._choose_forms()
        if self.apart and " " in self.spaces and not self.all_apart(self.forms.codes):
            self.apart = False
            self.forms = self._choose_forms()

    def all_apart(self, forms: Collection[str]) -> bool:
        lone = self.vocabulary.phrase(" ")
        spellings = [self.vocabulary.phrase(f" {form}") for form in forms]
        return self.apart and all(ids[: len(lone)] == lone and ids != lone for ids in spellings)

    def ids(self, form: str, space: str) -> Ids:
        """Without the space, if that is apart."""
        ids = self.vocabulary.phrase(space + form)
        return ids[len(self.vocabulary.phrase(space)) :] if space and self.all_apart([form]) else ids

    def targets(self, end: Ids) -> tuple[Ids, ...]:
        """Each class's code; a whole answer is followed by `end`."""
        targets = [self.ids(code, self.space) for code in self.forms.codes]
        if not self.whole:
            return tuple(targets)
        unusable = [
            name
            for name, ids in zip(self.task.classes, targets, strict=True)
            if not ids or self.vocabulary.unknown in ids or targets.count(ids) > 1
        ]
        if unusable:
            raise InputError(
                f"The tokenizer cannot tell the answers {listing(unusable)} apart, or does not know them. "
                f"Rename them with {option('class_names')}."
            )
        if not end and any(ids != other and other[: len(ids)] == ids for ids in targets for other in targets):
            raise InputError(
                "One class's name is the beginning of another's, and nothing in the reply shows where the label ends. "
                "Put fixed words, such as a full stop, after {label}."
            )
        return tuple(ids + end for ids in targets)

    def _tokenize(self, word: str) -> Ids | None:
        # A form counts as a single token only if it is one however this layout spaces it.
        spellings = [self.ids(word, space) for space in self.spaces]
        return None if any(self.vocabulary.unknown in ids for ids in spellings) else max(spellings, key=len)

    def _choose_forms(self) -> LabelForms:
        names, wording = self.task.classes, self.wording
        if self.task.multi_label:
            names = ("0", "1")
            if set(wording.classes) - set(names):
                raise InputError(
                    "In a multi-label task each class is shown as a value, so the wording can give forms "
                    "only for [classes.0] and [classes.1]."
                )
        if self.task.has_choices:  # The options' letters.
            lettered = {name: {"code": name, **wording.classes.get(name, {})} for name in names}
            wording = replace(wording, classes={**wording.classes, **lettered})
        if not self.whole:
            return choose_forms(names, wording, self._tokenize, self.vocabulary.words())
        given = {name: forms["code"] for name, forms in wording.classes.items() if "code" in forms}
        others = {
            name: {kind: words for kind, words in forms.items() if kind != "code"}
            for name, forms in wording.classes.items()
        }
        forms = choose_forms(names, replace(wording, classes=others), self._tokenize, self.vocabulary.words())
        return replace(forms, codes=tuple(given.get(name, name) for name in names))
