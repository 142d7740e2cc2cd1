"""From a run's settings, its task and a tokenizer to a Prompt: turns of a chat, labels in tokens, and pieces."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from math import ceil
from operator import not_
from typing import TYPE_CHECKING

from labelprobe.data.nesting import REPLY
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import SPLITS, Example, Task
from labelprobe.encoding.content import Piece
from labelprobe.encoding.demonstrations import draw_shots, lettered, shortened, shot_pieces, training_rows
from labelprobe.encoding.generation import THOUGHT_TAGS, Generation
from labelprobe.encoding.prompt import Prompt, Shown, common_stem
from labelprobe.encoding.replies import OWN_REPLY, lacks_gold_replies
from labelprobe.encoding.spelling import Spelling
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from labelprobe.notices import Notice
from labelprobe.spec import RunSpec
from perturbations import CASES, InputError, Layout, Role, Wording
from perturbations.cases import EVALUATION
from perturbations.errors import option
from perturbations.templates import ANSWER_FIELDS, CHOICES, LABEL_FIELDS, Part, field_names, parse_parts, parse_reply
from perturbations.wording import write_instruction

if TYPE_CHECKING:
    from labelprobe.models.heads.head import Head

ROLES = ("system", "user", "assistant")
FEW_SHOT_EXAMPLES = 4  # In the few-shot instruction, unless `shots` gives demonstrations.
REPLY_ALLOWANCE = 1.25  # A model may be a little wordier than the longest gold reply.
REPLIES_CHECKED = 500  # Of each split. They are read back as if the model had written them.
LEAST_TEXT_SHARE = 0.25  # Of a model's tokens. One long reply must not cut every text down to nothing.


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


class Compiler:
    """Compiles one resolved spec. `prompt` is the result; `forms` and `notices` say how it came about."""

    def __init__(self, spec: RunSpec, head: "Head", task: Task, vocabulary: Vocabulary) -> None:
        self.spec, self.head, self.task, self.vocabulary = spec, head, task, vocabulary
        layout, architecture = spec.layout, vocabulary.architecture
        self._check_generation()
        self.wording = Wording.builtin(spec.language or task.language).updated(spec.wording)
        self.slots = len(task.classes) if task.multi_label else 1
        self.wrapping = vocabulary.wrapping(spec.chat_template, turn_roles(task), layout.reply)
        self.read = "before-answer" if layout.reply else head.read_rule(spec, architecture)
        self.joint, self.reply = self._reply_parts()
        answers = [part for part in self.reply or self._stacked(self._parts(layout, False))[0] if part.is_answer]
        spaces = [part.text for part in self._parts(layout, True) if part.role is Role.LABEL]
        space = answers[0].text if answers else " "
        self.spelling = Spelling(task, self.wording, vocabulary, head.whole_answer, space, spaces)
        self.forms, self.targets = self.spelling.forms, self.spelling.targets(self._after_label())
        self.instruction, self.demonstrations = self._instruction(), self._demonstrations()
        if layout.offset and len(vocabulary.phrase(self.wording.trailer)) != 1:
            raise InputError(
                f"An offset repeats the trailer {self.wording.trailer!r}, which is not one token for {spec.model}. "
                f"Choose another in {option('wording')}."
            )
        train, evaluation = self._pieces(layout, True), self._pieces(layout, False)
        room = self._room(train, evaluation)
        self.prompt = Prompt(
            train, evaluation, self.read, architecture, self.slots, self.targets, layout.reliability, room
        )
        self.prompt = replace(self.prompt, coverage=layout.coverage)
        self.gold_replies = self._gold_replies() if spec.generates else []
        if spec.generates:
            self.prompt = self._with_reply_room() if layout.reply else self._with_generation(self.prompt)

    @property
    def notices(self) -> list[Notice]:
        notices, model, prompt = list(self.wrapping.notices), self.spec.model, self.prompt
        if "{paraphrase}" in self.spec.layout.train and not self.task.multi_label and self.forms.name_fault:
            notices.append(Notice(f"class-names-{self.forms.name_fault}", example=self.forms.example))
        worded = [piece for piece in prompt.train if piece.omitted_for is None]
        if any(self.vocabulary.unknown in ids for piece in worded for ids in piece.options):
            notices.append(Notice("wording-unknown-to-tokenizer", model=model))
        if not self.reply and len(lengths := {len(ids) - 1 for ids in self.targets}) > 1:
            notices.append(Notice("answers-of-unequal-length", model=model, least=min(lengths), most=max(lengths)))
        shown = [p for p in prompt.train if p.role is Role.LABEL and not (p.is_answer and self.head.whole_answer)]
        if uneven := [lengths for piece in shown if len(lengths := set(map(len, piece.options))) > 1]:
            notices.append(Notice("labels-of-unequal-length", model=model, least=min(uneven[0]), most=max(uneven[0])))
        if fields := self.spec.layout.reasoning:
            notices.append(Notice("label-read-from-reply", layout=self.spec.layout.name, fields=list(fields)))
        return notices + self._generation_notices()

    def _generation_notices(self) -> list[Notice]:
        """Where a model that wrote the gold replies would be counted wrong."""
        prompt, vocabulary, notices = self.prompt, self.vocabulary, []
        read = [(ids, gold) for ids, gold in self.gold_replies if prompt.parse(vocabulary, ids) == gold]
        if unread := len(self.gold_replies) - len(read):
            share = unread / len(self.gold_replies)
            notices.append(Notice("gold-replies-misread", layout=self.spec.layout.name, share=share))
        if any(prompt.parse(vocabulary, ids[: prompt.max_new_tokens]) != gold for ids, gold in read):
            notices.append(Notice("replies-stopped-early", most=prompt.max_new_tokens))
        return notices

    def _gold_replies(self) -> list[tuple[Ids, int]]:
        """What the model should write, with its class: for rows from all over the task, or without a reply by class."""
        if not self.reply:
            return [(ids, gold) for gold, ids in enumerate(self.targets)]
        splits = [split for split in self.task.splits.values() if not lacks_gold_replies(self.prompt, split)]
        rows = [row for split in splits for row in split.examples[:: ceil(len(split) / REPLIES_CHECKED)]]
        inputs = self.prompt.encode(self.vocabulary, rows, [Shown.everywhere(row.target) for row in rows])
        return [(encoded.ids[encoded.reply :], row.target[0]) for encoded, row in zip(inputs, rows, strict=True)]

    def _check_generation(self) -> None:
        spec, architecture = self.spec, self.vocabulary.architecture
        if not spec.generates:
            return
        subject = "A reply" if spec.layout.reply else option("score", "generate")
        if not architecture.generates:
            raise InputError(
                f"{subject} needs a model that writes, and {spec.model} is an {architecture.name}. "
                "Use a decoder, such as GPT-2, or an encoder-decoder, such as T5."
            )
        if not self.head.fills_slot:
            raise InputError(f"{subject} needs a head that writes. Use {option('head', 'answer')} or voc.")
        if self.task.multi_label:
            raise InputError(f"{subject} names one class, and this task is multi-label.")

    def _reply_parts(self) -> tuple[str, list[Part]]:
        """What ends the prompt, and the reply."""
        layout, vocabulary = self.spec.layout, self.vocabulary
        if not layout.reply:
            return "", []
        if self.spec.chat_template:
            joint, reply = "", self.wrapping.reply
        elif vocabulary.architecture.has_target:  # SentencePiece begins every text with a space.
            joint, reply = "", (" " if vocabulary.start("a") == vocabulary.phrase(" a") else "") + layout.reply.lstrip()
        else:
            joint, reply = layout.joined_reply()
        return joint, parse_reply(reply, self.wording)

    def _after_label(self) -> Ids:
        """The token that shows a whole answer to be over. In a reply that is the next, unless a field follows."""
        spec = self.spec
        if self.reply:
            rest = self.reply[[part.is_answer for part in self.reply].index(True) + 1 :]
            return self.vocabulary.markup(rest[0].text)[: 0 if rest[0].field else 1] if rest else (self.wrapping.end,)
        # Demonstrations end with a line break, and so would a model that has had no training.
        return (self._line_break if spec.shots or spec.method == "frozen" else ()) or (self.wrapping.end,)

    @property
    def _line_break(self) -> Ids:
        """Its token, if an answer stands in running text. A turn or a target has an end token in its place."""
        return () if self.spec.chat_template or self.spec.label_in else self.vocabulary.phrase("\n")[-1:]

    def _parts(self, layout: Layout, training: bool) -> list[Part]:
        parts = layout.parts(self.wording, training, self.slots)
        answers = [at for at, part in enumerate(parts) if part.is_answer]
        if self.head.fills_slot and not layout.reply and self.spec.label_in != "source":
            text_at = next(at for at, part in enumerate(parts) if part.role is Role.TEXT)
            if not answers or self.vocabulary.architecture.horizon(answers[0], len(parts)) <= text_at:
                raise InputError(
                    f"The {self.spec.head} head needs a {{slot}} or a label after the text, and the template "
                    f"{layout.train if training else layout.eval!r} has none. Add one, or use {option('head', 'lab')}."
                )
        if self.spec.chat_template and answers:
            parts[answers[0]] = replace(parts[answers[0]], text=self.wrapping.space)  # It opens the assistant's turn.
        return parts

    def _stacked(self, parts: list[Part]) -> tuple[list[Part], list[Part]]:
        """The parts of the stack that is read, and those of a source, if the model has one."""
        if self.spec.label_in is None:
            return parts, []
        if self.spec.label_in == "source":
            source = [replace(part, is_answer=False) for part in parts if part.role is not Role.SLOT]
            slots = range(self.slots if self.head.fills_slot else 0)
            return [Part(Role.SLOT, " ", "slot", slot, is_answer=True) for slot in slots], source
        # The source is the instruction and the fields up to the next label, with the words between those fields.
        texts = [at for at, part in enumerate(parts) if part.role is Role.TEXT]
        label_at = next((at for at in range(texts[0], len(parts)) if parts[at].field in ANSWER_FIELDS), len(parts))
        inside = range(texts[0], max(at for at in texts if at < label_at) + 1)
        in_source = [at in inside or part.role is Role.INSTRUCTION for at, part in enumerate(parts)]
        return list(compress(parts, map(not_, in_source))), list(compress(parts, in_source))

    def _instruction(self) -> str:
        if self.spec.instruction == "none":
            return ""
        shots: list[Example] = []
        if self.spec.instruction == "few-shot" and not self.spec.shots:
            train = training_rows(self.task, option("instruction", "few-shot"))
            shots = train.take(stratified_rows(train, FEW_SHOT_EXAMPLES)).examples
        codes = self.forms.codes
        examples = [
            (shortened(shot.text) + lettered(shot.choices, codes), " ".join(codes[value] for value in shot.target))
            for shot in shots
        ]
        by_name = self.task.multi_label or self.task.has_choices or self.head.whole_answer
        names = codes if self.task.has_choices else self.task.classes
        return write_instruction(
            self.spec.instruction, self.wording, names, None if by_name else codes, examples, self.task.multi_label
        )

    def _demonstrations(self) -> list[Piece]:
        """They are written as the evaluation template writes a row, or if that has no slot, as the baseline's does."""
        if not self.spec.shots:
            return []
        layout = self.spec.layout
        template = layout.eval if self.reply or "slot" in field_names(layout.eval) else EVALUATION
        asked, reply = parse_parts(template, self.wording, self.slots), []
        if self.reply:
            joint, written = layout.joined_reply()
            asked, reply = [*asked, Part(Role.CUE, joint)], parse_reply(written, self.wording)
        shots = draw_shots(self.spec, self.task)
        return [piece for shot in shots for piece in shot_pieces(shot, asked, reply, self.spelling)]

    def _instructed(self, layout: Layout, training: bool) -> list[Part]:
        parts = self._parts(layout, training)
        return [Part(Role.INSTRUCTION, self.instruction), *parts] if self.instruction else parts

    def _pieces(self, layout: Layout, training: bool) -> tuple[Piece, ...]:
        parts, wrapping = self._instructed(layout, training), self.wrapping
        if layout.reply:
            read, source = ([], parts) if self.spec.label_in else ([*parts, Part(Role.CUE, self.joint)], [])
        else:
            read, source = self._stacked(parts)
        first = self._stack_pieces(source or read)
        at = 1 if self.instruction else 0
        first[at:at] = self.demonstrations
        pieces = [Piece(Role.SPECIAL, (wrapping.before,)), *first, Piece(Role.SPECIAL, (wrapping.after,))]
        if source:
            pieces.append(Piece(Role.SPECIAL, (self.vocabulary.target_opening,), opens_target=True))
            pieces += self._stack_pieces(read)
        if layout.reply:
            pieces += self._reply_pieces(training)
        return tuple(piece for piece in pieces if piece.options != ((),))

    def _stack_pieces(self, parts: Sequence[Part]) -> list[Piece]:
        pieces, turn = [], [Piece(Role.SPECIAL, (self.wrapping.between,))]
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
        return [*pieces, *turn]

    def _reply_pieces(self, training: bool) -> list[Piece]:
        """All of it and its end token, or for evaluation its fixed words up to the label and a slot."""
        pieces: list[Piece] = []
        for part in self.reply:
            if part.is_answer and not training:
                pieces += self._answer_or_label(replace(part, role=Role.SLOT, field="slot"), part, last=True)
                break
            if part.is_answer:
                pieces += self._answer_or_label(part, part, last=True)
            elif not part.field:
                pieces.append(Piece(part.role, (self.vocabulary.markup(part.text),)))
            elif training:
                pieces.append(Piece(Role.TEXT, space=part.text, field=part.field))
        pieces += [Piece(Role.SPECIAL, ((self.wrapping.end,),))] if training else []
        return [replace(piece, in_reply=True) for piece in pieces]

    def _filled(self, part: Part, lists_choices: bool) -> list[Piece]:
        """`{text}` is each text column, and then the choices unless the template has a place for them.

        Each column has an equal share of the part's span.
        """
        if part.field == CHOICES and self.task.has_choices:
            return [self._choices(part.text)] if part.span[1] == 1 else []
        if part.field != "text":
            return [Piece(Role.TEXT, space=part.text, field=part.field or "", span=part.span)]
        columns = self.task.text_columns if len(self.task.text_columns) > 1 else ("",)
        turns, pieces = self.wrapping.between_turns, list[Piece]()
        for at, column in enumerate(columns):
            start, end = (min(1.0, max(0.0, share * len(columns) - at)) for share in part.span)
            if start < end:
                if at and not start:
                    pieces.append(Piece(Role.SPECIAL, (turns[at - 1],)) if turns else self._between_columns())
                pieces.append(Piece(Role.TEXT, space="" if pieces else part.text, field=column, span=(start, end)))
        if self.task.has_choices and not lists_choices and part.span[1] == 1:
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
            end = () if self.reply else self._after_label()  # A reply has its next token already.
            options = [(ids[len(stem) :] if ids[: len(stem)] == stem else ids) or end for ids in options]
        return [*pieces, Piece(part.role, tuple(options), part.slot, part.is_answer, part.field == "random")]

    def _is_unseen(self, options: Sequence[Ids], last: bool) -> bool:
        """Whether the label in the answer's place lies beyond the read position."""
        one_last_token = last and all(len(ids) == 1 for ids in options)
        return self.slots == 1 and (self.read == "before-answer" or (self.read == "before-last" and one_last_token))

    def _room(self, *layouts: tuple[Piece, ...]) -> int:
        """Leave room for the longest form in the longest Case, or the cut itself would give the class away."""
        asked = [tuple(piece for piece in frame if not piece.in_reply) for frame in layouts]
        frames = [*asked, *(self._pieces(case, True) for case in CASES)]
        reserved = max(sum(piece.longest for piece in frame) for frame in frames) + (self.spec.virtual_tokens or 0)
        if self.head.whole_answer:
            reserved += max(map(len, self.targets))
        limit = self.spec.max_length or 0
        fields = max(sum(len(piece.options) or 1 for piece in frame if piece.role is Role.TEXT) for frame in asked)
        if reserved + fields > limit:
            what = "demonstrations" if self.demonstrations else "instruction"
            raise InputError(
                f"The template, {what} and labels need {reserved} tokens, which leaves none for the text "
                f"within {limit}. Shorten them, or raise {option('max_length')} if {self.spec.model} allows it."
            )
        return limit - reserved

    def _with_reply_room(self) -> Prompt:
        """A reply is never cut. Where the model's limit binds, every text gives way alike, whatever its own reply."""
        prompt, spec, limit = self.prompt, self.spec, self.vocabulary.positions
        fixed = sum(piece.longest for piece in prompt.train if piece.in_reply)
        lengths = {
            (name, row): fixed + len(content.ids) - len(content)
            for name, split in self.task.splits.items()
            for row, content in enumerate(prompt.tokenize(self.vocabulary, split.examples, training=True))
        }
        longest = max(length for (name, _), length in lengths.items() if name in SPLITS)
        usual = ceil(REPLY_ALLOWANCE * longest)
        if limit is None:
            return self._with_generation(prompt, longest, usual)
        free = limit - sum(piece.longest for piece in prompt.train if not piece.in_reply) - (spec.virtual_tokens or 0)
        room = min(prompt.room, free - max(longest, spec.max_new_tokens or 0))
        name, row = max(lengths, key=lengths.__getitem__)
        if room < min(prompt.room, LEAST_TEXT_SHARE * limit) or lengths[name, row] > free - room:
            if (spec.max_new_tokens or 0) > lengths[name, row]:
                raise InputError(
                    f"{spec.model} takes {limit:,} tokens, and {option('max_new_tokens', spec.max_new_tokens)} leaves "
                    "too few of them for the text. Lower it."
                )
            places = self.task.splits[name].places
            raise InputError(
                f"{places.describe(row) if places else f'The {name} split, row {row + 1}'}: its reply takes "
                f"{lengths[name, row]:,} tokens, which leaves too few of the {limit:,} of {spec.model} for the text. "
                "A reply is never cut, since it might lose its label. Shorten or remove such rows, or use a model "
                "that takes more."
            )
        return self._with_generation(replace(prompt, room=room), longest, min(usual, free - room))

    def _with_generation(self, prompt: Prompt, longest: int = 0, usual: int = 0) -> Prompt:
        """`usual` is how many tokens the model may write unless the spec says. Without a reply, an answer's."""
        vocabulary, reading = self.vocabulary, self.task.reading

        def decoded(parts: Sequence[Part]) -> str:
            return vocabulary.decode(vocabulary.markup("".join(part.text for part in parts))).strip()

        at = next((at for at, part in enumerate(self.reply) if part.is_answer), 0)
        before, after = self.reply[:at], self.reply[at + 1 :]
        is_own = self.spec.layout.name == OWN_REPLY and reading is not None
        texts = [vocabulary.decode(ids) for ids, _ in self.gold_replies]
        # A demonstration ends with a line break, and so would a reply that follows its pattern.
        ends_line = self.spec.shots and self._line_break and not any("\n" in text for text in texts)
        ends = (self._line_break if ends_line else ()) if self.reply else self._after_label()
        generation = Generation(
            labels=tuple(decoded([Part(Role.LABEL, f" {code}")]) for code in self.forms.codes),
            ends=tuple(dict.fromkeys((self.wrapping.end, vocabulary.slot, *ends))),
            max_new_tokens=self.spec.max_new_tokens or usual or max(map(len, self.targets)),
            longest=longest or max(map(len, self.targets)),
            reasons=bool(self.spec.layout.reasoning),
            cue=decoded([part for part in before[-1:] if not part.field]),
            closing=None if any(part.field for part in after) else decoded(after),
            pattern=(reading.answer_pattern or "") if is_own and reading else "",
        )
        for _, tag in THOUGHT_TAGS:
            if generation.reasons and all(tag in text for text in texts):
                thinking = replace(prompt, generation=replace(generation, end_of_thought=tag))
                if all(thinking.parse(vocabulary, ids) == gold for ids, gold in self.gold_replies):
                    return thinking
        return replace(prompt, generation=generation)
