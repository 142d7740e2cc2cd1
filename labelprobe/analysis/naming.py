"""Short names for runs, with just enough settings to tell them apart."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from labelprobe.analysis.plain_names import describe_setting
from labelprobe.spec import digest
from labelprobe.store.record import Plan
from labelprobe.store.run import Run


def short_model(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def family(run: Run) -> str:
    """The head and the paradigm, such as `voc-dir`."""
    return run.spec.strategy.rpartition("-")[0]


def told_apart(
    stems: Sequence[str], runs: Sequence[Run], ignoring: Iterable[str] = (), plain: bool = False
) -> list[str]:
    """Each stem, followed by whatever sets its run apart from the other runs of that stem."""
    facts, worded = [_facts(run, set(ignoring)) for run in runs], describe_setting if plain else "{} {}".format
    names = []
    # Runs with the same settings can still differ, as when the built-in wording or a chat template has changed.
    alike = [(stem, _facts(run, set())) for stem, run in zip(stems, runs, strict=True)]
    for at, (stem, own) in enumerate(zip(stems, facts, strict=True)):
        peers = [other for name, other in zip(stems, facts, strict=True) if name == stem]
        differing = [key for key, value in own.items() if any(peer[key] != value for peer in peers)]
        if "data" in differing and len({peer["data"] for peer in peers}) == len({peer["content"] for peer in peers}):
            differing.remove("content")
        if plain and "head" in differing:  # These follow from the head.
            by_head = {peer["head"]: peer for peer in peers}
            follow = [key for key in ("pooling", "loss") if all(p[key] == by_head[p["head"]][key] for p in peers)]
            differing = [key for key in differing if key not in follow]
        details = [worded(key, "all" if own[key] is None else own[key]) for key in differing]
        if alike.count(alike[at]) > 1:
            details.append(f"version {alike[: at + 1].count(alike[at])}")
        names.append(f"{stem} ({', '.join(details)})" if details else stem)
    return names


def inputs_key(plan: Plan) -> str:
    """A hash of what a run was shown: the prompt's tokens, and the rows and fields that filled it."""
    return digest(asdict(plan.prompt), plan.data.sample)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _facts(run: Run, ignoring: set[str]) -> dict[str, Any]:
    record, tuning = run.record, run.record.tuning
    facts = {
        "data": record.data.name,
        "content": record.data.fingerprint[:6],
        "revision": record.model.revision[:6],
        **run.spec.model_dump(exclude={"model", "layout", "read_at", "seed", "trust_remote_code"}),
        **dict.fromkeys(tuning.grid if tuning else (), "tuned"),
        "grid": digest(tuning.grid, tuning.seeds)[:6] if tuning else "none",
        "wording": digest(run.spec.wording)[:6] if run.spec.wording else "built in",
    }
    return {key: value for key, value in facts.items() if key not in ignoring}
