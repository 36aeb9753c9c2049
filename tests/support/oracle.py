"""transformers and torch's AdamW, run live, as the oracle for whole updates."""

import torch
import torch.nn.functional as F

from harness.compare import assert_close


def summed_loss(model, rows):
    """One call a document: transformers cannot reset the convolution and the delta rule within a row."""
    for row in rows:
        for start in sorted(set(row.documents[0].tolist())):
            end = row.documents[1, start]
            targets = torch.tensor(row.targets[start:end], device=model.device).long()
            if (targets >= 0).any():
                tokens = torch.tensor(row.tokens[None, start:end], device=model.device).long()
                yield F.cross_entropy(
                    model(tokens, use_cache=False).logits[0].float(), targets, reduction="sum"
                )


def backward(model, rows):
    """Leaves the gradients of the mean loss in the model, and returns that loss."""
    targets, total = sum(row.num_targets for row in rows), 0.0
    for loss in summed_loss(model, rows):
        (loss / targets).backward()
        total += loss.item()
    return total / targets


def adamw(parameters, learning_rate):
    """With our defaults."""
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95), eps=1e-8)


def assert_same_updates(ours, parameters, updates, backward, learning_rate, tolerance):
    """Holds a trace of `run_updates` against torch. `backward(rows)` leaves gradients and gives the loss."""
    assert ours.weights.keys() == parameters.keys()
    before = {name: weight.detach().numpy().copy() for name, weight in parameters.items()}
    optimizer = adamw(parameters.values(), learning_rate)
    for step, (rows, (loss, grad_norm, applied)) in enumerate(zip(updates, ours.outcomes, strict=True)):
        optimizer.zero_grad()
        assert_close(loss, backward(rows), tolerance, "loss")
        for name, weight in parameters.items() if step == 0 else ():
            assert_close(ours.gradients[name], weight.grad.numpy(), tolerance, f"gradient of {name}")
        expected_norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item()
        assert_close(grad_norm, expected_norm, tolerance, "gradient norm")
        assert applied
        optimizer.step()
    for name, weight in parameters.items():
        after = weight.detach().numpy()
        assert_close(ours.weights[name], after, tolerance, name)
        # A few small updates barely move a weight, so the movement is checked by itself too.
        assert_close(ours.weights[name] - before[name], after - before[name], 1e-2, f"movement of {name}")


def weights(model):
    return {name: weight.detach().cpu().numpy().copy() for name, weight in model.named_parameters()}


def gradients(model):
    return {name: weight.grad.float().cpu().numpy().copy() for name, weight in model.named_parameters()}
