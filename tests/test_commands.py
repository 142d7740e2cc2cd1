"""Every command of the manual and of --help runs, on stand-ins for its files and models."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import tiny
from peft import LoraConfig, get_peft_model
from setups import load
from test_docs import ROOT, blocks
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import JOBS, app

SMALLER = {
    "perturb": "--train-per-class 2 --eval-rows 4 --probe-rows 1 --epochs 1 --max-length 96",
    "matrix": "--train-per-class 2 --eval-rows 4 --probe-rows 1 --epochs 1 --seeds 1 --strategies lab-dir-excl",
    "probe": "--texts 2 --onset-steps 1",
    "examine": "--eval-rows 8 --probe-rows 1 --probes knockout --texts 2",
    "repair": "--train-rows 16 --eval-rows 8",
}
# A folder is made before it is read.
ORDER = ("scan", "data", "audit", "perturb", "matrix", "run", "probe", "predict", "report", "examine", "repair")


def commands():
    lines = [shlex.split(line, comments=True) for code in blocks("sh") for line in code.replace("\\\n", "").split("\n")]
    manual = [words[1 : [*words, ">"].index(">")] for words in lines if words[:1] == ["labelprobe"]]
    helps = [[run.__name__, *shlex.split(example)] for job in JOBS.values() for run, example in job.items()]
    demo = ["perturb", "--out", "out/demo"]
    return sorted(dict.fromkeys(map(tuple, [demo, *manual, *helps])), key=lambda words: ORDER.index(words[0]))


def write_files(model):
    rows, choices = tiny.frame(), tiny.choice_frame().rename(columns={"why": "explanation"})
    pairs = tiny.pair_frame().rename(columns={"premise": "sentence1", "hypothesis": "sentence2"})
    quiz = rows.assign(
        A="soup", B="rest", C="cash", answer=rows.label.map({"cooking": "A", "health": "B", "money": "C"})
    )
    explained = tiny.pair_frame().rename(columns={"note": "explanation"})
    tables = {"reviews": rows, "new": rows[["text"]], "pairs": explained, "quiz": quiz.drop(columns="label")}
    tables |= {"live": pd.read_csv(lp.TICKETS)[["text"]], "tickets": pd.read_csv(lp.TICKETS).head(120)}
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    explained[["label", "premise", "hypothesis"]].to_csv("train.csv", index=False, header=False)
    Path("news").mkdir()
    for label, part in rows.groupby("label"):
        part[["text"]].to_csv(f"news/{label}.csv", index=False)
        Path("reviews", label).mkdir(parents=True)
        for at, text in enumerate(part.text):
            Path("reviews", label, f"{at}.txt").write_text(text)
    replies = "It says " + rows.text.str.split().str[-1] + " Answer: " + rows.label
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        for text, reply in zip(rows.text, replies, strict=True)
    ]
    rows[["split"]].assign(messages=chats).to_json("chats.jsonl", orient="records", lines=True)
    for name in ("quiz", "questions"):
        choices.to_json(f"{name}.jsonl", orient="records", lines=True)
    joined = tiny.multi_label_frame().assign(label=lambda own: own.label.map("|".join))
    numbered = pd.DataFrame(
        {
            "text": tiny.EVERYDAY.text[:63],
            "label": [*range(7)] * 9,
            "split": [*["train"] * 49, *["validation"] * 7, *["test"] * 7],
        }
    )
    sets = {
        "snips": rows,
        "hpn": rows,
        "hoc": joined,
        "aec_tc": numbered,
        "snli": pairs,
        "snli_revised": pairs,
        "cose": choices,
        "esnli": explained,
        "snips-explained": rows.assign(explanation="it is about " + rows.label),
    }
    for name, table in sets.items():
        Path("data", name).mkdir(parents=True)
        for split, part in table.groupby("split"):
            rest, path = part.drop(columns="split"), f"data/{name}/{split}"
            if name == "cose":
                rest.to_json(f"{path}.jsonl", orient="records", lines=True)
            else:
                rest.to_csv(
                    f"{path}.{'tsv' if 'snli' in name else 'csv'}", sep="\t" if "snli" in name else ",", index=False
                )
    shutil.copytree("data", "my")
    shutil.copytree(ROOT / "examples", "examples")
    shots = Path("examples/findings/snips-shots.toml")  # A tiny model has room for few demonstrations.
    shots.write_text(shots.read_text().replace("shots = 14", "shots = 3"))
    Path("study.toml").write_text(
        'strategies = ["lab-dir-excl"]\n[settings]\nepochs = 1\ntrain_per_class = 2\neval_rows = 4'
    )

    names = dict(enumerate(sorted(set(tables["tickets"].label))))
    for part in load(model("bert"), AutoModelForSequenceClassification, id2label=names):
        part.save_pretrained("my-model")
    shutil.copytree(model("llama"), "my-reasoner")
    decoder, tokenizer = load(model("gpt_neox"))
    get_peft_model(decoder, LoraConfig(target_modules=["query_key_value"])).save_pretrained("my-adapter")
    ids = [tokenizer(f"{row.text} Topic: {row.label}")["input_ids"] for row in rows.itertuples()]
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": own, "labels": own}) + "\n" for own in ids))


def overridden(words, options):
    """`words` with these pairs of a flag and its value, in place of any that they have."""
    gone = {at + step for at, word in enumerate(words) if word in options[::2] for step in (0, 1)}
    return [word for at, word in enumerate(words) if at not in gone] + options


def standing_in(name, words, model):
    def tiny_model(word):
        if word.startswith("google/"):
            return model("t5")
        if not word.startswith(("distilbert/", "google-bert/", "HuggingFaceTB/", "cross-encoder/")):
            return word
        return model("llama" if "Instruct" in word else "gpt_neox" if "gpt" in word or "Smol" in word else "bert")

    # The studies in examples/ get only a dry run, so folders with the same layouts stand for theirs.
    folders = {"out/esnli": "out/replies", "out/small": "out/demo"} if name == "probe" else {}
    words = [tiny_model(folders.get(word, word)) for word in words]
    if "--model" not in words and (name in ("perturb", "matrix", "run") or "--prove" in words):
        words += ["--model", model("gpt_neox")]
    if name == "perturb" and "--dry-run" not in words:  # One model and one Case stand for all.
        while words.count("--model") > 1:
            del words[words.index("--model") : words.index("--model") + 2]
        if not {"--template", "--reply", "--sweep", "--shots", "--answer-pattern"} & set(words):
            words = overridden(words, ["--cases", "1"])
    for option, fewer in (("--seeds", "1"), ("--shots", "3")):
        if option in words:
            words = overridden(words, [option, fewer])
    if name == "run" and words[0].startswith("examples/"):  # These take hours at any model's size.
        words += ["--dry-run"]
        if "encoder-decoder" in words[0]:
            words = overridden(words, ["--model", model("t5")])
    words = overridden(words, ["--prove-tokens", "200"] * ("--prove" in words) + SMALLER.get(name, "").split())
    runs = {
        word: [run for run in lp.load_study(word.partition("/runs")[0]).runs if run.spec.layout.shows_label]
        for word in words
        if word.endswith("/KEY")
    }
    return [name, *(str(runs[word][-1].folder) if word in runs else word for word in words)]


def test_every_command_runs(model, tmp_path, monkeypatch, no_report, blank_figures):
    monkeypatch.chdir(tmp_path)
    write_files(model)
    failed = []
    for name, *words in commands():
        if name == "repair":
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        result = CliRunner().invoke(app, standing_in(name, words, model), catch_exceptions=False)
        # These three exit with 1 for what they find.
        if result.exit_code > (name in ("scan", "audit", "repair")) or "error:" in result.stderr:
            failed.append((name, *words, result.stderr[-300:]))
    assert not failed, "\n".join(map(str, failed))
    assert {name for name, *_ in commands()} == set(ORDER)


def test_the_readme_shows_what_the_scan_prints(cli):
    (shown,) = blocks("console", "README.md")
    assert shown.split() == ["$", "labelprobe", "scan", *cli("scan", status=1).stdout.split()]
