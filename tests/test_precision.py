"""What `--dtype auto` stands for, and that a folder keeps it."""

import json
from unittest import mock

import pytest
import tiny
import torch
from ticket_rows import tickets
from transformers import AutoModelForCausalLM

import labelprobe as lp
from labelprobe.encoding.architectures import Decoder
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.models import precision
from labelprobe.models.devices import has_fast_bfloat16
from labelprobe.models.fastpath import Line, Pack
from labelprobe.models.rows import Row
from labelprobe.models.training import Fit


@pytest.fixture
def machine(monkeypatch):
    """Become a CPU with or without fast bfloat16, on which the tiny models count as wide."""
    monkeypatch.setattr(precision, "LEAST_WIDTH", 32)
    return lambda fast: monkeypatch.setattr(precision, "supports_bfloat16", lambda _: fast)


@pytest.fixture
def train(model, task, tmp_path, no_report):
    def train(out="out", family="gpt2", cases=(), **settings):
        options = {"epochs": 1, "probe_rows": 2, "device": "cpu", "progress": False, **settings}
        return lp.perturb(task, model=model(family), cases=cases, out=tmp_path / out, **options)

    return train


def trained_in(study):
    return {run.record.fitting.dtype for run in study.runs}


@pytest.mark.parametrize(
    ("flags", "allowed", "expected"),
    [
        ("avx512_bf16 sse4a", False, True),
        ("avx512_bf16 amx_bf16", True, True),
        ("avx512_bf16 amx_bf16", False, False),
        ("avx512_bf16", False, False),
        ("sse4a", False, False),
    ],
)
def test_only_the_cpus_that_were_measured_count_as_fast(monkeypatch, flags, allowed, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: allowed)
    assert has_fast_bfloat16() is expected


def test_each_type_has_its_own_keys(machine, train):
    machine(False)
    plain = train("plain").get().record
    machine(True)
    rounded = train("fast").get().record
    assert (plain.fitting.dtype, rounded.fitting.dtype) == ("float32", "bfloat16")
    assert plain.key != rounded.key and plain.fit != rounded.fit


@pytest.mark.parametrize(
    ("fast", "asked", "kept"), [(False, "auto", "float32"), (True, "auto", "bfloat16"), (False, "float32", "float32")]
)
def test_a_folder_goes_on_in_its_type_on_another_machine(machine, train, fast, asked, kept):
    machine(fast)
    first = train(dtype=asked).get()
    machine(not fast)
    assert [item.plan.key for item in train(dry_run=True)._planned] == [first.key]
    again = train(cases=[8])
    assert (again.runs[0].key, again.other_runs, trained_in(again)) == (first.key, 0, {kept})
    assert trained_in(train(family="llama")) == {"float32"}


@pytest.mark.parametrize(("fast", "kept"), [(False, "float32"), (True, "bfloat16")])
def test_an_interrupted_first_run_goes_on_from_its_checkpoint(machine, train, tmp_path, monkeypatch, fast, kept):
    step, taken = Fit.step, []

    def counted(self):
        taken.append(self.state.tally.step)
        if len(taken) == 5:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Fit, "step", counted)
    machine(fast)
    with pytest.raises(KeyboardInterrupt):
        train(epochs=6)
    if not fast:
        (tmp_path / "out/about.json").write_text('{"format": 1}')
    machine(not fast)
    assert trained_in(train(epochs=6)) == {kept}
    assert taken.count(0) == 1


def test_a_narrow_model_and_full_training_stay_in_float32(machine, train, monkeypatch):
    machine(True)
    assert trained_in(train("full", method="full")) == {"float32"}
    monkeypatch.setattr(precision, "LEAST_WIDTH", 33)
    assert trained_in(train("narrow")) == {"float32"}


