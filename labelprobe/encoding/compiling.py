"""From a run's settings, its task and a tokenizer to a Prompt: turns of a chat, labels in tokens, and pieces."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING

from labelprobe.data.nesting import REPLY
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Example, Task
from labelprobe.encoding.content import Piece
from labelprobe.encoding.prompt import Prompt, common_stem
from labelprobe.encoding.served import Serving
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from labelprobe.notices import Notice
from labelprobe.spec import RunSpec
from perturbations import CASES, InputError, LabelForms, Role, Wording, choose_forms
from perturbations.errors import listing, option
from perturbations.templates import CHOICES, LABEL_FIELDS, Part, parse_parts
from perturbations.wording import write_instruction

if TYPE_CHECKING:
    from labelprobe.models.heads.head import Head

ROLES = ("system", "user", "assistant")
DEMONSTRATIONS = 4
DEMONSTRATION_CHARACTERS = 200
STAND_IN_TOKENS = 512


def in_turns(task: Task) -> Task:
    """The task with a text column for each turn before the reply, if all its chats have the same turns."""
    if not task.reading or task.reading.chat != "messages" or len(task.text_columns) != 1:
        return task
    splits = list(task.splits.values())
    chat = task.text_columns[0]
    turns = [name for name in splits[0].fields if name.startswith(f"{chat}.") and name != f"{chat}.{REPLY}"]
    if len(turns) < 2:
        return task
    if not all(map(_role, turns)):
        return replace(task, notices=(*task.notices, Notice("chats-have-other-roles")))
    if not all(all(split.fields.get(name, [""])) for split in splits for name in turns):
        return replace(task, notices=(*task.notices, Notice("chats-differ-in-turns")))
    return replace(task, text_columns=tuple(turns))


def turn_roles(task: Task) -> tuple[str, ...]:
    """Who speaks in each text column. Any other text is one turn from the user."""
    roles = tuple(map(_role, task.text_columns))
    is_chat = task.reading and task.reading.chat == "messages" and len(roles) > 1 and all(roles)
    return roles if is_chat else ("user",)


def _role(column: str) -> str:
    role = column.rpartition(".")[2].partition("_")[0]
    return role if role in ROLES else ""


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

    def targets(self, end: int) -> tuple[Ids, ...]:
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
        return tuple((*ids, end) for ids in targets)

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


class Compiler:
    """Compiles one resolved spec. `prompt` is the result; `forms` and `notices` say how it came about."""

    def __init__(self, spec: RunSpec, head: "Head", task: Task, vocabulary: Vocabulary) -> None:
        self.spec, self.head, self.task, self.vocabulary = spec, head, task, vocabulary
        self.wording = Wording.builtin(spec.language or task.language).updated(spec.wording)
        self.slots = len(task.classes) if task.multi_label else 1
        self.wrapping = vocabulary.wrapping(spec.chat_template, turn_roles(task))
        self.read = head.read_rule(spec, vocabulary.architecture)
        space = next((part.text for part in self._parts(spec.layout.eval) if part.is_answer), " ")
        spaces = [part.text for part in self._parts(spec.layout.train) if part.role is Role.LABEL]
        self.spelling = Spelling(task, self.wording, vocabulary, head.whole_answer, space, spaces)
        self.forms, self.targets = self.spelling.forms, self.spelling.targets(self.wrapping.end)
        self.instruction = self._instruction()
        train, evaluation = self._pieces(spec.layout.train), self._pieces(spec.layout.eval)
        room, reliability = self._room(train, evaluation), spec.layout.reliability
        self.prompt = Prompt(
            train, evaluation, self.read, vocabulary.architecture, self.slots, self.targets, reliability, room
        )

    @property
    def notices(self) -> list[Notice]:
        notices, model = list(self.wrapping.notices), self.spec.model
        if "{paraphrase}" in self.spec.layout.train and not self.task.multi_label and self.forms.name_fault:
            notices.append(Notice(f"class-names-{self.forms.name_fault}", example=self.forms.example))
        if any(self.vocabulary.unknown in ids for piece in self.prompt.train for ids in piece.options):
            notices.append(Notice("wording-unknown-to-tokenizer", model=model))
        if len(lengths := {len(ids) - 1 for ids in self.targets}) > 1:
            notices.append(Notice("answers-of-unequal-length", model=model, least=min(lengths), most=max(lengths)))
        shown = [p for p in self.prompt.train if p.role is Role.LABEL and not (p.is_answer and self.head.whole_answer)]
        if uneven := [lengths for piece in shown if len(lengths := set(map(len, piece.options))) > 1]:
            notices.append(Notice("labels-of-unequal-length", model=model, least=min(uneven[0]), most=max(uneven[0])))
        return notices

    def _parts(self, template: str) -> list[Part]:
        parts = parse_parts(template, self.wording, self.slots)
        answers = [at for at, part in enumerate(parts) if part.is_answer]
        if self.head.fills_slot:
            text_at = next(at for at, part in enumerate(parts) if part.role is Role.TEXT)
            if not answers or self.vocabulary.architecture.horizon(answers[0], len(parts)) <= text_at:
                raise InputError(
                    f"The {self.spec.head} head needs a {{slot}} or a label after the text, "
                    f"and the template {template!r} has none. Add one, or use {option('head', 'lab')}."
                )
        if self.spec.chat_template and answers:
            parts[answers[0]] = replace(parts[answers[0]], text=self.wrapping.space)  # It opens the assistant's turn.
        return parts

    def _instruction(self) -> str:
        if self.spec.instruction == "none":
            return ""
        shots: list[Example] = []
        if self.spec.instruction == "few-shot":
            if (train := self.task.splits.get("train")) is None:
                raise InputError(
                    f"{option('instruction', 'few-shot')} takes its examples from a train split, and there is none."
                )
            shots = train.take(stratified_rows(train, DEMONSTRATIONS)).examples
        codes = self.forms.codes
        examples = [
            (
                " ".join(shot.text.split())[:DEMONSTRATION_CHARACTERS]
                + "".join(f"\n{code}. {choice}" for code, choice in zip(codes, shot.choices, strict=False)),
                " ".join(codes[value] for value in shot.target),
            )
            for shot in shots
        ]
        by_name = self.task.multi_label or self.task.has_choices or self.head.whole_answer
        names = codes if self.task.has_choices else self.task.classes
        return write_instruction(
            self.spec.instruction, self.wording, names, None if by_name else codes, examples, self.task.multi_label
        )

    def _instructed(self, template: str) -> list[Part]:
        parts = self._parts(template)
        return [Part(Role.INSTRUCTION, self.instruction), *parts] if self.instruction else parts

    def _pieces(self, template: str) -> tuple[Piece, ...]:
        parts = self._instructed(template)
        pieces = [Piece(Role.SPECIAL, (self.wrapping.before,))]
        turn = [Piece(Role.SPECIAL, (self.wrapping.between,))]
        for at, part in enumerate(parts):
            if part.is_answer and turn:
                pieces.append(turn.pop())
            if part.role is Role.TEXT:
                pieces += self._filled(part, lists_choices=any(other.field == CHOICES for other in parts))
            elif part.field:
                pieces += self._answer_or_label(part, parts[at - 1] if at else None, at == len(parts) - 1)
            else:
                opens = at == 0 and not self.spec.chat_template
                tokenize = self.vocabulary.start if opens else self.vocabulary.phrase
                pieces.append(Piece(part.role, (tokenize(part.text),)))
        pieces += [*turn, Piece(Role.SPECIAL, (self.wrapping.after,))]
        return tuple(piece for piece in pieces if piece.options != ((),))

    def _filled(self, part: Part, lists_choices: bool) -> list[Piece]:
        """`{text}` is each text column, and then the choices unless the template has a place for them."""
        if part.field == CHOICES and self.task.has_choices:
            return [self._choices(part.text)]
        if part.field != "text":
            return [Piece(Role.TEXT, space=part.text, field=part.field or "")]
        first, *rest = self.task.text_columns if len(self.task.text_columns) > 1 else [""]
        pieces = [Piece(Role.TEXT, space=part.text, field=first)]
        turns = [Piece(Role.SPECIAL, (ids,)) for ids in self.wrapping.between_turns]
        for between, column in zip(turns or repeat(self._between_columns()), rest, strict=False):
            pieces += [between, Piece(Role.TEXT, field=column)]
        if self.task.has_choices and not lists_choices:
            pieces += [self._between_columns(), self._choices("")]
        return pieces

    def _between_columns(self) -> Piece:
        if separator := self.vocabulary.pair_separator:
            return Piece(Role.SPECIAL, (separator,))
        return Piece(Role.CUE, (self.vocabulary.phrase("\n"),))

    def _choices(self, space: str) -> Piece:
        letters = [f"{chr(10) if at else space}{code}." for at, code in enumerate(self.forms.codes)]
        return Piece(Role.TEXT, tuple(map(self.vocabulary.phrase, letters)), field=CHOICES)

    def _answer_or_label(self, part: Part, previous: Part | None, last: bool) -> list[Piece]:
        forms = self.forms.of(part.field or "")
        apart = self.spelling.all_apart(forms)
        options: Sequence[Ids] = [self.vocabulary.phrase(part.text + form) for form in forms]
        single = [self.spelling.ids(form, part.text) for form in forms]
        if apart:
            options = single
        elif self.spelling.apart and part.is_answer and self._is_unseen(single, last):
            # An unseen label stands where a code is predicted, after the code's space, and must stay unseen.
            bare = [self.vocabulary.phrase(form) for form in forms]
            apart, options = True, bare if self._is_unseen(bare, last) else single
        pieces = []
        if apart and part.text and part.slot == 0:
            role = Role.LEAD if previous is None or previous.role is Role.LEAD else Role.CUE
            pieces.append(Piece(role, (self.vocabulary.phrase(part.text),)))
        if part.field not in LABEL_FIELDS:
            options = [(self.vocabulary.slot,)]
        if part.is_answer and self.head.whole_answer:
            stem = common_stem(self.targets)
            pieces.append(Piece(Role.CUE, (stem,)))
            options = [
                (ids[len(stem) :] if ids[: len(stem)] == stem else ids) or (self.wrapping.end,) for ids in options
            ]
        return [*pieces, Piece(part.role, tuple(options), part.slot, part.is_answer, part.field == "random")]

    def _is_unseen(self, options: Sequence[Ids], last: bool) -> bool:
        """Whether the label in the answer's place lies beyond the read position."""
        one_last_token = last and all(len(ids) == 1 for ids in options)
        return self.slots == 1 and (self.read == "before-answer" or (self.read == "before-last" and one_last_token))

    def _room(self, *layouts: tuple[Piece, ...]) -> int:
        """Leave room for the longest form in the longest Case, or the cut itself would give the class away."""
        frames = [*layouts, *(self._pieces(case.train) for case in CASES)]
        reserved = max(sum(piece.longest for piece in frame) for frame in frames)
        if self.head.whole_answer:
            reserved += max(map(len, self.targets))
        limit = self.spec.max_length or 0
        fields = max(sum(len(piece.options) or 1 for piece in frame if piece.role is Role.TEXT) for frame in layouts)
        if reserved + fields > limit:
            raise InputError(
                f"The template, instruction and labels need {reserved} tokens, which leaves none for the text "
                f"within {limit}. Shorten them, or raise {option('max_length')} if {self.spec.model} allows it."
            )
        return limit - reserved


