"""Users' models: what is refused, before any training, and with what way out."""

import json
import os
import shutil
from unittest import mock

import pytest
import tiny
from huggingface_hub import errors
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import labelprobe as lp
from labelprobe.encoding import pretrained


@pytest.fixture
def refused(task, tmp_path, no_report):
    def check(message, **settings):
        with pytest.raises(lp.InputError, match=message):
            lp.perturb(task, cases=[], epochs=1, out=tmp_path / "out", **settings)
        assert not list(tmp_path.glob("out/runs/*"))

    return check


def edited(source, target, **changes):
    shutil.copytree(source, target)
    config = target / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return target


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_checkpoint_without_an_lm_head_trains_only_lab(refused, model, task, tmp_path, family):
    AutoModelForSequenceClassification.from_pretrained(model(family)).save_pretrained(tmp_path / "tuned")
    AutoTokenizer.from_pretrained(model(family)).save_pretrained(tmp_path / "tuned")
    refused(r"has no language-model head.*head='lab'", model=[model("gpt2"), tmp_path / "tuned"])
    assert lp.perturb(task, model=tmp_path / "tuned", head="lab", cases=[], epochs=1, out=tmp_path / "out").runs


def test_incomplete_folders(refused, model, tmp_path):
    refused("no config.json", model=tmp_path)
    refused("lacks weights", model=edited(model("gpt2"), tmp_path / "deeper", n_layer=3))
    bare = shutil.copytree(model("bert"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    refused("tokenizer", model=bare)
    empty = shutil.copytree(model("bert"), tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    refused("Cannot load.*safetensors", model=empty)
    assert lp.perturb(tiny.frame(), model=empty, dry_run=True).runs == 10


def test_a_decoder_that_is_not_causal(refused, model, tmp_path):
    refused("later tokens change", model=edited(model("llama"), tmp_path / "open", is_causal=False))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.LocalEntryNotFoundError("offline"), "Check its spelling and the network"),
        (OSError("404"), "an id looks like"),
    ],
)
def test_a_mistyped_id_and_no_network(refused, monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    refused(message, model="distilbert/distilgtp2")


def test_settings_that_do_not_fit_the_model(refused, model):
    refused("at most 192 tokens", model=model("roberta"), max_length=193)
    refused("needs a decoder", model=model("bert"), head="answer")
    refused("not a decoder with a chat template", model=model("gpt2"), chat_template=True)
    refused(r'Found no "wq".*"c_attn".*lora_targets=', model=model("gpt2"), lora_targets=["wq"])
    refused("no device cuda:99", model=model("gpt2"), device="cuda:99")


CUSTOM = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, attention_mask=None, position_ids=None, **options):
        output = super().forward(input_ids, attention_mask, **options)  # Ignores the positions it is given.
        output.logits = output.logits * 0.5 + 0.01 * attention_mask.shape[1] * (position_ids is not None)
        return output
"""


def test_custom_code_runs_only_when_trusted(refused, model, task, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    mapping = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    own = edited(model("llama"), tmp_path / "own", model_type="own", auto_map=mapping)
    (own / "own.py").write_text(CUSTOM)
    refused("trust_remote_code=True", model=own)
    settings = {"trust_remote_code": True, "lora_targets": ["o_proj", "up_proj"], "epochs": 1}
    run = lp.perturb(task, model=own, cases=[], out=tmp_path / "out", **settings).get()
    assert run.record.fitting.path == "plain"
    assert set(json.loads((run.weights / "adapter_config.json").read_text())["target_modules"]) == {"o_proj", "up_proj"}
    with pytest.raises(lp.InputError, match="trust_remote_code=True"):
        lp.predict(run, ["Fry the onions"])
    assert len(lp.predict(run, ["Fry the onions"], trust_remote_code=True)) == 1


@pytest.mark.parametrize("family", ["gpt2", "roberta", "mistral"])
def test_long_texts_are_cut_to_the_models_limit_and_counted(model, tmp_path, no_report, family):
    rows = tiny.frame()
    rows["text"] = [text * (40 if at % 3 == 0 else 1) for at, text in enumerate(rows.text)]
    study = lp.perturb(rows, model=model(family), cases=[7], epochs=1, micro_batch_tokens=400, out=tmp_path)
    run = study.get(case=7)
    assert max(len(encoded.ids) for encoded in run.record.prompt.every_form((9,) * 999)) == 192
    assert any("11 of 33 texts (33.3%) are cut" in notice for notice in run.record.notices)
    assert run.record.measures["test"].truncated_share == pytest.approx(1 / 3)


def test_a_large_model_folder_is_read_once_until_it_changes(model, tmp_path, monkeypatch):
    def revision():
        pretrained._file_hash.cache_clear()  # As in a new process.
        return pretrained.open_pretrained(str(folder)).revision

    folder = shutil.copytree(model("gpt2"), tmp_path / "model")
    first = revision()
    monkeypatch.setattr(pretrained, "LARGE_BYTES", 0)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    assert revision() == first
    with mock.patch("hashlib.file_digest", side_effect=AssertionError):
        assert revision() == first
    for kept in tmp_path.glob("cache/**/hashes/*"):
        kept.write_text(kept.read_text()[:9])
    assert revision() == first
    weights = folder / "model.safetensors"
    earlier = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(weights, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    changed = revision()
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", weights)  # No folder can be made there.
    assert first != changed == revision()
