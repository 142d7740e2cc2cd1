"""Tiny random-weight models with tokenizers of their own, and small tasks. Nothing here downloads."""

import string

import pandas as pd
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from labelprobe.data.loading import BUILT_IN
from perturbations import Wording

SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 192}
WIDE = {**SIZE, "intermediate_size": 48}
GROUPED = {**WIDE, "num_key_value_heads": 2}
WINDOW = 8
DECODERS = {
    "gpt2": SIZE,
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": {**GROUPED, "head_dim": 8},
    "mistral": {**GROUPED, "sliding_window": WINDOW},
    "gemma2": {**GROUPED, "head_dim": 8, "sliding_window": WINDOW},
    "gemma3_text": {**GROUPED, "head_dim": 8, "sliding_window": WINDOW},
    "phi3": GROUPED,
    "gpt_neox": WIDE,
    "opt": {**SIZE, "ffn_dim": 48, "word_embed_proj_dim": 16},
    "gpt_neo": {**SIZE, "attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "falcon": SIZE,
}
# Their second layer is their only one with attention.
HYBRIDS = {
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        **GROUPED,
        **{"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
        **{
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    },
}
ENCODERS = {
    "bert": WIDE,
    "roberta": {**WIDE, "max_position_embeddings": 194},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "max_position_embeddings": 192},
    "modernbert": {**WIDE, "local_attention": WINDOW, "cls_token_id": 0, "sep_token_id": 2},
    "gte": WIDE,
    "electra": {**WIDE, "embedding_size": 16},
    "albert": {**WIDE, "embedding_size": 16},
    "deberta-v2": {**WIDE, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
}
TWO_STACKS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": {
        **{"d_model": 32, "max_position_embeddings": 192, "init_std": 0.2, "decoder_start_token_id": 2},
        **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
        **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
        **{f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")},
    },
}
CORE = ["gpt2", "llama", "qwen2", "bert", "roberta", "distilbert"]
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
EVERYDAY = pd.read_csv(BUILT_IN)


def tokenizer(family):
    """WordPiece for BERT, and otherwise byte-level BPE.

    GPT-2's has no pad token. Llama's splits digits from their space, pads on the left with its
    end-of-text token, opens with a start token and has a chat template. GPT-NeoX's has the letters of four options.
    """
    wording = Wording.builtin("en")
    words = " ".join([wording.cue, wording.lead, *wording.synonyms, *string.digits, *EVERYDAY.label.unique()])
    corpus = [*EVERYDAY.text, *[f" {words} card_arrival"] * 50]
    corpus += [" A B C D"] * 50 * (family == "gpt_neox")
    if family in ("bert", "distilbert"):
        common = sorted({word for text in corpus for word in text.lower().replace(".", " ").replace(":", " ").split()})
        letters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *common]
        core = Tokenizer(models.WordPiece({p: at for at, p in enumerate(dict.fromkeys(pieces))}, unk_token="[UNK]"))
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        core.post_processor, core.decoder = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)), decoders.WordPiece()
        names = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
        return PreTrainedTokenizerFast(tokenizer_object=core, **names)
    core = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    core.pre_tokenizer, core.decoder = digits if family == "llama" else byte_level, decoders.ByteLevel()
    specials = ["<s>", "<pad>", "</s>", "<mask>", "<end>"]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=specials, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    names = {"eos_token": "</s>", "bos_token": "<s>"}
    if family in ENCODERS or family == "bart":
        core.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        names |= {"pad_token": "<pad>", "mask_token": "<mask>"}
    elif family == "t5":
        core.post_processor = processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 2)]
        )
        names = {"eos_token": "</s>", "pad_token": "<pad>"}
    elif family == "llama":
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        names |= {"pad_token": "</s>", "padding_side": "left", "chat_template": CHAT}
    return PreTrainedTokenizerFast(tokenizer_object=core, **names)


def save_model(family, folder, seed=0, spare_rows=8, **changes):
    words = tokenizer(family)
    config = AutoConfig.for_model(
        family,
        vocab_size=len(words) + spare_rows,
        pad_token_id=words.pad_token_id,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
        # Weights large enough that attention is far from uniform.
        **{"initializer_range": 0.2} | (DECODERS | HYBRIDS | ENCODERS | TWO_STACKS)[family] | changes,
    )
    torch.manual_seed(seed)
    one_stack = AutoModelForMaskedLM if family in ENCODERS else AutoModelForCausalLM
    (AutoModelForSeq2SeqLM if family in TWO_STACKS else one_stack).from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def frame(per_class=(6, 2, 3), classes=("cooking", "health", "money")):
    rows = EVERYDAY[EVERYDAY.label.isin(classes)]
    parts = zip(("train", "validation", "test"), per_class, strict=True)
    return pd.concat(rows[rows.split == split].groupby("label").head(count) for split, count in parts)


def multi_label_frame():
    """Every second text gains a second class, and every fifth has none."""
    rows = frame().reset_index(drop=True)
    labels = [[] if at % 5 == 4 else sorted({name, "money" if at % 2 else name}) for at, name in enumerate(rows.label)]
    return rows.assign(label=labels)


def pair_frame():
    """Two texts a row, and a note that names the class."""
    rows = frame().reset_index(drop=True)
    words = rows.text.str.split()
    first, second = words.str[:4].str.join(" "), words.str[4:].str.join(" ")
    return rows.drop(columns="text").assign(premise=first, hypothesis=second, note="It is about " + rows.label)


def choice_frame():
    """Nested questions with two to four options."""
    rows = []
    for at, row in enumerate(frame().itertuples()):
        options = [name for name in ("cooking", "health", "money", "sport") if name != row.label][: 1 + at % 3]
        gold = at // 3 % (len(options) + 1)
        options.insert(gold, row.label)
        question = {"stem": row.text, "choices": [{"label": "ABCD"[n], "text": t} for n, t in enumerate(options)]}
        rows.append({"question": question, "answerKey": "ABCD"[gold], "why": f"{row.label} it is", "split": row.split})
    return pd.DataFrame(rows)
