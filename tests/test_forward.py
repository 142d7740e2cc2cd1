"""The fast path against each model's own padded forward pass."""

import pytest
import tiny
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils.rnn import pad_sequence

import labelprobe as lp
from labelprobe.models import fastpath
from labelprobe.models.classifier import score_all
from labelprobe.models.kernels import dropout

GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])


@pytest.fixture(params=["blocks", "whole line"])
def attention(request, monkeypatch):
    """Either way to attend, on whichever device."""
    monkeypatch.setattr(fastpath, "takes_whole_line", lambda *_: request.param == "whole line")


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)


def padded(built, rows, fill=None):
    rows = [torch.tensor(row, device=built.backbone.device) for row in rows]
    return pad_sequence(rows, batch_first=True, padding_value=built.backbone.pad_id if fill is None else fill)


def own_inputs(built, rows):
    return {"input_ids": padded(built, rows), "attention_mask": padded(built, [[1] * len(row) for row in rows], 0)}


def own_scores(built, batch):
    inputs, model = own_inputs(built, [encoded.ids for encoded in batch]), built.backbone.model
    if built.head is not None:
        hidden = model.base_model(**inputs).last_hidden_state
        pooled = torch.stack([states[list(e.reads[0])].mean(0) for states, e in zip(hidden, batch, strict=True)])
        return built.head(pooled)[:, None]
    logits = model(**inputs).logits[..., built.label_tokens]
    return torch.stack([row[[read for (read,) in e.reads]] for row, e in zip(logits, batch, strict=True)])


def training_batch(built, task):
    split = task.splits["train"].take(range(7))
    return built.encode(split.texts, split.targets), torch.tensor(split.targets).long()


def gradients(built, loss):
    return torch.autograd.grad(loss, list(built.parameters().values()))


def assert_parity(built, task):
    batch, gold = training_batch(built, task)
    expected = own_scores(built, batch)
    expected_gradients = gradients(
        built, cross_entropy(expected.flatten(0, 1), gold.flatten().to(expected.device), reduction="sum")
    )
    with built.packed():
        close(built.scores(batch), expected)
        found = gradients(built, built.loss(batch, gold))
    assert all(gradient.abs().max() > 0 for gradient in expected_gradients)
    close(found, expected_gradients)
    close(built.scores(batch), expected)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("settings", [{"case": 0}, {"case": 7, "instruction": "list"}])
@pytest.mark.parametrize("head", ["lab", "voc"])
@pytest.mark.parametrize("family", tiny.CORE)
def test_fast_scores_and_gradients_are_the_models_own(classifier, task, family, head, settings, device):
    built = classifier(family, head=head, device=device, **settings)
    assert built.fast.tail
    assert_parity(built, task)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("head", ["lab", "voc"])
@pytest.mark.parametrize("family", sorted({*tiny.DECODERS, *tiny.ENCODERS} - {*tiny.CORE}))
def test_other_families_are_right_on_whichever_path_they_take(classifier, task, family, head, device):
    built = classifier(family, 1, head=head, device=device)
    assert_parity(built, task)
    if family in ("mistral", "gemma2", "gemma3_text", "gpt_neo", "modernbert"):
        assert len(training_batch(built, task)[0][0].ids) > 2 * tiny.WINDOW
        assert built.fast is None
        assert built.plain_reason


@pytest.mark.parametrize("family", [*tiny.DECODERS, *tiny.ENCODERS])
def test_attention_rows_are_the_models_eager_weights(classifier, task, family):
    built = classifier(family, 1)
    batch, _ = training_batch(built, task)
    with torch.no_grad():
        found = built.attention(batch)
        for weights, encoded in zip(found, batch, strict=True):
            with built.backbone.attention("eager"):
                layers = built.model(**own_inputs(built, [encoded.ids]), output_attentions=True).attentions
            close(weights[..., : len(encoded.ids)], torch.cat(layers)[:, :, encoded.reads[0][0]])
            assert not weights[..., len(encoded.ids) :].any()


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("pooling", ["first", "last", "mean"])
def test_pooling(classifier, task, family, pooling):
    built = classifier(family, 0, head="lab", pooling=pooling)
    (encoded,) = built.encode(["Fry the onions"])
    hidden = built.backbone.model.base_model(torch.tensor([encoded.ids])).last_hidden_state[0]
    expected = built.head({"first": hidden[0], "last": hidden[-1], "mean": hidden.mean(0)}[pooling])
    with built.packed():
        close(built.scores([encoded, *built.encode(["Another, rather longer text"])])[0, 0], expected)


@pytest.mark.parametrize("case", [None, 0, 1, 6, 8])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_the_decoder_read_position_is_that_of_the_shifted_loss(classifier, task, family, case):
    built = classifier(family, case, loss="full-vocab")
    batch, gold = training_batch(built, task)
    labels = [[-100] * (len(e.ids) - 1) + [built.label_tokens[g].item()] for e, g in zip(batch, gold, strict=True)]
    expected = built.model(**own_inputs(built, [e.ids for e in batch]), labels=padded(built, labels, -100)).loss
    with built.packed():
        close(built.loss(batch, gold) / built.loss_units(gold), expected)


