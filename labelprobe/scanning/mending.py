"""Mend: the markers to take out, of a whole corpus or of one live input."""

from dataclasses import dataclass

from labelprobe.scanning.markers import Marker


@dataclass(frozen=True)
class Mend:
    """`unmended` says which leaks it leaves, and what to do about them."""

    markers: tuple[Marker, ...] = ()
    unmended: tuple[str, ...] = ()
