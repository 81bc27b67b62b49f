"""Trains a small Based model on associative recall, then decodes from its state.

A sequence lists pairs of a key and a value, new each time, and then repeats the keys in another
order. The model must follow each repeated key with its value. Run `python -m examples.recall`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from longwave.nn import BasedLinearAttention

SYMBOLS = 32  # keys are 0 to 31, and values 32 to 63
PAIRS = 8
HIDDEN, HEADS = 64, 2
BATCH, STEPS, REPORT_EVERY = 32, 200, 20
QUESTIONS = slice(2 * PAIRS, None, 2)  # where the repeated keys are
ANSWERS = slice(2 * PAIRS + 1, None, 2)


def make_sequences(count: int, device: str) -> Tensor:
    keys = torch.rand(count, SYMBOLS, device=device).argsort()[:, :PAIRS]
    values = SYMBOLS + torch.randint_like(keys, SYMBOLS)
    pairs = torch.stack([keys, values], dim=2)
    order = torch.rand(count, PAIRS, 1, device=device).argsort(dim=1)
    return torch.cat([pairs, pairs.take_along_dim(order, dim=1)], dim=1).flatten(1)


class Recaller(nn.Module):
    """One Based layer. A position also sees the token before it, which ties a value to its key."""

    def __init__(self) -> None:
        super().__init__()
        self.current = nn.Embedding(2 * SYMBOLS, HIDDEN)
        self.previous = nn.Embedding(2 * SYMBOLS, HIDDEN)
        self.attention = BasedLinearAttention(HIDDEN, num_key_value_heads=HEADS, num_heads=HEADS)
        self.head = nn.Linear(HIDDEN, 2 * SYMBOLS)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.current(tokens) + pad(self.previous(tokens[:, :-1]), (0, 0, 1, 0))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.attention(self.embed(tokens)))

    def prefill(self, tokens: Tensor) -> Tensor:
        """Returns the state after the tokens."""
        return self.attention.prefill(self.embed(tokens))[1]

    def step(self, previous: Tensor, token: Tensor, state: Tensor) -> Tensor:
        """Adds one token a sequence to the state, and returns the likeliest next one."""
        x = self.current(token) + self.previous(previous)
        return self.head(self.attention.step(x[:, None], state))[:, 0].argmax(-1)


def mixed_precision(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def train(model: Recaller, device: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(STEPS + 1):
        tokens = make_sequences(BATCH, device)
        with mixed_precision(device):
            logits = model(tokens)[:, QUESTIONS]
            loss = cross_entropy(logits.flatten(0, 1), tokens[:, ANSWERS].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % REPORT_EVERY == 0:
            accuracy = (logits.argmax(-1) == tokens[:, ANSWERS]).float().mean()
            print(f"step {step:4}  loss {loss.item():.3f}  accuracy {accuracy.item():4.0%}")


@torch.no_grad()
def decode(model: Recaller, tokens: Tensor) -> Tensor:
    """Answers the questions one at a time. The pairs are known only through the state."""
    state = model.prefill(tokens[:, : 2 * PAIRS])
    previous, answers = tokens[:, 2 * PAIRS - 1], []
    for question in tokens[:, QUESTIONS].unbind(1):
        answer = model.step(previous, question, state)
        model.step(question, answer, state)
        answers.append(previous := answer)
    return torch.stack(answers, dim=1)


def pairs_text(keys: Tensor, values: Tensor) -> str:
    return "  ".join(f"{k:2}:{v}" for k, v in zip(keys.tolist(), values.tolist(), strict=True))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Recaller().to(device)
    train(model, device)

    tokens = make_sequences(256, device)
    with mixed_precision(device):
        answers = decode(model, tokens)
    print("\nshown   ", pairs_text(*tokens[0, : 2 * PAIRS].view(PAIRS, 2).unbind(1)))
    print("recalled", pairs_text(tokens[0, QUESTIONS], answers[0]))
    accuracy = (answers == tokens[:, ANSWERS]).float().mean().item()
    print(f"decoded from the state: {accuracy:.1%} of {answers.numel()} answers are right")


if __name__ == "__main__":
    main()
