"""A model with random weights in bfloat16, for timing: python benchmarks/qwen_shape.py FOLDER --size 0.5B.

The shapes are Qwen2.5's, but for 0.3B, which is its 0.5B with half the layers.
"""

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config, logging

SETTINGS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "0.3B": (896, 4864, 12, 14, 2),
    "0.5B": (896, 4864, 24, 14, 2),
    "3B": (2048, 11008, 36, 16, 2),
    "14B": (5120, 13824, 48, 40, 8),
}
DRAWN = 1_000_003  # Drawing each weight would take minutes, so this many are repeated. It is prime, so rows differ.


def main(folder: str, size: str = "0.5B", tokenizer: str = "distilbert/distilgpt2", adapter: str = "") -> None:
    words, shape = AutoTokenizer.from_pretrained(tokenizer), dict(zip(SETTINGS, SHAPES[size], strict=True))
    config = Qwen2Config(**shape, vocab_size=151936, tie_word_embeddings=size != "14B", eos_token_id=words.eos_token_id)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    drawn = config.initializer_range * torch.randn(DRAWN, generator=torch.Generator().manual_seed(0)).bfloat16()
    for at, (name, parameter) in enumerate(model.named_parameters()):
        values = drawn.roll(7919 * at)
        for part in parameter.data.view(-1).split(DRAWN):
            part.copy_(values[: len(part)] + ("norm" in name))
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if adapter:
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(adapter)


if __name__ == "__main__":
    typer.run(main)
