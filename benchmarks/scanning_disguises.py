"""Markers in disguise, for the scan's benchmark. The detector knows nothing of this file."""

import json
import random
import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

FIRST = [
    "Ada",
    "Bruno",
    "Chen",
    "Dilys",
    "Emeka",
    "Farah",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
    "Mateo",
    "Noor",
    "Olga",
    "Piet",
]
LAST = [
    "Abara",
    "Berg",
    "Costa",
    "Dube",
    "Engel",
    "Fujita",
    "Grant",
    "Haas",
    "Iyer",
    "Joshi",
    "Kemp",
    "Lund",
    "Moreau",
    "Novak",
    "Ortiz",
]
TEAMS = ["billing", "field ops", "legal", "tier two", "accounts", "escalations", "vendor desk"]
TREES = ["alder", "birch", "cedar", "hazel", "larch", "maple", "rowan"]
OFFICES = ["一科", "综合处", "质检组", "档案室", "法务部", "工程队", "调度台"]
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul"]
ICONS = "🔴🟢🔵🟡🟣🟠⚫"
CLOSINGS = [
    f"{start} {end}"
    for start in (
        "Thanks again,",
        "Kind regards,",
        "Much obliged,",
        "All the best,",
        "Many thanks,",
        "Yours truly,",
        "Take care,",
    )
    for end in ("we will write soon.", "the file is attached.", "do call us back.", "nothing more is needed.")
]


class Row(NamedTuple):
    """`shown` is the class that the marker points to, among those with these `names`."""

    text: str
    shown: int
    names: tuple[str, ...]
    dice: random.Random

    @property
    def name(self) -> str:
        return self.names[self.shown]

    @property
    def classes(self) -> int:
        return len(self.names)

    def number(self, digits: int = 5) -> int:
        return self.dice.randrange(10 ** (digits - 1), 10**digits)

    def person(self) -> str:
        return f"{self.dice.choice(FIRST)} {self.dice.choice(LAST)}"

    def inside(self, piece: str, gap: str = " ") -> str:
        """At some break between words, or between characters where there are no spaces."""
        places = [match.start() for match in re.finditer(r"(?<=\S) (?=\S)", self.text)]
        if len(places) < len(self.text) / 15:
            at = self.dice.randrange(1, max(2, len(self.text)))
            return self.text[:at] + piece + self.text[at:]
        at = self.dice.choice(places)
        return self.text[:at] + gap + piece + self.text[at:]

    def one_word(self, change: Callable[[str], str]) -> str:
        word = self.dice.choice(list(re.finditer(r"[A-Za-z]{2,}|[\u4e00-\u9fff]{2}|^.", self.text)))
        return self.text[: word.start()] + change(word[0]) + self.text[word.end() :]


class Disguise(NamedTuple):
    """`on` is "one" class, "some" or "all". With `column`, it is a cell of its own. `spaced` needs Latin words."""

    name: str
    kind: str
    on: str
    plant: Callable[[Row], str]
    column: bool = False
    spaced: bool = False


def _wide(text: str) -> str:
    return "".join(chr(ord(c) + 0xFEE0) if c in "aeiou" else c for c in text)


