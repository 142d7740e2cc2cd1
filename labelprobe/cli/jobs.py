"""The commands as --help lists them: by the job that they do, each with an example."""

import typer

JOBS = {
    "I have data": {
        "scan": "tickets.csv --mend mended.csv",
        "data": "pairs.csv --text-column premise --text-column hypothesis",
        "audit": "rows.jsonl --model distilbert/distilgpt2",
    },
    "I have a trained model": {
        "examine": "tickets.csv --model my-model --marker auto",
        "repair": "tickets.csv --model my-model --marker auto --out cured",
    },
    "I study how labels leak": {
        "perturb": "reviews.csv --cases 0,8 --out out/reviews",
        "matrix": "reviews.csv --seeds 42-44 --out out/reviews",
        "run": "study.toml --out out/study",
        "probe": "out/reviews --probes patching,ablation",
        "predict": "out/reviews/runs/KEY new.csv --out predictions.csv",
        "report": "out/reviews --margin 0.01",
    },
}


def arrange(app: typer.Typer) -> None:
    commands = {info.name or info.callback.__name__: info for info in app.registered_commands if info.callback}
    app.registered_commands = []
    for job, examples in JOBS.items():
        for name, example in examples.items():
            info = commands.pop(name)
            info.rich_help_panel, info.epilog = job, f"Example: labelprobe {name} {example}"
            app.registered_commands.append(info)
    app.registered_commands += commands.values()
