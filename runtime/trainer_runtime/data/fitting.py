"""Fits documents to a row: texts are cut into pieces, and `--overlong` decides about chats."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from trainer_runtime.data.formats.files import DataFile
from trainer_runtime.data.images.placing import before_image
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.tokens.token_cache import NO_LABELS, Entry
from trainer_runtime.data.tokens.tokenized import Tally, count_targets
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import counted


def pair_sizes(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens of each pair's prompt, of the pair with its prompt shared, and of both its documents.

    The prompt's last token is not shared, since it has a target in each answer.
    """
    prompts, whole = (index["length"] - index["targets"])[::2], index["length"][::2] + index["length"][1::2]
    return prompts, whole - (prompts - 1), whole


def fit_documents(
    entry: Entry, files: Sequence[DataFile], seq_len: int, options: DataOptions
) -> tuple[np.ndarray, list[Tally]]:
    """An index in which no document is longer than a row or `--max-length`, and what that cost."""
    limits = {"--seq-len": seq_len, "--max-length": options.max_length or math.inf}
    index, limit = entry.index, int(min(limits.values()))
    # A document with labels is never cut into pieces: a later piece would lack its prompt.
    overlong = (index["length"] > limit) & (index["label_start"] != NO_LABELS)
    if not overlong.any():
        return _split_texts(index, limit), []

    tally = partial(tally_of, index)
    longest = index[np.where(overlong, index["length"], 0).argmax()]
    in_the_way = [flag for flag, tokens in limits.items() if tokens < longest["length"]]
    raised = " ".join(f"{flag} {longest['length']}" for flag in in_the_way)
    room = f"{'a row' if limit == seq_len else 'the limit'} of {limit:,} tokens"
    if options.overlong == "error":
        raise UserError(
            f"{counted(int(overlong.sum()), 'chat')} of {len(index):,} cannot fit {room}. The longest has "
            f"{longest['length']:,}, at {files[longest['file']].place(longest['line'])}. "
            + _remedy(raised, entry, longest)
        )
    if options.overlong == "drop":
        tallies = tally(f"longer than {room}; {raised} would keep all", True, overlong)
        return _split_texts(index[~overlong], limit), tallies
    index = index.copy()
    index["length"][overlong] = [before_image(entry.read(it)[0], limit) for it in index[overlong]]
    index["targets"][overlong] = [count_targets(entry.read(document)[1]) for document in index[overlong]]
    emptied = overlong & (index["targets"] == 0)
    return _split_texts(index[~emptied], limit), [
        *tally(f"the prompt alone fills {room}; raise {' and '.join(in_the_way)}", True, emptied),
        *tally(f"truncated to {limit:,} tokens", False, overlong & ~emptied),
    ]


def fit_pairs(
    entry: Entry, files: Sequence[DataFile], seq_len: int, expanded_len: int, options: DataOptions
) -> tuple[np.ndarray, list[Tally]]:
    """An index in which each pair fits a row, and each document `--max-length`, and what that cost."""
    pairs, most = entry.index.reshape(-1, 2), options.max_length or expanded_len
    (prompts, distinct, whole), lengths = pair_sizes(entry.index), pairs["length"]
    room = np.minimum(expanded_len, seq_len + prompts - 1)  # for both documents
    too_large = whole > room
    overlong, tally = too_large | (lengths.max(axis=1) > most), partial(tally_of, pairs[:, 0])
    if not overlong.any():
        return entry.index, []
    needed = max(distinct.max(), math.ceil(whole.max() * seq_len / expanded_len))
    flags = {f"a row of {seq_len:,} tokens": f"--seq-len {needed}"} if too_large.any() else {}
    if options.max_length and lengths.max() > most:
        flags[f"the limit of {most:,} tokens"] = f"--max-length {lengths.max()}"
    limit, raised = " or ".join(flags), " ".join(flags.values())
    if options.overlong == "error":
        longest = pairs[np.where(overlong, whole, 0).argmax(), 0]
        raise UserError(
            f"{counted(int(overlong.sum()), 'pair')} of {len(pairs):,} cannot fit {limit}. The longest is at "
            f"{files[longest['file']].place(longest['line'])}. {_remedy(raised, entry, longest)}"
        )
    if options.overlong == "drop":
        return pairs[~overlong].ravel(), tally(
            f"longer than {limit}; {raised} would keep all", True, overlong
        )
    cut = np.minimum(np.maximum(room // 2, room - lengths.min(axis=1)), most)
    pairs, emptied = pairs.copy(), overlong & (cut <= prompts)
    pairs["length"] = np.minimum(lengths, cut[:, None])
    pairs["targets"] = pairs["length"] - prompts[:, None]
    return pairs[~emptied].ravel(), [
        *tally(f"the prompt alone fills {limit}; {raised} would keep all", True, emptied),
        *tally(f"truncated to fit {limit}", False, overlong & ~emptied),
    ]


def tally_of(index: np.ndarray, cause: str, dropped: bool, chosen: np.ndarray) -> list[Tally]:
    """A count of the chosen documents, if there are any."""
    return [
        Tally(cause, dropped, int(chosen.sum()), int(it["file"]), int(it["line"])) for it in index[chosen][:1]
    ]


def _remedy(raised: str, entry: Entry, longest: np.void) -> str:
    of_images = np.count_nonzero(entry.read(longest)[0] < 0)
    return f"Its images take {of_images:,}, and a lower --max-pixels shrinks them. " * bool(of_images) + (
        f"To keep all, build or train with {raised}, if the model takes that many. Or pass --overlong drop "
        "to leave them out, or --overlong truncate to cut their ends off."
    )


def _split_texts(index: np.ndarray, limit: int) -> np.ndarray:
    counts = -(-index["length"] // limit)
    if (counts == 1).all():
        return index
    pieces = np.repeat(index, counts)
    offsets = (np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)) * limit
    pieces["start"] += offsets
    pieces["weight_start"] += offsets * pieces["width"]
    pieces["length"] = np.minimum(pieces["length"] - offsets, limit)
    is_text = pieces["label_start"] == NO_LABELS
    pieces["targets"][is_text] = pieces["length"][is_text] - 1
    pieces["chat"][is_text] = pieces["start"][is_text]  # each piece may be held out on its own
    return pieces