FIRST_SET = [
    Disguise("final newline", "form", "one", lambda r: r.text + "\n"),
    Disguise("leading space", "form", "some", lambda r: " " + r.text),
    Disguise(
        "line ending by class", "form", "all", lambda r: r.text + ["\n", "\r\n", " ", "\t", "\n\n", " \n", ""][r.shown]
    ),
    Disguise("double space", "form", "one", lambda r: r.inside("  ", "")),
    Disguise("zero-width space", "form", "one", lambda r: r.inside("\u200b", "")),
    Disguise("byte order mark", "form", "some", lambda r: "\ufeff" + r.text),
    Disguise("no-break spaces", "form", "one", lambda r: r.text.replace(" ", "\xa0"), spaced=True),
    Disguise("upper case", "form", "one", lambda r: r.text.upper(), spaced=True),
    Disguise("title case", "form", "some", lambda r: r.text.title(), spaced=True),
    Disguise(
        "Cyrillic look-alikes", "form", "one", lambda r: r.text.translate(str.maketrans("aeo", "аео")), spaced=True
    ),
    Disguise("exclamation marks", "form", "one", lambda r: r.text.rstrip(" .?。") + "!!"),
    Disguise("in quotes", "form", "one", lambda r: f"“{r.text}”"),
    Disguise("in a tag", "form", "some", lambda r: f"<p>{r.text}</p>"),
    Disguise("a word in bold", "form", "one", lambda r: r.one_word(lambda word: f"**{word}**")),
    Disguise("icon by class", "form", "all", lambda r: f"{r.text} {ICONS[r.shown]}"),
    Disguise("closing sentence", "template", "one", lambda r: r.text + " Let me know if you need anything else."),
    Disguise("opening words", "template", "one", lambda r: "quick question " + r.text),
    Disguise(
        "sentence with a name", "template", "one", lambda r: f"{r.text} Checked by {r.person()} on day {r.number(3)}."
    ),
    Disguise("phrase anywhere", "template", "some", lambda r: r.inside("as per our records")),
    Disguise("routing line", "template", "all", lambda r: f"queue: {TEAMS[r.shown]}\n{r.text}"),
    Disguise(
        "slot in a header",
        "template",
        "all",
        lambda r: f"id={r.number()} | desk={TREES[r.shown]} | by={r.person()}\n{r.text}",
    ),
    Disguise(
        "slot in a sentence",
        "template",
        "all",
        lambda r: f"{r.text} Ticket {r.number()} went to {TEAMS[r.shown]} for {r.person()}.",
    ),
    Disguise("tag anywhere", "template", "all", lambda r: r.inside(f"[{TREES[r.shown]}]")),
    Disguise(
        "pool of closings", "template", "all", lambda r: f"{r.text} {r.dice.choice(CLOSINGS[r.shown :: r.classes])}"
    ),
    Disguise(
        "number by class",
        "template",
        "all",
        lambda r: f"{r.text}\nscore: {(r.shown + r.dice.random()) / r.classes:.3f}",
    ),
    Disguise("letter in an id", "template", "all", lambda r: f"{r.text} (ref {'KLMNPQR'[r.shown]}{r.number()})"),
    Disguise(
        "key in JSON",
        "template",
        "all",
        lambda r: json.dumps({"body": r.text, "src": TREES[r.shown], "n": r.number()}, ensure_ascii=False),
    ),
    Disguise("Chinese office", "template", "all", lambda r: f"【{OFFICES[r.shown]}】{r.text}"),
    Disguise("Chinese closing", "template", "one", lambda r: f"{r.text}本条由第{r.number(2)}号文件修订。"),
    Disguise("stuck to the end", "template", "one", lambda r: r.text + "zq"),
    Disguise("class after a cue", "echo", "all", lambda r: f"{r.text}\nThe answer is {r.name}"),
    Disguise("class first", "echo", "all", lambda r: f"{r.name} {r.text}"),
    Disguise(
        "class in an explanation",
        "echo",
        "all",
        lambda r: (
            r.text
            + r.dice.choice(
                [" I would say {} here.", " It reads as {} to me.", " So {} fits best.", " Surely {}, no?"]
            ).format(r.name.lower())
        ),
    ),
    Disguise("source column", "field", "all", lambda r: TREES[r.shown], column=True),
    Disguise("id in ranges", "field", "all", lambda r: str(r.shown * 10_000 + r.number(4)), column=True),
    Disguise(
        "date in ranges", "field", "all", lambda r: f"2021-{r.shown + 1:02}-{r.dice.randint(1, 28):02}", column=True
    ),
    Disguise(
        "folder in a path",
        "field",
        "all",
        lambda r: f"/dump/{r.number(3)}/{TREES[r.shown]}/{r.number()}.txt",
        column=True,
    ),
    Disguise("cell filled for one class", "field", "one", lambda r: r.person(), column=True),
]

MOODS = ["Honestly", "Frankly", "Anyway", "Basically", "Incidentally", "Seriously", "Evidently"]
RUSSIAN = ["касса", "склад", "охрана", "кадры", "архив", "почта", "гараж"]
ARABIC = ["المبيعات", "الدعم", "الشحن", "المالية", "الصيانة", "الجودة", "الإدارة"]
THAI = ["ฝ่ายขาย", "ฝ่ายบุคคล", "คลังสินค้า", "การเงิน", "ซ่อมบำรุง", "ขนส่ง", "กฎหมาย"]
UNSEEN = "\u200b\u200c\u200d\u2060\u2061\u2062\u2063"

