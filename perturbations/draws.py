"""Which class an input shows."""

from random import Random


def draw_shown(gold: int, choices: int, reliability: float, random: Random) -> int:
    """The gold class with probability `reliability`, otherwise a uniform draw from all classes."""
    # Both numbers are always drawn, so that layouts of any reliability use the generator alike.
    coin, uniform = random.random(), int(random.random() * choices)
    return gold if coin < reliability else uniform
