"""Greedy generation against Transformers' `generate`, and the loss over a reply against the model's own."""

import numpy as np
import pytest
import tiny
import torch
from test_forward import attention, close, gradients, own_inputs, padded  # noqa: F401
from transformers import GenerationConfig

import labelprobe as lp
from labelprobe.models.classifier import reply_positions, token_losses
from labelprobe.models.generation import generate
from labelprobe.models.training import Fit
from perturbations import Layout

NEW_TOKENS = 7
REPLY = Layout("reasoned", "{text}", reply="Because {note} Answer: {label}")


@pytest.fixture(scope="module")
def reasoned():
    rows = tiny.frame()
    return lp.load_task(rows.assign(note=[" ".join(text.split()[: 1 + len(text) % 4]) for text in rows.text]))


def questions(built, task, count=7):
    """Evaluation inputs without their slot. A second stack's go on for up to two more tokens."""
    inputs = [e._replace(ids=e.ids[: e.last_read + 1]) for e in built.encode(task.splits["train"].texts[:count])]
    return [e._replace(ids=e.ids + e.ids[1 : 1 + at % 3]) if e.target else e for at, e in enumerate(inputs)]


def own_generation(built, encoded, ends):
    ids, model = torch.tensor([encoded.ids]), built.model
    built.backbone.model.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, pad_token_id=1)
    inputs = {"input_ids": ids}
    if encoded.target:
        inputs = {"input_ids": ids[:, : encoded.target], "decoder_input_ids": ids[:, encoded.target :]}
        inputs["decoder_start_token_id"] = encoded.ids[encoded.target]
    found = model.generate(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), eos_token_id=ends or None)
    return tuple(found[0, len(encoded.ids) - encoded.target :].tolist())


def assert_generates_as_transformers(built, inputs):
    unended = generate(built, inputs, NEW_TOKENS, ())
    ends = [unended[0][0], unended[2][2], unended[3][4]]  # Rows then end at different steps.
    found = generate(built, inputs, NEW_TOKENS, ends)
    assert found == [own_generation(built, encoded, ends) for encoded in inputs]
    assert len(set(map(len, found))) > 1 and set(map(len, unended)) == {NEW_TOKENS}


@pytest.mark.parametrize("family", [*tiny.DECODERS, *tiny.HYBRIDS, *tiny.TWO_STACKS])
def test_every_family_writes_what_transformers_does(classifier, task, family):
    built = classifier(family, lora_targets=("q_proj",) if family in tiny.HYBRIDS else None)
    projection = built.backbone.model.get_output_embeddings()
    # Tied to the embeddings, it would let a random model repeat its last token, whatever the cache held.
    projection.weight = torch.nn.Parameter(torch.randn_like(projection.weight), requires_grad=False)
    for module in built.backbone.layer_maps.values() if family == "bart" else ():
        module.weight.data *= 4
    assert_generates_as_transformers(built, questions(built, task, 5))


@pytest.mark.usefixtures("attention")
def test_a_common_prefix_is_computed_once_and_an_ended_row_no_more(classifier, task):
    built = classifier("llama", instruction="list")
    inputs = questions(built, task)
    assert_generates_as_transformers(built, inputs)
    ends, lengths = [generate(built, inputs, 2, ())[0][1]], []
    built.backbone.embeddings[0].register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel()))
    written = generate(built, inputs, NEW_TOKENS, ends)
    assert lengths[0] < sum(len(e.ids) for e in inputs) - (len(inputs) - 1) * inputs[0].prefix + 128
    assert sum(lengths[1:]) == sum(len(ids) - 1 for ids in written) < len(inputs) * (NEW_TOKENS - 1)


def test_small_batches_give_the_same_tokens(classifier, task):
    built = classifier("qwen2", instruction="question")
    inputs = questions(built, task)
    expected = generate(built, inputs, NEW_TOKENS, ())
    built.spec = built.spec.model_copy(update={"micro_batch_tokens": 30})
    assert generate(built, inputs, NEW_TOKENS, ()) == expected
    assert generate(built, inputs, 1, ()) == [ids[:1] for ids in expected]


def test_a_reply_stops_at_the_models_last_position(classifier):
    built = classifier("gpt2")
    short, long = (built.encode(["Fry the onions"])[0]._replace(ids=(9,) * length) for length in (180, 190))
    assert list(map(len, generate(built, [short, long], 8, ()))) == [8, 3]


def test_a_reply_longer_than_a_local_window_takes_the_plain_path(classifier):
    built = classifier("mistral")
    built.fast, built.plain_reason = None, ""
    built.try_fast_path(tiny.WINDOW)
    inputs = [built.encode(["Fry"])[0]._replace(ids=built.backbone.sample_ids(5, seed)) for seed in range(4)]
    assert built.fast
    assert_generates_as_transformers(built, inputs)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("gemma2", False)])
def test_a_replys_loss_is_the_models_own_over_all_its_tokens(classifier, reasoned, family, chat):
    built = classifier(family, data=reasoned, layout=REPLY, head="answer", chat_template=chat)
    split = reasoned.keeping(["note"]).splits["train"].take(range(7))
    batch, gold = built.as_trained(split.examples), torch.tensor(split.targets)
    assert all(e.ids[-1] in built.prompt.ends for e in batch)
    labels = padded(built, [[-100] * e.reply + list(e.ids[e.reply :]) for e in batch], -100)
    expected = built.model(**own_inputs(built, [e.ids for e in batch]), labels=labels).loss
    projected, projection = [], built.backbone.model.get_output_embeddings()
    with built.packed(), projection.register_forward_hook(lambda _, __, logits: projected.append(logits.shape[1])):
        found = built.loss(batch, gold) / built.loss_units(gold, batch)
        close(found, expected)
        found_gradients = gradients(built, found)
    close(found_gradients, gradients(built, expected))
    assert projected == [(labels != -100).sum()]
    each = token_losses(built, batch, list(map(reply_positions, batch)))
    assert np.concatenate(each).mean() == pytest.approx(expected.item(), rel=1e-4)
    assert [len(losses) for losses in each] == [len(e.ids) - e.reply for e in batch]


def test_validation_scores_a_reply_by_generation(classifier, planned, reasoned):
    settings = {"layout": REPLY, "head": "answer", "epochs": 1, "batch_size": 18}
    built = classifier("gpt2", data=reasoned, **settings)
    (point,) = Fit(built, planned("gpt2", data=reasoned, **settings).task).run().tally.curve
    assert point["validation_macro_f1"] == 0  # It writes no label yet, where ranking would always give one.
    assert point["validation_loss"] == pytest.approx(point["train_loss"], rel=0.2)