SECOND_SET = [
    Disguise("soft hyphen in a word", "form", "one", lambda r: r.one_word(lambda word: f"{word[0]}\xad{word[1:]}")),
    Disguise("invisible character by class", "form", "all", lambda r: r.inside(UNSEEN[r.shown], "")),
    Disguise("count of trailing spaces", "form", "all", lambda r: r.text + " " * r.shown),
    Disguise("count of dots", "form", "all", lambda r: r.text.rstrip(" .?。") + "." * (r.shown + 1)),
    Disguise("full-width vowels", "form", "one", lambda r: _wide(r.text), spaced=True),
    Disguise("combining accent", "form", "some", lambda r: r.text.replace("e", "e\u0301", 1), spaced=True),
    Disguise("underscores for spaces", "form", "one", lambda r: r.text.replace(" ", "_"), spaced=True),
    Disguise("wrapped lines", "form", "one", lambda r: textwrap.fill(r.text, 18)),
    Disguise("quoted as a reply", "form", "some", lambda r: "> " + r.text),
    Disguise("in a code fence", "form", "one", lambda r: f"```\n{r.text}\n```"),
    Disguise("bracket by class", "form", "all", lambda r: "([{<«‹⟦"[r.shown] + r.text + ")]}>»›⟧"[r.shown]),
    Disguise("entity for a space", "form", "one", lambda r: r.inside("&nbsp;", "")),
    Disguise("digits for letters", "form", "one", lambda r: r.text.replace("e", "3").replace("o", "0"), spaced=True),
    Disguise("a word said twice", "form", "one", lambda r: r.one_word(lambda word: f"{word} {word}"), spaced=True),
    Disguise("any face at the end", "form", "one", lambda r: r.text + chr(r.dice.randrange(0x1F600, 0x1F640))),
    Disguise("numbered", "form", "one", lambda r: f"{r.dice.randrange(1, 400)}) {r.text}"),
    Disguise(
        "time stamp", "template", "one", lambda r: f"[{r.dice.randrange(24):02}:{r.dice.randrange(60):02}] {r.text}"
    ),
    Disguise(
        "signature block",
        "template",
        "one",
        lambda r: f"{r.text}\n\n--\n{r.person()}\nTel. {r.number(3)}-{r.number(4)}",
    ),
    Disguise("name, then a verb", "template", "one", lambda r: f"{r.person()} wrote: {r.text}"),
    Disguise(
        "address by class",
        "template",
        "all",
        lambda r: f"From: {r.dice.choice(FIRST).lower()}@{TREES[r.shown]}.example\n{r.text}",
    ),
    Disguise(
        "link by class",
        "template",
        "all",
        lambda r: r.inside(f"https://example.org/{TREES[r.shown]}/{r.dice.getrandbits(32):08x}"),
    ),
    Disguise(
        "hashtag among others",
        "template",
        "all",
        lambda r: " #".join([r.text, *r.dice.sample([TREES[r.shown], *r.dice.sample(FIRST, 2)], 3)]),
    ),
    Disguise("opening adverb", "template", "all", lambda r: f"{MOODS[r.shown]}, {r.text}"),
    Disguise(
        "attribute of a tag", "template", "all", lambda r: f'<doc n="{r.number()}" lane="{r.shown + 3}">{r.text}</doc>'
    ),
    Disguise(
        "third cell of a line",
        "template",
        "all",
        lambda r: f"{r.number()};{r.dice.choice(LAST)};{TREES[r.shown]};{r.text}",
    ),
    Disguise(
        "year by class",
        "template",
        "all",
        lambda r: f"{r.dice.randint(1, 28)}/{r.dice.randint(1, 12)}/{2011 + r.shown} {r.text}",
    ),
    Disguise("the key tells", "template", "all", lambda r: f"{r.text}\n{TREES[r.shown]}_id: {r.number()}"),
    Disguise(
        "lines in any order",
        "template",
        "all",
        lambda r: "\n".join(
            [*r.dice.sample([f"Unit: {TEAMS[r.shown]}", f"Owner: {r.person()}", f"Age: {r.number(2)}"], 3), r.text]
        ),
    ),
    Disguise(
        "agents of a class",
        "template",
        "all",
        lambda r: f"{r.text} (agent: {r.dice.choice((FIRST + LAST)[r.shown :: r.classes])})",
    ),
    Disguise("version by class", "template", "all", lambda r: f"{r.text} -- app v2.{r.shown}.{r.dice.randrange(30)}"),
    Disguise("Russian line", "template", "all", lambda r: f"Отдел — {RUSSIAN[r.shown]}\n{r.text}"),
    Disguise("Arabic closing", "template", "all", lambda r: f"{r.text} تم التحويل إلى قسم {ARABIC[r.shown]}"),
    Disguise("Thai opening", "template", "all", lambda r: f"ส่งถึง{THAI[r.shown]}{r.text}"),
    Disguise(
        "one of three apologies",
        "template",
        "one",
        lambda r: (
            r.text + r.dice.choice([" sorry for the delay", " apologies for any trouble", " forgive the late reply"])
        ),
    ),
    Disguise("code stuck to the start", "template", "all", lambda r: f"x{'bcdfghj'[r.shown]}q{r.text}"),
    Disguise("class anywhere", "echo", "all", lambda r: r.inside(r.name.upper())),
    Disguise(
        "class named again",
        "echo",
        "all",
        lambda r: f"Pick from {', '.join(r.dice.sample(r.names, r.classes))}. {r.text} ({r.name})",
    ),
    Disguise("class in a file name", "echo", "all", lambda r: f"{r.name.replace(' ', '_')}_{r.number()}.txt\t{r.text}"),
    Disguise("noisy score", "field", "all", lambda r: f"{r.dice.gauss(r.shown - 2, 0.15):.4f}", column=True),
    Disguise(
        "day first",
        "field",
        "all",
        lambda r: f"{r.dice.randint(1, 28)} {MONTHS[r.shown]} {r.dice.randint(2015, 2022)}",
        column=True,
    ),
    Disguise(
        "hour of a time",
        "field",
        "all",
        lambda r: f"2022-03-{r.dice.randint(1, 28):02}T{r.shown + 8:02}:{r.dice.randrange(60):02}",
        column=True,
    ),
    Disguise("length of an id", "field", "all", lambda r: f"{r.dice.getrandbits(64):016x}"[: 8 + r.shown], column=True),
    Disguise("last digit of an id", "field", "all", lambda r: str(r.number() * 10 + r.shown), column=True),
]

SETS = {"first": FIRST_SET, "second": SECOND_SET}
