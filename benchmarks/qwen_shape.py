"""A model of Qwen2.5-0.5B's shape with random weights, for timing: python benchmarks/qwen_shape.py FOLDER."""

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def main(folder: str, tokenizer: str = "distilbert/distilgpt2") -> None:
    words = AutoTokenizer.from_pretrained(tokenizer)
    config = Qwen2Config(**SHAPE, eos_token_id=words.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
