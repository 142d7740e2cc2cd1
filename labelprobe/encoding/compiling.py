"""From a run's settings, its task and a tokenizer to a Prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Task
from labelprobe.encoding.prompt import Piece, Prompt, common_stem
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from labelprobe.spec import RunSpec
from perturbations import CASES, InputError, LabelForms, Role, Wording, choose_forms
from perturbations.errors import listing
from perturbations.instructions import write_instruction
from perturbations.templates import LABEL_FIELDS, Part, parse_parts

if TYPE_CHECKING:
    from labelprobe.models.heads.head import Head

DEMONSTRATIONS = 4
DEMONSTRATION_CHARACTERS = 200


class Compiler:
    """Compiles one resolved spec. `prompt` is the result; `forms` and `notices` say how it came about."""

    def __init__(self, spec: RunSpec, head: "Head", task: Task, vocabulary: Vocabulary) -> None:
        self.spec, self.head, self.task, self.vocabulary = spec, head, task, vocabulary
        self.wording = Wording.builtin(spec.language or task.language).updated(spec.wording)
        self.slots = len(task.classes) if task.multi_label else 1
        self.wrapping = vocabulary.wrapping(spec.chat_template)
        self.answer_space = self._answer_space()
        self.forms = self._choose_forms()
        self.targets = self._targets()
        self.instruction = self._instruction()
        train, evaluation = self._pieces(spec.layout.train), self._pieces(spec.layout.eval)
        self.prompt = Prompt(
            train,
            evaluation,
            head.read_rule(spec, vocabulary.causal),
            vocabulary.causal,
            self.slots,
            self.targets,
            spec.layout.reliability,
            self._room(train, evaluation),
        )

    @property
    def notices(self) -> list[str]:
        notices: list[str] = []
        if "{paraphrase}" in self.spec.layout.train and not self.task.multi_label:
            notices += self.forms.notices
        if any(self.vocabulary.unknown in ids for piece in self.prompt.train for ids in piece.options):
            notices.append(
                f"The wording holds words unknown to the tokenizer of {self.spec.model}. "
                "Choose a model for this language, or change --language or --wording."
            )
        return notices

    def _parts(self, template: str) -> list[Part]:
        parts = parse_parts(template, self.wording, self.slots)
        answers = [at for at, part in enumerate(parts) if part.is_answer]
        if self.head.fills_slot:
            text_at = next(at for at, part in enumerate(parts) if part.role is Role.TEXT)
            if not answers or (self.vocabulary.causal and answers[0] < text_at):
                raise InputError(
                    f"The {self.spec.head} head needs a {{slot}} or a label after the text, "
                    f"and the template {template!r} has none. Add one, or use --head lab."
                )
        if self.spec.chat_template and answers:
            parts[answers[0]] = replace(parts[answers[0]], text="")  # It opens the assistant's turn.
        return parts

    def _label_space(self, part: Part) -> str:
        return part.text if self.vocabulary.joins_space else ""

    def _answer_space(self) -> str:
        """The space inside the label tokens that are scored: GPT-2's ` 3` and `3` are different tokens."""
        answers = [part for part in self._parts(self.spec.layout.eval) if part.is_answer]
        return self._label_space(answers[0]) if answers else " " * self.vocabulary.joins_space

    def _choose_forms(self) -> LabelForms:
        labels = [part for part in self._parts(self.spec.layout.train) if part.role is Role.LABEL]
        spaces = {self.answer_space, *(self._label_space(part) for part in labels)}

        def tokenize(word: str) -> Ids | None:
            # A form counts as a single token only if it is one however this layout spaces it.
            spellings = [self.vocabulary.phrase(space + word) for space in sorted(spaces)]
            return None if any(self.vocabulary.unknown in ids for ids in spellings) else max(spellings, key=len)

        names, wording = self.task.classes, self.wording
        if self.task.multi_label:
            names = ("0", "1")
            if set(wording.classes) - set(names):
                raise InputError(
                    "In a multi-label task each class is shown as a value, so the wording can give forms "
                    "only for [classes.0] and [classes.1]."
                )
        if not self.head.whole_answer:
            return choose_forms(names, wording, tokenize, self.vocabulary.words())
        own = {name: forms["code"] for name, forms in wording.classes.items() if "code" in forms}
        others = {
            name: {kind: words for kind, words in forms.items() if kind != "code"}
            for name, forms in wording.classes.items()
        }
        forms = choose_forms(names, replace(wording, classes=others), tokenize, self.vocabulary.words())
        return replace(forms, codes=tuple(own.get(name, name) for name in names))

    def _targets(self) -> tuple[Ids, ...]:
        targets = [self.vocabulary.phrase(self.answer_space + code) for code in self.forms.codes]
        if not self.head.whole_answer:
            return tuple(targets)
        unusable = [
            name
            for name, ids in zip(self.task.classes, targets, strict=True)
            if not ids or self.vocabulary.unknown in ids or targets.count(ids) > 1
        ]
        if unusable:
            raise InputError(
                f"The tokenizer cannot tell the answers {listing(unusable)} apart, or does not know them. "
                "Rename them with --class-names."
            )
        return tuple((*ids, self.wrapping.end) for ids in targets)

    def _instruction(self) -> str:
        if self.spec.instruction == "none":
            return ""
        train = self.task.splits["train"]
        shots = train.take(stratified_rows(train, DEMONSTRATIONS))
        examples = [
            (
                " ".join(text.split())[:DEMONSTRATION_CHARACTERS],
                " ".join(self.forms.codes[value] for value in row),
            )
            for text, row in zip(shots.texts, shots.targets, strict=True)
        ]
        codes = None if self.task.multi_label or self.head.whole_answer else self.forms.codes
        return write_instruction(
            self.spec.instruction, self.wording, self.task.classes, codes, examples, self.task.multi_label
        )

    def _pieces(self, template: str) -> tuple[Piece, ...]:
        parts = self._parts(template)
        if self.instruction:
            parts.insert(0, Part(Role.INSTRUCTION, self.instruction))
        pieces = [Piece(Role.SPECIAL, (self.wrapping.before,))]
        turn = [Piece(Role.SPECIAL, (self.wrapping.between,))]
        for at, part in enumerate(parts):
            if part.is_answer and turn:
                pieces.append(turn.pop())
            if part.role is Role.TEXT:
                pieces.append(Piece(Role.TEXT, space=part.text))
            elif part.field:
                pieces += self._answer_or_label(part, parts[at - 1] if at else None)
            else:
                opens = at == 0 and not self.spec.chat_template
                tokenize = self.vocabulary.start if opens else self.vocabulary.phrase
                pieces.append(Piece(part.role, (tokenize(part.text),)))
        pieces += [*turn, Piece(Role.SPECIAL, (self.wrapping.after,))]
        return tuple(piece for piece in pieces if piece.options != ((),))

    def _answer_or_label(self, part: Part, previous: Part | None) -> list[Piece]:
        pieces = []
        space = self._label_space(part)
        if part.text != space and part.slot == 0:
            # This tokenizer keeps the space apart, so it closes the cue, before a slot as before a label.
            role = Role.LEAD if previous is None or previous.role is Role.LEAD else Role.CUE
            pieces.append(Piece(role, (self.vocabulary.phrase(part.text),)))
        options: Sequence[Ids] = [(self.vocabulary.slot,)]
        if part.field in LABEL_FIELDS:
            options = [self.vocabulary.phrase(space + form) for form in self.forms.of(part.field)]
        if part.is_answer and self.head.whole_answer:
            stem = common_stem(self.targets)
            pieces.append(Piece(Role.CUE, (stem,)))
            options = [
                (ids[len(stem) :] if ids[: len(stem)] == stem else ids) or (self.wrapping.end,) for ids in options
            ]
        return [*pieces, Piece(part.role, tuple(options), part.slot, part.is_answer, part.field == "random")]

    def _room(self, *own: tuple[Piece, ...]) -> int:
        """Leave room for the longest form in the longest Case, or the cut itself would give the class away."""
        frames = [*own, *(self._pieces(case.train) for case in CASES)]
        reserved = max(sum(max(map(len, piece.options), default=0) for piece in frame) for frame in frames)
        if self.head.whole_answer:
            reserved += max(map(len, self.targets))
        limit = self.spec.max_length or 0
        if reserved >= limit:
            raise InputError(
                f"The template, instruction and labels need {reserved} tokens, which leaves none for the text "
                f"within {limit}. Shorten them, or raise --max-length if {self.spec.model} allows it."
            )
        return limit - reserved
