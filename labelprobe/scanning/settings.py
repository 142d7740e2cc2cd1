"""ScanSettings: the numbers that were chosen for the detector, each with its reason.

The first two groups decide what is reported. The others shape the search, and were chosen on the scan's benchmark.
Numbers that only define a statistic are in `evidence.py`, and those that a stored marker depends on in `markers.py`.
"""

from dataclasses import dataclass
from math import inf, log


@dataclass(frozen=True)
class Priorities:
    """Of two candidates that tell about as much, the one that describes the marker more exactly should be taken.

    So a candidate's bits are multiplied by its priority. White space, a class's name and a slot of symbols have 1.
    """

    worded_slot: float = 1.25
    """A frame with a few values explains all the phrases that they make."""
    block: float = 1.4
    """A header, or two parts together, explain the slots in them."""
    tags: float = 1.15
    """A set of tags explains each of them, and the sign that they start with."""
    phrase: float = 1.1
    """A phrase that stands apart explains the marks and words inside it."""
    plain_phrase: float = 1.05
    """Plain words that were added explain each of them."""
    name_at_an_edge: float = 1.04
    """More exact than a class's name anywhere, and less than a phrase that was grown to its frame."""
    affix: float = 1.02
    """It explains the case of the first letter, and a missing full stop."""
    character: float = 0.95
    """One odd character may be a part of any of the above."""
    characters: float = 0.9
    """A family of them may take in some that are content."""
    word: float = 0.9
    """Words in running text have no place of their own."""
    open_slot: float = 0.9
    """Where nothing bounds many values on one side, their extent is a guess."""
    slot_with_stops: float = 0.8
    """A full stop among a slot's values is the end of the content, in the rows that have no marker."""
    form: float = 0.8
    """Case, spacing, final punctuation and length change with almost any other marker."""
    everyday_mark: float = 0.75
    """One everyday mark at an edge is better told as the final punctuation."""
    in_prose: float = 0.7
    """Capitals or a mark anywhere in the text are better explained by whatever keeps to one place."""


