"""The Prompt of a model that was trained elsewhere: words for its tokenizer, then the tokens of what it writes."""

from dataclasses import replace

from labelprobe.data.task import Task
from labelprobe.encoding.compiling import Compiler
from labelprobe.encoding.content import Piece
from labelprobe.encoding.replies import OWN_REPLY
from labelprobe.encoding.served import Serving
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.heads.head import Head
from labelprobe.notices import Notice
from labelprobe.spec import RunSpec
from perturbations import InputError, Role
from perturbations.templates import Part, parse_reply

STAND_IN_TOKENS = 512


class ServedCompiler(Compiler):
    """`speakers` has one for each text column, if the data is chats.

    `skipped` is the padding token of a decoder's classifier.
    """

    def __init__(
        self,
        spec: RunSpec,
        head: Head,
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
        train, evaluation = (self._instructed(spec.layout, training) for training in (True, False))
        tails = None
        if vocabulary.architecture.generates and head.fills_slot:
            (train, train_tail), (evaluation, eval_tail) = self._split(train, True), self._split(evaluation, False)
            tails = train_tail, eval_tail
        serving = Serving(
            tuple(train),
            tuple(evaluation),
            tails,
            self.forms,
            slot=vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.slot),
            limit=self._limit(tails or ()),
            columns=task.text_columns if len(task.text_columns) > 1 else (),
            speakers=(speakers or ("user",)) if spec.chat_template else (),
            pairs=tails is None and not spec.chat_template,
            skipped=skipped,
        )
        self.prompt = replace(self.prompt, serving=serving)

    @property
    def notices(self) -> list[Notice]:
        """Its answers are those that it was taught, so it is no help to be told of better ones."""
        return [notice for notice in super().notices if notice.code != "answers-of-unequal-length"]

    def _split(self, parts: list[Part], training: bool) -> tuple[list[Part], tuple[Piece, ...]]:
        """What the tokenizer is given, and the tokens that follow: a target, a reply, or those from the answer on."""
        pieces: list[Piece] = []
        if self.spec.label_in:
            read, parts = ([], parts) if self.reply else self._stacked(parts)
            pieces.append(Piece(Role.SPECIAL, (self.vocabulary.target_opening,), opens_target=True))
            pieces += self._stack_pieces(read)
        if self.reply:
            return [*parts, Part(Role.CUE, self.joint)], (*pieces, *self._reply_pieces(training))
        if pieces:
            return parts, tuple(pieces)
        first = next(at for at, part in enumerate(parts) if part.is_answer)
        for at, part in list(enumerate(parts))[first:]:
            if not part.field:
                pieces.append(Piece(part.role, (self.vocabulary.phrase(part.text),)))
            elif part.role is not Role.TEXT:  # The model cannot see a field that comes after its answer.
                pieces += self._answer_or_label(part, parts[at - 1], at == len(parts) - 1)
        return parts[:first], tuple(pieces)

    def _limit(self, tails: tuple[tuple[Piece, ...], ...]) -> int:
        """The tokens that are left for what the tokenizer is given."""
        prompt, limit = self.prompt, self.spec.max_length or 0
        if not tails or self.spec.label_in:
            return limit
        if self.reply:
            written = max(prompt.longest_reply, prompt.max_new_tokens) + (self.spec.virtual_tokens or 0)
            return min(limit, self.vocabulary.positions - written) if self.vocabulary.positions else limit
        forced = max(map(prompt.forced, range(prompt.choices)))
        return limit - max(sum(piece.longest for piece in tail) for tail in tails) - forced

    def _reply_parts(self) -> tuple[str, list[Part]]:
        """SFTTrainer puts nothing between a prompt and its completion."""
        spec = self.spec
        if spec.layout.name == OWN_REPLY and spec.layout.reply and not (spec.chat_template or spec.label_in):
            return "", parse_reply(spec.layout.reply, self.wording)
        return super()._reply_parts()

    def _stacked(self, parts: list[Part]) -> tuple[list[Part], list[Part]]:
        """A target is tokenized as any text is, so its first word has a space only if the tokenizer adds one."""
        read, source = super()._stacked(parts)
        if source and read and self.vocabulary.start("a") != self.vocabulary.phrase(" a"):
            read[0] = replace(read[0], text=read[0].text.lstrip(" "))
        return read, source

    def _room(self, *layouts: tuple[Piece, ...]) -> int:
        """Only the verdict's stand-in texts are cut to this, so it need not grow with the model's limit."""
        return min(self.spec.max_length or STAND_IN_TOKENS, STAND_IN_TOKENS)
