"""Fine-tunes a small Qwen3.5 model on Longwave, generates from it, and reloads it without Longwave.

The model starts from random weights, so nothing is downloaded. It learns to count on in the step
that its prompt shows, from packed batches. Run `python -m examples.finetune`.
"""

import tempfile

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3_5TextConfig

import longwave

NUMBERS, LARGEST_STEP = 16, 3
SAMPLES, STEPS, REPORT_EVERY = 16, 120, 20
PROMPT, GENERATED = 3, 8
CONFIG = Qwen3_5TextConfig(
    vocab_size=NUMBERS,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
)


def count(length: int) -> Tensor:
    step = torch.randint(1, LARGEST_STEP + 1, ())
    return (torch.randint(NUMBERS, ()) + step * torch.arange(length)) % NUMBERS


def packed_batch(device: torch.device) -> dict[str, Tensor]:
    """One row without padding. A sample's first two numbers cannot be predicted."""
    lengths = torch.randint(4, 16, (SAMPLES,)).tolist()
    tokens = torch.cat([count(length) for length in lengths])[None].to(device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    labels = tokens.masked_fill(positions < 2, -100)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels}


def train(model: PreTrainedModel) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-3)
    for step in range(STEPS + 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = model(**packed_batch(model.device)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % REPORT_EVERY == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")


def main(device: str) -> float:
    """Returns the share of prompts that are continued without a mistake."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG).to(device)
    print(f"{longwave.compat.accelerate(model)} layer accelerated")
    train(model)

    want = torch.stack([count(PROMPT + GENERATED) for _ in range(32)]).to(device)
    got = model.eval().generate(want[:, :PROMPT], max_new_tokens=GENERATED)
    for row in got[:3].tolist():
        print(*row[:PROMPT], "->", *row[PROMPT:])
    accuracy = (got == want).all(1).float().mean().item()
    print(f"{accuracy:.0%} of {len(want)} prompts are continued without a mistake")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = AutoModelForCausalLM.from_pretrained(folder).to(device).state_dict()
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)
    print("the saved weights load in plain transformers")
    return accuracy


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