@dataclass(frozen=True)
class ScanSettings:
    """A share is of rows. An excess is the share of a class's rows that have something, less that of the other rows."""

    # Chance
    false_alarm_rate: float = 0.01
    """The chance of any finding in data whose labels are shuffled."""
    searches_per_column: int = 10
    """A column's risk is cut into so many shares. A search takes one, but for those below, and together under ten."""
    slot_risk: float = 3
    """Slots take most, since they can show a marker in a handful of rows."""
    property_risk: float = 1 / 2
    """For all the properties of form together."""
    character_risk: float = 1 / 6
    """For the families of characters, of which up to three groups each are tried."""
    rare_risk: float = 0.1
    """For each search for what is seldom met: digits for letters, affixes, tags, numbers, headers, combinations."""
    phrase_risk_weights: tuple[float, float, float] = (1, 0.3, 0.03)
    """For a phrase that is apart, loose or bare. Most of the risk goes where a weak marker is worth finding."""
    retest_share: float = 1 / 3
    """The share of its threshold that what is beyond chance already must reach in a second test."""
    usual_threshold: float = 9.0
    """The evidence that a search of few rows asks for. Where a strong marker would lack it, nothing is cleared."""
    tested_on_all_classes: int = 30
    """So many of the commonest features are also tested against all classes at once, which is slow."""

    # Levels, as reliabilities
    leak_reliability: float = 0.7
    """From here on, a model gains more from a marker than from most content."""
    leak_apart: float = 0.5
    """For what is no part of the content. Reversed, one of 0.3 cost a model a twentieth of its lead, and of 0.6 40%."""
    strong_reliability: float = 0.9
    """A `clean` scan must have been able to find such a marker, and no better reading of one is looked for."""
    suspect_apart: float = 0.2
    """What stands apart from the content should tell nothing, so little is enough."""
    suspect_named: float = 0.35
    """Texts often name their own topic, and questions of one kind open alike."""
    suspect_ordinary: float = 0.6
    """Everyday punctuation and another script follow the class in most real sets."""
    flawless: float = 0.98
    """Content is hardly ever so regular. The verb that opens a request reaches 0.9."""
    leak_where_it_stands: tuple[tuple[float, float], ...] = ((0.08, 0.9), (0.5, 0.7))
    """Coverages, and the reliability that a leak needs in the rows that it stands in. Between them it is a line.

    Reversed, a line that is never wrong cost a model 6% of its lead on a twentieth of the rows, and 31% on an eighth.
    """
    added_coverage: float = 0.5
    """What was added inside a line is less sure to be no content, so its rows count for this much."""
    suspect_coverage: float = 0.02
    """On so few rows a marker hardly moves a score, but a model can still learn to follow it."""
    suspect_precision: float = 0.8
    """The reliability that it needs in those rows."""
    least_class_share: float = 0.1
    """What is near the content must set at least this share of the classes apart, or else tell them all apart."""
    suspect_alone: float = 0.1
    """One half of a pair, or the options without the question, should tell nothing at all."""
    alone_gap: float = 0.3
    """A text that predicts within this of the weakest input is the task, as a title and its article are."""
    shift_gap: float = 0.25
    """A difference between two splits that makes a marker the dangerous kind."""
    shift_deviations: float = 3
    """In standard errors, so that a small split does not differ by chance."""
    served_gap: float = 0.4
    """The share of a marker's rows that must read otherwise in the served prompts."""
    served_evidence: float = 4
    """Low, since one marker is tested, and it is a finding already."""
    served_presence_gap: float = 0.3
    """From this share on, the served prompts are said to lack it, and not to have other values."""
    demonstrated_often: float = 0.1
    """So many rows among their own demonstrations are a leak, however they came there."""
    demonstrated_rarely: float = 0.01
    """Fewer hardly move a score, and are `suspect` at most."""
    note_excess: float = 0.1
    """An ordinary word with less is not worth a note."""
    most_notes: int = 3
    """So many ordinary words show what the task is about."""
    fewest_of_a_class: int = 8
    """A marker on a smaller class alone may not be beyond chance, which the scan says."""
    fewest_held_out: int = 30
    """A smaller split is not searched for markers of its own."""

    # Shares that many rules use
    agreement: float = 0.95
    """So many rows must have the same next token for a marker to go on. The rest may be typed otherwise."""
    nearly_all: float = 0.9
    """What holds for so many rows is a rule of the data, such as a prompt's own words."""
    most: float = 0.8
    """What holds for so many is usual, as a marker's place at an edge is, though content looks like it elsewhere."""
    enough_others: float = 0.25
    """So many rows without a marker show how the text is written without it."""
    few: float = 0.1
    """What holds for fewer may be an accident of the content."""
    exceptions: float = 0.05
    """So many rows may break a rule, such as that two forms of a marker never meet."""
    stray: float = 0.03
    """In so many rows, content may happen to look like a marker."""
    least_excess: float = 0.15
    """With less, nothing that is often wrong can reach `suspect_apart`, also allowing for the sample's error."""
    fewest_rows: int = 3
    """Two rows share all sorts of things by accident."""
    sentence_words: int = 3
    """From this length on, a run of words is a phrase and not a name."""

    # Samples. They bound the time of a scan, whatever the size of the data.
    sample_rows: int = 3000
    """Candidates come from so many training rows, and are then measured on all."""
    held_out_sample_rows: int = 1000
    """Fewer, since only strong markers are looked for there."""
    sample_bytes: int = 2_000_000
    """Long texts make the sample smaller."""
    fewest_sampled: int = 200
    """But no smaller than this, in which a strong marker still shows."""
    sampled_per_class: int = 30
    """Enough to show a marker on one rare class."""
    sample_overrun: int = 7
    """With very many classes, that may make the sample so many times as large."""
    sample_cells: int = 20_000
    """For a plain column or served prompts, which are cheap to read."""
    glance_rows: int = 500
    """Enough to see how the texts are usually written."""
    glance_characters: int = 600
    """Of each of those texts."""
    checked_rows: int = 150
    """A pattern is tried on so many rows before it is chosen."""
    checked_marked_rows: int = 40
    """And on so many that have the marker, which may be rare."""
    voting_rows: int = 50
    """Enough to see a phrase's usual wording."""
    copies_counted: int = 25
    """Each demonstration that is counted takes a pass over all the prompts."""
    most_meanings: int = 1000
    """The readings that a marker remembers, which keeps a mend file small."""

    # Measuring
    folds: int = 10
    """Of the cross-validation."""
    grouping_distances: tuple[float, ...] = (0.3, 0.5)
    """Classes whose readings are this near, in total variation, are tried as one group."""
    classes_against_rest: int = 3
    """So many of the likeliest classes are tried alone against the rest."""
    grouping_gain: float = 0.05
    """The reliability that grouping must add, beyond its error, since the best of several tries is lucky."""
    regrouping_gain: float = 0.02
    """What a second grouping must add to the first."""
    strong_grouping: float = 0.6
    """A grouping that is stronger may make a leak, so it needs all the evidence by itself."""
    range_counts: tuple[int, ...] = (5, 14, 40, 120)
    """Numbers are cut in two, and then ever finer, by about three each time."""
    rows_per_range: int = 8
    """A range with fewer shows nothing."""
    view_gain: float = 0.03
    """The share of evidence that a less plain way to read a value must add."""
    few_values: int = 10
    """A column with fewer is read whole: its parts can tell no more."""
    part_gain: float = 0.1
    """The reliability that a part of a cell must add to the whole cell's."""

    # Choosing among candidates
    priorities: Priorities = Priorities()
    rounds: int = 4
    """Taking out a marker can lay another bare, so the search is repeated."""
    search_again_from: float = 0.5
    """After a first marker of this reliability. Later rounds take a leak."""
    most_markers: int = 6
    """In one column, unless they are leaks. More would not be read."""
    sure_deviations: float = 2
    """A leak that stays one within so many standard errors is taken before all else."""
    cause_gap: float = 0.15
    """A marker may be this much less reliable than its own side effect."""
    side_effect_left: float = 0.7
    """A side effect keeps less than this share of its reliability once its cause is out."""
    joint_bits: float = 0.8
    """The second part of a marker tells at least this share of what the first does."""
    perfect_reliability: float = 0.97
    """Such markers make too few mistakes to show whether they make the same ones."""

    # Separation
    added_share: float = 0.04
    """Plain words on fewer of the rows are how a small class puts things."""
    added_word_share: float = 0.12
    """The same for one or two words inside a sentence."""
    insertion_distance: float = 0.2
    """Words that were put in at random are mostly under 0.15, and a class's own words over 0.3."""
    word_order: float = 1.15
    """In running text, pairs of words recur at least so many times as often as in a random order."""
    edge_overlap: float = 0.3
    """The share of the words next to an opening or a closing that other texts must open or close with."""
    list_item_words: int = 5
    """Texts with a comma after fewer words, on average, are lists."""

    # Tokens
    words_per_character: float = 0.5
    """Two characters of Chinese say about as much as one word."""
    code_share: float = 0.01
    """A code such as "Q4" that is met so often for each row is a word, and not a number that varies."""

    # Growing a pattern
    longest_walk: int = 400
    """In tokens: a long disclaimer."""
    always_spaced: float = 0.99
    """A space that fewer rows have is optional in the pattern."""
    fewest_to_generalise: int = 5
    """Fewer rows do not show whether a number is fixed, or where a gap ends."""
    most_gaps: int = 11
    """The parts of one marker that may vary: enough for a date, a time and a few names."""
    longest_gap: int = 8
    """In tokens."""
    gap_words: int = 3
    """A gap is usually a name, of so many words at most."""
    gap_slack: int = 10
    """The characters that a gap may have beyond twice the longest that was seen."""
    filling_slack: int = 20
    """The same for a slot's value or a credit, which a live system may fill anew."""
    most_shapes: int = 3
    """Codes of so few shapes are listed in the pattern. With more, any code matches."""
    credit_words: int = 12
    """The longest credit, as after "Photo by". A dateline has half as many."""
    text_per_credit: float = 3
    """The rest of the text is at least so many times as long as its credit."""
    capitalised_text: float = 0.4
    """Where more of all words have a capital, a capital marks no name."""
    stock_phrase: float = 0.03
    """Plain words on fewer of the rows are how a small class puts things, so a mend leaves them."""

    # Slots
    longest_anchor: int = 3
    """In tokens: a key, its colon and a quotation mark."""
    fewest_anchored: int = 6
    """A slot in fewer rows cannot be beyond chance."""
    regular_anchor_depth: int = 8
    """Of an anchor that every row has equally often, so many occurrences are tried from each end."""
    anchor_depth: int = 3
    """The same for any other mark, which the content may have too."""
    longest_value: int = 48
    """In tokens: a sentence or two."""
    slot_coverage: float = 0.98
    """So many rows must have a usual value, where nothing bounds it. Running text has a long tail of rare words."""
    rare_value: float = 0.02
    """The share of a class's rows from which a bounded value is one of its forms."""
    many_values: float = 1.5
    """For each class. With more, the values may run into the content."""
    slot_overlap: float = 1.5
    """The same tokens are proposed at most twice, as a short value and as a long one."""

    # Phrases
    longest_phrase: int = 12
    """In tokens. A longer one is found by its first part, and then grown."""
    most_seeds: int = 200
    """The phrases, or a slot's values, that are looked at one by one."""
    most_phrases: int = 8
    """That are grown in one round. The next round finds any others."""
    phrases_tried: int = 16
    """Of plain words, and again of other phrases. Most prove to be content."""
    most_forms: int = 400
    """Of one marker: several for each of very many classes."""
    forms_tried: int = 1600
    """Most phrases that could be a form are parts of one another."""
    loose_excess: float = 0.25
    """With less, a phrase that nothing parts from the content is not worth growing."""
    word_precision: float = 0.75
    """A word that is right less often leans to no one class."""
    symbol_cohesion: float = 0.3
    """Symbols that are together less often only happen to meet."""
    form_evidence: float = 1
    """A further form needs little, since the first is beyond chance."""
    form_ratio: float = 0.25
    """A further form is at least so common in its class, against the first in its own."""
    form_cover: float = 0.6
    """A marker covers each of its classes at least so well, against the first. Stock phrases cover far less."""
    form_distance: float = 0.4
    """The share of a text by which the places of two forms may differ."""

    # Tags, numbers, headers and combinations
    tag_precision: float = 0.75
    """A tag belongs to a class if it is at least three times as common there as elsewhere."""
    fewest_numbers: int = 12
    """A frame with a number in fewer rows cannot be beyond chance."""
    header_words: int = 8
    """A longer line is no header, but a part of the text with a title."""
    most_parts: int = 16
    """That are tried two at a time."""
    part_values: int = 12
    """A part with more values makes too many combinations to count."""

    # Characters
    most_marks: int = 3
    """The punctuation marks that are tried one by one."""
    most_digits: int = 6
    """Only a few digits look like letters. With more, they are codes."""
    voted_characters: int = 12
    """For so many of a family, the usual way to write them is looked up in the other rows."""
    places_found: int = 400
    """The places of such a character that are found."""
    places_voting: int = 40
    """So many of those are looked up, each with a pass over the texts."""
    letter_context: int = 5
    """The characters on either side that must match: most of a word, to tell which letter belongs there."""
    mark_context: int = 2
    """The same for a mark, which stands between any words."""
    letter_votes: float = 1 / 3
    """The share of the votes that a letter needs. With less, the odd one stands for no single letter."""

    # Affixes
    longest_affix: int = 16
    """In characters."""
    affix_reach: int = 200
    """The characters at each end of a text that supply the known words."""
    affix_share: float = 0.005
    """Rarer beginnings are too many to try."""
    known_stems: float = 0.4
    """The share of the words under an affix that must be known. A sample lacks many real ones."""

    # Echoes and demonstrations
    echo_excess: float = 0.17
    """With less, a class's name is an ordinary word of its rows."""
    unlisted_rows: float = 0.02
    """So many rows may lack a prompt's list of the classes."""
    percent_without_cue: int = 10
    """So many in a hundred prompts may lack the cue, such as "Answer:", that the others end with."""
    demonstration_frame: int = 80
    """In characters: the longest wording before a demonstration's text."""
    answer_reach: int = 300
    """In characters: the farthest that its answer stands after it."""

    @property
    def risk_per_search(self) -> float:
        return self.false_alarm_rate / self.searches_per_column

    @property
    def single_threshold(self) -> float:
        """The evidence that a test needs if it is made once in a scan."""
        return -log(self.risk_per_search)

    def reliability_needed(self, separation: str) -> tuple[float, float]:
        """For `leak`, and for `suspect`."""
        return {
            "apart": (self.leak_apart, self.suspect_apart),
            "added": (self.leak_apart, self.suspect_apart),
            "named": (self.leak_reliability, self.suspect_named),
            "ordinary": (self.flawless, self.suspect_ordinary),
            "woven": (inf, self.flawless),
            "whole": (inf, self.leak_reliability),
        }.get(separation, (self.leak_reliability, self.suspect_apart))

    def sample_size(self, width: float, most: int | None = None) -> int:
        """The rows to sample if each has `width` bytes."""
        return min(most or self.sample_rows, max(self.fewest_sampled, int(self.sample_bytes / max(width, 1))))

    def is_shift(self, difference: float, error: float) -> bool:
        """Whether a difference in reliability, with that standard error, is both large and beyond chance."""
        return abs(difference) >= max(self.shift_gap, self.shift_deviations * error)


DEFAULTS = ScanSettings()