class ServedCompiler(Compiler):
    """For a model that was trained elsewhere. `speakers` has one for each text column, if the data is chats.

    `skipped` is the padding token of a decoder's classifier.
    """

    def __init__(
        self,
        spec: RunSpec,
        head: "Head",
        task: Task,
        vocabulary: Vocabulary,
        speakers: tuple[str, ...] = (),
        skipped: int | None = None,
    ) -> None:
        if not vocabulary.tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {spec.model} does not say which characters a token covers, so a label cannot be "
                "found among the tokens. Give one that is built on the tokenizers library."
            )
        super().__init__(spec, head, task, vocabulary)
        train, evaluation = map(self._instructed, (spec.layout.train, spec.layout.eval))
        tails, limit, several = None, spec.max_length or 0, task.text_columns if len(task.text_columns) > 1 else ()
        if vocabulary.architecture.generates and head.fills_slot:
            (train, train_tail), (evaluation, evaluation_tail) = map(self._split_at_answer, (train, evaluation))
            tails = train_tail, evaluation_tail
            forced = max(map(self.prompt.forced, range(self.prompt.choices)))
            limit -= max(sum(piece.longest for piece in tail) for tail in tails) + forced
        serving = Serving(
            tuple(train),
            tuple(evaluation),
            tails,
            self.forms,
            slot=vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.slot),
            limit=limit,
            columns=several,
            speakers=(speakers or ("user",)) if spec.chat_template else (),
            pairs=tails is None and not spec.chat_template,
            skipped=skipped,
        )
        self.prompt = replace(self.prompt, serving=serving)

    def _split_at_answer(self, parts: list[Part]) -> tuple[list[Part], tuple[Piece, ...]]:
        """What the model is given, and the tokens from its answer on. It cannot see a field that comes later."""
        first = next(at for at, part in enumerate(parts) if part.is_answer)
        pieces: list[Piece] = []
        for at, part in list(enumerate(parts))[first:]:
            if not part.field:
                pieces.append(Piece(part.role, (self.vocabulary.phrase(part.text),)))
            elif part.role is not Role.TEXT:
                pieces += self._answer_or_label(part, parts[at - 1], at == len(parts) - 1)
        return parts[:first], tuple(pieces)

    def _room(self, *layouts: tuple[Piece, ...]) -> int:
        """Only the verdict's stand-in texts are cut to this, so it need not grow with the model's limit."""
        return min(self.spec.max_length or STAND_IN_TOKENS, STAND_IN_TOKENS)
