"""The multi-token prediction head in torch, as vLLM defines it, and checkpoints that have one."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import random_model, save_with_stacked_experts
from trainer_runtime.program import NO_TARGET


class MtpHead(torch.nn.Module):
    """Its parameters have the names that follow `mtp.` in a checkpoint."""

    def __init__(self, text_model):
        super().__init__()
        width, kinds = text_model.config.hidden_size, text_model.config.layer_types
        self.layers = torch.nn.ModuleList([copy.deepcopy(text_model.layers[kinds.index("full_attention")])])
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(text_model.norm))
        with torch.no_grad():
            for weight in self.parameters():
                weight.normal_(0, 0.3 if weight.dim() == 1 else weight.shape[-1] ** -0.5)

    def forward(self, next_embeddings, hidden, rotation):
        """Takes one document, as [1, tokens, features]."""
        both = torch.cat([self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(hidden)], -1)
        causal = torch.full((hidden.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](self.fc(both), position_embeddings=rotation, attention_mask=causal))


def save_with_head(folder, architecture="qwen3_5", **changes):
    """Writes a random model that has the head, and returns both."""
    model = random_model(architecture, **changes)
    head = MtpHead(model.model)
    save_with_stacked_experts(model, folder)
    add_head(folder, head)
    return model, head


def add_head(folder, head):
    path = folder / "model.safetensors"
    save_file(load_file(path) | head_tensors(head), path, {"format": "pt"})


def head_tensors(head):
    return {f"mtp.{name}": weight.detach().clone() for name, weight in head.named_parameters()}


def score_drafts(head, text_model, lm_head, embeddings, positions, labels):
    """The loss of each of a document's scored drafts, and whether it is right. Only the head has gradients.

    `embeddings` are [1, tokens, features], and `positions` [3, 1, tokens].
    """
    with torch.no_grad():
        hidden = text_model(inputs_embeds=embeddings, position_ids=positions).last_hidden_state
        rotation = text_model.rotary_emb(hidden, positions[..., :-2])
    logits = head(embeddings[:, 1:-1].detach(), hidden[:, :-2], rotation)[0] @ lm_head.weight.detach().T
    scored = (labels[1:-1] != NO_TARGET) & (labels[2:] != NO_TARGET)
    logits, targets = logits[scored], labels[2:][scored]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets


def score_documents(model, head, documents):
    """`score_drafts` over documents of text, each a pair of input ids and unshifted labels."""
    scores = []
    for ids, labels in ([torch.as_tensor(it).long() for it in document] for document in documents):
        if len(ids) > 2:
            embeddings, positions = (
                model.model.embed_tokens(ids[None]),
                torch.arange(len(ids)).expand(3, 1, -1),
            )
            scores.append(score_drafts(head, model.model, model.lm_head, embeddings, positions, labels))
    return tuple(torch.cat(column) for column in zip(*scores, strict=True))
