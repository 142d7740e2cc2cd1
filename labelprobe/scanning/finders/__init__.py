"""The ways to find markers in a text. To add one, write a `Finder` in a file of its own, and list it here."""

from labelprobe.scanning.candidates import Finder
from labelprobe.scanning.finders.affixes import AffixFinder
from labelprobe.scanning.finders.echoes import EchoFinder
from labelprobe.scanning.finders.forms import FormFinder
from labelprobe.scanning.finders.headers import HeaderFinder
from labelprobe.scanning.finders.numbers import NumberFinder
from labelprobe.scanning.finders.phrases import PhraseFinder
from labelprobe.scanning.finders.slots import SlotFinder
from labelprobe.scanning.finders.tags import TagFinder

# Of two candidates that rank the same, the earlier is taken.
FINDERS: list[type[Finder]] = [
    SlotFinder,
    PhraseFinder,
    FormFinder,
    AffixFinder,
    EchoFinder,
    TagFinder,
    NumberFinder,
    HeaderFinder,
]
