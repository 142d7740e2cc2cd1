from collections import defaultdict

import pytest
import tiny
import torch

import labelprobe as lp
from labelprobe.models.backbone import make_room
from labelprobe.models.classifier import score_all
from labelprobe.models.devices import is_out_of_memory
from labelprobe.models.training import Fit, State
from labelprobe.probing.measuring import attention_table
from perturbations.errors import RunError

SHORT = {"epochs": 2, "batch_size": 4}


def assert_same_weights(one, other):
    assert one.keys() == other.keys()
    assert all(torch.equal(one[name], other[name]) for name in one)


def stored(run):
    return run.checkpoint_files("last")["adapter_model.safetensors"], run.table("predictions").scores.map(list).tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_no_share_gives_the_shared_result(model, task, tmp_path, no_report, family):
    shared, apart = (
        lp.perturb(task, model=model(family), cases=[0, 2, 4], share=share, out=tmp_path / str(share), **SHORT)
        for share in (True, False)
    )
    assert (shared.results.fit.nunique(), apart.results.fit.nunique()) == (1, 4)
    assert [stored(run) for run in shared.runs] == [stored(run) for run in apart.runs]


@pytest.mark.parametrize(("family", "head", "fits"), [("gpt2", "voc", 7), ("gpt2", "lab", 10), ("bert", "voc", 10)])
def test_only_layouts_that_look_alike_share_a_fit(model, task, family, head, fits):
    assert lp.perturb(task, model=model(family), head=head, dry_run=True).fits == fits


@pytest.mark.parametrize("family", tiny.CORE)
def test_a_run_after_others_equals_that_run_alone(model, task, tmp_path, no_report, family):
    after = lp.perturb(task, model=model(family), head="both", cases=[3], out=tmp_path / "a", **SHORT)
    make_room()
    alone = lp.matrix(
        task, model=model(family), strategies=["voc-dir-excl"], checkpoint="last", out=tmp_path / "b", **SHORT
    )
    assert stored(after.get(head="voc", layout="excl")) == stored(alone.get())


@pytest.mark.parametrize("family", tiny.CORE)
def test_dropout_is_on_in_every_step_and_off_in_every_evaluation(classifier, task, family):
    built = classifier(family, fresh=True, **SHORT)
    modes = []

    def note_mode(*_):
        active = {module.training for module in built.model.modules() if isinstance(module, torch.nn.Dropout)}
        modes.append((torch.is_grad_enabled(), *active))

    built.backbone.model.get_input_embeddings().register_forward_pre_hook(note_mode)
    state = Fit(built, task).run()
    assert set(modes) == {(True, True), (False, False)}
    assert modes.count((True, True)) == 10
    assert [row["step"] for row in state.tally.curve] == [2, 5, 7, 10]


def test_neither_probing_nor_resuming_nor_checkpointing_disturbs_a_run(classifier, task):
    def fresh(**settings):
        return classifier("gpt2", 3, fresh=True, head="lab", schedule="linear", **SHORT, **settings)

    saved = []
    expected = Fit(fresh(), task).run(on_checkpoint=lambda state: saved.append(state.to_bytes()))

    probed = fresh()

    def probe(step):
        torch.rand(5)
        attention_table(probed, probed.encode(["Fry the onions"], [0]))

    assert_same_weights(Fit(probed, task).run(on_step=probe).last, expected.last)
    assert_same_weights(Fit(fresh(gradient_checkpointing=True), task).run().last, expected.last)
    for data in saved:
        resumed = Fit(fresh(), task, State.from_bytes(data)).run()
        assert_same_weights(resumed.last, expected.last)
        assert_same_weights(resumed.best, expected.best)
        assert resumed.tally.curve == expected.tally.curve


def test_layouts_see_the_same_batches_and_random_labels_are_drawn_anew(classifier, task):
    plain, random = (Fit(classifier("bert", case, epochs=6, batch_size=4), task).batches for case in (None, 3))
    shown = defaultdict(set)
    for step in range(len(plain)):
        assert torch.equal(plain[step][1], random[step][1])
        for without, labelled in zip(plain[step][0], random[step][0], strict=True):
            assert labelled.ids[-len(without.ids) + 1 :] == without.ids[1:]
            shown[without.ids].add(labelled.ids[labelled.roles.index("label")])
    assert len(shown) == 18
    assert all(len(labels) > 1 for labels in shown.values())


def without_dropout(built):
    for module in built.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return built


@pytest.mark.parametrize("head", ["voc", "answer"])
def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(classifier, task, head):
    whole, cramped = (without_dropout(classifier("gpt2", head=head)) for _ in range(2))
    loss = cramped.loss

    def small_only(batch, gold):
        if len(batch) > 3:
            raise torch.OutOfMemoryError
        return loss(batch, gold)

    cramped.loss = small_only
    fits = [Fit(built, task) for built in (whole, cramped)]
    for fit in fits:
        with fit.training():
            fit.step()
    assert fits[1].state.tally.micro_batch_tokens < 100 < fits[0].state.tally.micro_batch_tokens
    torch.testing.assert_close(*([p.grad for p in fit.parameters.values()] for fit in fits), rtol=1e-3, atol=1e-5)