@pytest.mark.parametrize("family", tiny.CORE)
def test_an_examples_scores_do_not_depend_on_its_batch(classifier, task, family):
    built = classifier(family, 1, instruction="question")
    batch, _ = training_batch(built, task)
    with built.packed():
        together = built.scores(batch)
        close(torch.cat([built.scores([encoded]) for encoded in batch]), together)
        close(built.scores(batch[::-1] + batch[:1])[:-1].flip(0), together)


def test_decoder_scores_ignore_an_appended_label(classifier):
    built = classifier("gpt2", 0)
    shown_0, shown_1 = (built.scores(built.encode(["Fry the onions"], [shown])) for shown in (0, 1))
    assert torch.equal(shown_0, shown_1)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_multi_label_losses_are_equations_14_to_16(classifier, multi_task, family):
    lab = classifier(family, 0, multi_task, head="lab")
    batch, gold = training_batch(lab, multi_task)
    with_sigmoid = binary_cross_entropy_with_logits(own_scores(lab, batch)[:, 0], gold.float(), reduction="sum")
    with lab.packed():
        close(lab.loss(batch, gold), with_sigmoid)

    voc = classifier(family, 8, multi_task)
    batch, gold = training_batch(voc, multi_task)
    absent, present = own_scores(voc, batch).exp().unbind(-1)
    p = present / (absent + present)
    with voc.packed():
        close(voc.loss(batch, gold), -(gold * p.log() + (1 - gold) * (1 - p).log()).sum())
    assert_parity(voc, multi_task)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_the_multi_label_full_vocab_loss_is_the_models_own(classifier, multi_task, family):
    built = classifier(family, 0, multi_task, loss="full-vocab")
    batch, gold = training_batch(built, multi_task)
    labels = [[i if role == "label" else -100 for i, role in zip(e.ids, e.roles, strict=True)] for e in batch]
    expected = built.model(**own_inputs(built, [e.ids for e in batch]), labels=padded(built, labels, -100)).loss
    with built.packed():
        close(built.loss(batch, gold) / gold.numel(), expected)


NAMES = {"cooking": "card_arrival", "health": "card_not_working", "money": "card"}


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("mistral", False)])
def test_answer_scores_and_loss_are_the_models_own(classifier, family, chat, names):
    task = lp.load_task(tiny.frame(), class_names=names)
    built = classifier(family, 0, task, head="answer", chat_template=chat, instruction="question")
    batch, gold = training_batch(built, task)
    stem, answers = len(built.prompt.stem), built.prompt.targets
    assert bool(stem) == bool(names)
    assert [built.tokenizer.decode(answer[:-1]).strip() for answer in answers] == list(task.classes)

    def own_loss(pairs):
        questions = [(e.ids[: e.last_read + 1 - stem], answers[choice]) for e, choice in pairs]
        labels = padded(built, [[-100] * len(question) + list(answer) for question, answer in questions], -100)
        return built.model(**own_inputs(built, [q + a for q, a in questions]), labels=labels).loss

    scores = torch.tensor([[-own_loss([(e, c)]).item() * len(answers[c]) for c in range(3)] for e in batch])
    loss = own_loss(list(zip(batch, gold[:, 0].tolist(), strict=True)))
    expected_gradients = gradients(built, loss)
    close(built.scores(batch)[:, 0], scores)
    with built.packed():
        close(built.scores(batch)[:, 0], scores)
        found = built.loss(batch, gold) / built.loss_units(gold)
        close(found, loss)
        close(gradients(built, found), expected_gradients)


def test_the_answer_head_computes_each_prompt_once(classifier):
    built = classifier("gpt2", head="answer")
    (encoded,) = built.encode(["Fry the onions"])
    lengths = []
    built.backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel()))
    score_all(built, [encoded])
    assert lengths == [encoded.last_read + 1 + sum(len(answer) - 1 for answer in built.prompt.targets)]


def test_the_order_of_the_classes_does_not_change_an_answer(classifier):
    rows = tiny.frame().replace(NAMES)
    found = []
    for order in (sorted(NAMES.values()), sorted(NAMES.values())[::-1]):
        task = lp.load_task(rows, class_names=order)
        built = classifier("gpt2", data=task, head="answer")
        found.append(score_all(built, built.encode(task.splits["test"].texts)))
    close(found[0].scores, found[1].scores[..., ::-1].copy())
    assert (found[0].predicted == 2 - found[1].predicted).all()


def test_fast_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(301, 1001), 0.1)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean() == pytest.approx(1, abs=0.003)
    assert not torch.equal(dropped, dropout(torch.ones(301, 1001), 0.1))


def test_packed_attention_never_asks_for_a_kernel_that_is_built_for_each_shape(classifier, task, monkeypatch):
    built, own, allowed = classifier("gpt2"), torch.nn.functional.scaled_dot_product_attention, []

    def attend(*given, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return own(*given, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    score_all(built, built.encode(task.splits["test"].examples))
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
