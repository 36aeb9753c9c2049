"""What grpo.py and distillation.py share: the loop that samples and updates, and a sampler that asks vLLM."""

import argparse
import json
import os
import urllib.request
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import numpy as np

from trainer_compiler import api

Record = dict[str, Any]  # a line of the prompts file
Figures = dict[str, float]


@dataclass(frozen=True)
class Rollout:
    """One answer, in the very tokens that were sampled. Tokenizing its text again could give others."""

    prompt_ids: list[int]
    answer_ids: list[int]
    logprobs: list[float]  # the sampler's, of each token of the answer
    text: str

    def document(self, advantages: float | np.ndarray) -> dict[str, np.ndarray]:
        """The document for a policy loss, with one advantage for the answer or one for each of its tokens."""
        prompt = np.zeros(len(self.prompt_ids))
        return {
            "input_ids": np.array(self.prompt_ids + self.answer_ids),
            "labels": np.array([-100] * len(prompt) + self.answer_ids),
            "logprobs": np.append(prompt, self.logprobs),
            "advantages": np.append(prompt, np.broadcast_to(advantages, len(self.answer_ids))),
        }


# Given an adapter's folder, some records and a number, it returns so many answers to each record's prompt.
Sampler = Callable[[Path, list[Record], int], list[list[Rollout]]]
# Given the records and their answers, it adds their gradient to the engine's.
Learner = Callable[[api.Engine, list[Record], list[list[Rollout]]], Figures]


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face folder or a hub id")
    parser.add_argument("prompts", type=Path, help="JSON lines, each with a `prompt`")
    parser.add_argument("out", type=Path, help="for adapter/ and state/; a run that is there goes on")
    parser.add_argument("--server", required=True, metavar="URL", help="the vLLM server of the model")
    parser.add_argument("--steps", type=int, default=200, help="updates")
    parser.add_argument("--prompts-per-step", type=int, default=32, help="drawn at random")
    parser.add_argument("--group-size", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--max-tokens", type=int, default=1024, help="in an answer")
    parser.add_argument("--learning-rate", type=float, default=2e-5, help="constant")
    parser.add_argument("--save-steps", type=int, default=10, help="updates between checkpoints")
    parser.add_argument("--gpus", default="auto", help="that train")
    parser.add_argument("--lora-r", type=int, default=16, help="the adapter's rank")
    parser.add_argument("--seq-len", type=int, default=8192, help="tokens in a row")
    parser.add_argument("--share-prefixes", type=float, default=2, help="how far shared prompts extend a row")
    return parser


def train(settings: argparse.Namespace, sample: Sampler, learn: Learner) -> None:
    """Samples from the newest adapter and updates it, in turn. Prints each step's figures as JSON."""
    records, adapter, state = read_prompts(settings.prompts), settings.out / "adapter", settings.out / "state"
    build = {name: getattr(settings, name) for name in ("seq_len", "lora_r", "share_prefixes")}
    trainer = api.build(api.make_job(api.load_model(settings.model), settings.gpus, **build))
    with trainer.engine(settings.model, resume=state if api.Engine.can_resume(state) else None) as engine:
        for step in range(engine.step + 1, settings.steps + 1):
            order = np.random.default_rng(step).permutation(len(records))
            drawn = [records[at] for at in order[: settings.prompts_per_step]]
            figures = learn(engine, drawn, sample(engine.save_weights(adapter), drawn, settings.group_size))
            update = engine.optim_step(settings.learning_rate, weight_decay=0)
            print(json.dumps({"step": step, **figures, "grad_norm": update.grad_norm}), flush=True)
            if step % settings.save_steps == 0 or step == settings.steps:
                engine.save_state(state)
        engine.save_weights(adapter)


def read_prompts(path: Path) -> list[Record]:
    """Reads JSON lines whose `prompt` is a list of messages, or the text of a user's message."""
    records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    for record in records:
        if isinstance(record["prompt"], str):
            record["prompt"] = [{"role": "user", "content": record["prompt"]}]
    return records


def sample_with_vllm(
    server: str, max_tokens: int, adapter: Path, records: list[Record], count: int
) -> list[list[Rollout]]:
    """With its first two arguments bound, a Sampler. The server must see the adapter's folder."""
    name = f"policy-{uuid.uuid4().hex}"  # a new one, so that no prefix that an older adapter cached is reused
    request = {"model": name, "n": count, "max_completion_tokens": max_tokens}
    # The model's own generation settings would draw from another distribution than the one that is trained.
    request |= {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    request |= {"logprobs": True, "return_token_ids": True}

    def answer(record: Record) -> list[Rollout]:
        reply = json.loads(post(server, "chat/completions", request | {"messages": record["prompt"]}))
        return [
            Rollout(
                reply["prompt_token_ids"],
                choice["token_ids"],
                [token["logprob"] for token in choice["logprobs"]["content"]],
                choice["message"]["content"] or "",
            )
            for choice in reply["choices"]
        ]

    post(server, "load_lora_adapter", {"lora_name": name, "lora_path": str(adapter)})
    try:
        with ThreadPoolExecutor(len(records)) as pool:
            return list(pool.map(answer, records))
    finally:
        post(server, "unload_lora_adapter", {"lora_name": name})


def post(server: str, route: str, body: dict[str, Any]) -> bytes:
    request = urllib.request.Request(f"{server.rstrip('/')}/v1/{route}", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    if key := os.environ.get("VLLM_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=3600) as reply:
            return bytes(reply.read())
    except HTTPError as error:
        raise SystemExit(f"{request.full_url} answered {error.code}: {error.read().decode()}") from error
    except OSError as error:
        raise SystemExit(f"Cannot reach {server}: {error}. Start vLLM there first.") from error