def test_the_linear_schedule_decays_and_clips(classifier, task):
    fit = Fit(classifier("gpt2", schedule="linear", **SHORT), task)
    rates, norms = [], []

    def note(step):
        rates.append(fit.optimizer.param_groups[0]["lr"])
        norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in fit.parameters.values()])))

    state = fit.run(on_step=note)
    assert rates == pytest.approx([1e-3 * (1 - step / 10) for step in range(10)])
    assert max(norms) <= 1.0001 < state.tally.curve[0]["gradient_norm"]


@pytest.mark.parametrize("head", ["lab", "voc", "answer"])
def test_a_confident_model_is_sent_no_subnormal_gradients(classifier, task, head, monkeypatch):
    built, sent = classifier("gpt2", head=head), []
    owner, name = (built.head, "forward") if head == "lab" else (built.backbone, "logits")
    plain = getattr(owner, name)

    def confident(*arguments):
        logits = plain(*arguments)
        logits.register_hook(sent.append)
        return logits - 92 * (torch.arange(logits.shape[-1]) == 1)

    def gradient():
        loss = built.loss(*Fit(built, task).batches[0])
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(built.parameters().values()))])

    monkeypatch.setattr(owner, name, confident)
    found = gradient()
    monkeypatch.setattr("labelprobe.models.heads.head.LEAST_GRADIENT", 0)
    expected = gradient()
    subnormal = [bool(((part.abs() > 0) & (part.abs() < torch.finfo().tiny)).any()) for part in sent]
    assert subnormal == [False, True]
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def test_numbers_that_are_not_finite_stop_the_run(classifier, task):
    built = classifier("gpt2")
    next(iter(built.parameters().values())).data.fill_(torch.nan)
    with pytest.raises(RunError, match="scores are not finite"):
        score_all(built, built.encode(["Fry the onions"]))
    with pytest.raises(RunError, match="loss is not finite at step 1"):
        Fit(built, task).run()


def test_best_is_the_first_checkpoint_with_the_highest_validation_score(model, task, tmp_path, no_report, monkeypatch):
    def run(out, **settings):
        return lp.perturb(task, model=model("gpt2"), cases=[], batch_size=4, out=tmp_path / out, **settings).get()

    after_one_epoch, after_two = run("a", epochs=1), run("a", epochs=2)
    scores = iter([0.1, 0.9, 0.9, 0.2])
    monkeypatch.setattr("labelprobe.models.training.f1_scores", lambda *_: {"macro_f1": next(scores)})
    best, last = run("b", epochs=2, checkpoint="best"), run("b", epochs=2, checkpoint="last")
    assert best.record.fitting.best_step == 5
    assert stored(best)[1] == stored(after_one_epoch)[1] != stored(after_two)[1]
    assert stored(last) == stored(after_two)


def test_training_leaves_the_callers_random_state_alone(model, task, tmp_path, no_report):
    name = model("gpt2")
    before = torch.get_rng_state()
    lp.perturb(task, model=name, cases=[], out=tmp_path, epochs=1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("head", ["lab", "voc", "answer"])
def test_bfloat16_gives_the_scores_and_gradients_of_float32(classifier, task, head):
    found = []
    for dtype in ("bfloat16", "float32"):
        built, split = classifier("llama", 1, head=head, dtype=dtype), task.splits["train"]
        batch = built.encode(split.texts, split.targets)
        with built.packed():
            gradients = torch.autograd.grad(
                built.loss(batch, torch.tensor(split.targets)), [*built.parameters().values()]
            )
            found.append((built.scores(batch), torch.cat([gradient.flatten() for gradient in gradients])))
        assert built.fast and {tensor.dtype for tensor in found[-1]} == {torch.float32}
    for rounded, exact in zip(*found, strict=True):
        assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_whole_vocabulary_logits_are_not_rounded_to_bfloat16(classifier):
    built = classifier("gpt2", head="answer", dtype="bfloat16")
    batch = built.encode(["Fry the onions"])
    whole = built.logits(batch, full_vocab=True)
    assert (whole != whole.bfloat16()).float().mean() > 0.9
    torch.testing.assert_close(whole[..., built.label_tokens], built.logits(batch))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_out_of_memory_is_known_by_each_allocators_words(message, expected):
    assert is_out_of_memory(RuntimeError(message)) is expected


def test_a_real_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)


@pytest.mark.parametrize(
    ("family", "head", "losses"),
    [
        ("gpt2", "voc", [1.7277, 1.42143]),
        ("llama", "lab", [1.11615, 1.10238]),
        ("bert", "voc", [1.20377, 1.86787]),
        ("distilbert", "lab", [1.10802, 1.14274]),
    ],
)
def test_a_seed_draws_the_batches_and_dropout_that_it_did_in_release_0_2(classifier, task, family, head, losses):
    """That release gave these losses. Users' figures and the docs' can be repeated only while it holds."""
    fit = Fit(classifier(family, 1, fresh=True, head=head, epochs=1, batch_size=6), task)
    assert [point["train_loss"] for point in fit.run().tally.curve] == pytest.approx(losses, rel=1e-3)
