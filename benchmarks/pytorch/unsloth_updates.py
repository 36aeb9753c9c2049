"""Times Unsloth's LoRA updates in bf16 on random tokens, and prints one line of JSON.

Its arguments are a model's folder, the tokens in a row, the adapters' rank, and the number of timed updates.
Activation checkpointing is off, which is Unsloth's fastest setting.
"""

import json
import statistics
import sys
import time

from unsloth import FastLanguageModel  # isort: skip (it patches the libraries that are imported after it)
import torch

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
WARM_UP = 3  # updates, in which Triton compiles


def time_updates(folder: str, seq_len: int, rank: int, updates: int) -> list[float]:
    fastest = {"use_gradient_checkpointing": False}
    base, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=seq_len, dtype=torch.bfloat16, load_in_4bit=False, **fastest
    )
    model = FastLanguageModel.get_peft_model(base, r=rank, target_modules=PROJECTIONS, **fastest)
    model.train()
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-5, fused=True)

    def update(row: torch.Tensor) -> float:
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=row, labels=row).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    rows = torch.randint(model.config.vocab_size, (WARM_UP + updates, 1, seq_len), device="cuda")
    return [update(row) for row in rows][WARM_UP:]


if __name__ == "__main__":
    seconds = time_updates(sys.argv[1], *map(int, sys.argv[2:]))
    peak_bytes = torch.cuda.max_memory_allocated()
    print(json.dumps({"step_seconds": statistics.median(seconds), "peak_bytes": peak_bytes}))