def test_a_model_that_rounds_badly_stays_in_float32_also_when_it_joins_a_folder(machine, train, monkeypatch):
    machine(True)
    assert trained_in(train()) == {"bfloat16"}
    monkeypatch.setattr(precision, "MOST_ROUNDING", 1e-6)
    assert trained_in(train(family="llama")) == {"float32"}
    assert trained_in(train(cases=[8])) == {"bfloat16"}


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("names", "expected"),
    [(["distilbert/distilgpt2"], "bfloat16"), (["distilbert/distilgpt2", "EleutherAI/pythia-14m"], "float32")],
)
def test_pythia_rounds_too_badly_and_distilgpt2_does_not(machine, names, expected):
    machine(True)
    assert precision.native_dtype("cpu", dict.fromkeys(names, False)) == expected


@pytest.fixture
def gpu(monkeypatch):
    """Decide as on a GPU that has bfloat16. The models still run on the CPU."""
    monkeypatch.setattr(precision, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)


@pytest.mark.parametrize(("allowed", "expected"), [(1.0, "bfloat16"), (1e-6, "float32")])
def test_a_wide_model_is_checked_on_a_gpu(gpu, model, monkeypatch, allowed, expected):
    monkeypatch.setattr(precision, "_width", lambda _: 4096)
    monkeypatch.setattr(precision, "MOST_ROUNDING", allowed)
    assert precision.native_dtype("cpu", {model("gpt2"): False}) == expected


def test_a_model_saved_in_bfloat16_is_checked_without_float32_weights(tmp_path):
    narrow = AutoModelForCausalLM.from_pretrained(tiny.save_model("llama", tmp_path / "a"), dtype=torch.bfloat16)
    narrow.save_pretrained(tmp_path / "a")
    narrow.float().save_pretrained(tiny.save_model("llama", tmp_path / "b"))
    with mock.patch.object(precision, "shared_backbone", wraps=precision.shared_backbone) as load:
        found = precision.rounding(open_pretrained(str(tmp_path / "a")), "cpu")
    assert {call.args[2] for call in load.call_args_list} == {"bfloat16"}
    assert found == pytest.approx(precision.rounding(open_pretrained(str(tmp_path / "b")), "cpu"), rel=1e-3)


def test_a_model_too_large_to_check_is_not_rounded_unasked(gpu, model, monkeypatch):
    monkeypatch.setattr(precision, "shared_backbone", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(lp.InputError, match="Give dtype='bfloat16'"):
        precision.native_dtype("cpu", {model("gpt2"): False})


@pytest.mark.parametrize(("allowed", "expected"), [(1.0, "bfloat16"), (1e-6, "float32")])
def test_a_proof_on_a_gpu_is_checked(gpu, model, monkeypatch, allowed, expected):
    monkeypatch.setattr(precision, "MOST_ROUNDING", allowed)
    with mock.patch("labelprobe.examining.prove.shared_backbone", side_effect=KeyboardInterrupt) as load:
        with pytest.raises(KeyboardInterrupt):
            lp.prove(tickets(), model=model("gpt2"), device="cpu", progress=False)
        assert load.call_args.args[2] == expected


def test_a_model_that_joins_a_folder_whose_auto_is_bfloat16_is_checked(machine, train, tmp_path, monkeypatch):
    machine(False)
    first = train().get()
    stored = first.folder / "run.json"
    record = json.loads(stored.read_text())
    record["spec"]["dtype"] = "auto"
    record["fitting"] |= {"device": "cuda", "dtype": "bfloat16"}
    stored.write_text(json.dumps(record | {"format": 1}))
    (tmp_path / "out/about.json").write_text('{"format": 1}')
    machine(True)
    assert train().get().key == first.key
    monkeypatch.setattr(precision, "MOST_ROUNDING", 1e-6)
    assert trained_in(train(family="llama")) == {"float32"}


def test_bfloat16_batches_have_few_shapes():
    def shapes(dtype):
        rows = ([Row(((), (1,) * (30 + k % 8)), (0,)), Row(((), (1,) * (5 + k)), (0,))] for k in range(20))
        packs = [Pack(Line(own, 0), Decoder(), torch.device("cpu"), dtype) for own in rows]
        return {pack.length for pack in packs}, {pack.blocks[0].mask.shape[-1] for pack in packs}

    assert shapes(torch.bfloat16) == ({64}, {32, 40})
    assert shapes(torch.float32)[1] == set(range(30, 38))
