"""Tokenizes a stream of texts in batches: on every core, and while the next batch is being read."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress

import numpy as np

from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.tokenizer import CharacterRange, Tokenizer
from trainer_runtime.data.tokens.long_text import Part, cut_into_parts
from trainer_runtime.data.tokens.tokenized import Document, Notice, count_targets
from trainer_runtime.program import NO_TARGET

_BATCH_CHARACTERS = 2**20
_PARTS_AT_ONCE = 32
_ITEM_OVERHEAD = 100  # in characters, so that a batch of tiny items is bounded too
NO_TARGETS = "no assistant turn or completion to train on"


@dataclass(frozen=True, slots=True)
class TextJob:
    file: int
    line: int
    part: Part
    tokenizer: Tokenizer


@dataclass(frozen=True, slots=True)
class MaskedJob:
    file: int
    line: int
    text: str
    targets: Sequence[CharacterRange]
    tokenizer: Tokenizer
    is_chat: bool  # a template writes the special tokens itself
    cut: int = 0  # if not 0, the two sides of this place are tokenized apart, and the targets start at one
    same_chat: bool = False  # another document of the chat before
    weighted: Sequence[tuple[CharacterRange, float]] = ()  # the targets whose weight is not 1
    images: Sequence[ImageSource] = ()


@dataclass(frozen=True, slots=True)
class AnswerJob:
    """One document of a pair. Its targets start where either document departs from the prompt's tokens."""

    file: int
    line: int
    texts: tuple[tuple[Tokenizer, str], ...]  # the prompt, and then the whole of each document
    is_chat: bool
    is_rejected: bool
    images: Sequence[ImageSource] = ()  # of the prompt


Item = TextJob | MaskedJob | AnswerJob | Document | Notice


def encode_stream(items: Iterable[Item]) -> Iterator[Document | Notice]:
    with ThreadPoolExecutor(1) as pool:  # the tokenizer has threads of its own
        running: Future[list[Document | Notice]] | None = None
        for batch in _batches(items):
            finished, running = running, pool.submit(_encode_batch, batch)
            if finished:
                yield from finished.result()
        if running:
            yield from running.result()


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += _ITEM_OVERHEAD + _size(item) + sum(map(len, getattr(item, "images", ())))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _size(item: Item) -> int:
    if isinstance(item, TextJob):
        return len(item.part.text)
    if isinstance(item, MaskedJob):
        return len(item.text)
    if isinstance(item, AnswerJob):
        return len(item.texts[1 + item.is_rejected][1])
    return len(item.tokens) if isinstance(item, Document) else 0


def _encode_batch(batch: list[Item]) -> list[Document | Notice]:
    texts = [item for item in batch if isinstance(item, TextJob)]
    text_ids = iter(texts[0].tokenizer.encode([job.part.text for job in texts]) if texts else ())
    kinds: dict[tuple[Tokenizer, bool], list[MaskedJob]] = {}
    for item in batch:
        if isinstance(item, MaskedJob) and not _is_long(item):
            kinds.setdefault((item.tokenizer, item.cut > 0), []).append(item)
    masked = {kind: iter(_encode_masked(jobs)) for kind, jobs in kinds.items()}
    of_pairs = _encode_once(text for item in batch if isinstance(item, AnswerJob) for text in item.texts)
    results: list[Document | Notice] = []
    for item in batch:
        if isinstance(item, TextJob):
            results.append(_text_document(item, next(text_ids)))
        elif isinstance(item, MaskedJob):
            encoded = _encode_long(item) if _is_long(item) else next(masked[item.tokenizer, item.cut > 0])
            results.append(_masked_document(item, *encoded))
        elif isinstance(item, AnswerJob):
            results.append(_answer_document(item, [of_pairs[text] for text in item.texts]))
        else:
            results.append(item)
    return results


def _encode_once(texts: Iterable[tuple[Tokenizer, str]]) -> dict[tuple[Tokenizer, str], np.ndarray]:
    distinct = dict.fromkeys(texts)
    encoded: dict[tuple[Tokenizer, str], np.ndarray] = {}
    for tokenizer in {tokenizer for tokenizer, _ in distinct}:
        its = [key for key in distinct if key[0] is tokenizer]
        encoded.update(zip(its, tokenizer.encode([text for _, text in its]), strict=True))
    return encoded


def _encode_masked(jobs: list[MaskedJob]) -> list[tuple[np.ndarray, list[CharacterRange]]]:
    """The ids, and the spans of the targets and then of the weighted ones.

    The jobs have one tokenizer, and a cut in all or in none.
    """
    tokenizer = jobs[0].tokenizer
    if not jobs[0].cut:
        spans = [[*job.targets, *(span for span, _ in job.weighted)] for job in jobs]
        return tokenizer.encode_with_spans([job.text for job in jobs], spans)
    sides = tokenizer.encode([side for job in jobs for side in (job.text[: job.cut], job.text[job.cut :])])
    return [
        (np.append(prompt, answer), [(len(prompt) if job.targets[0][0] else 0, len(prompt) + len(answer))])
        for job, prompt, answer in zip(jobs, sides[::2], sides[1::2], strict=True)
    ]


def _is_long(job: MaskedJob) -> bool:
    return len(job.text) > _BATCH_CHARACTERS and not job.weighted


def _encode_long(job: MaskedJob) -> tuple[np.ndarray, list[CharacterRange]]:
    """Encodes a text in parts, since the tokenizer takes some 200 bytes for each character at once."""
    parts, wanted = list(cut_into_parts([job.text], job.tokenizer)), np.array(job.targets, int).reshape(-1, 2)
    ids, targets, length = [], [], 0
    for first in range(0, len(parts), _PARTS_AT_ONCE):
        batch = parts[first : first + _PARTS_AT_ONCE]
        clipped = (np.clip(wanted - part.start, 0, len(part.text)) for part in batch)
        spans = [list(map(tuple, it[it[:, 0] < it[:, 1]].tolist())) for it in clipped]
        encoded = _encode_parts([part.text for part in batch], spans, job.tokenizer)
        for part, (its_ids, its_targets) in zip(batch, encoded, strict=True):
            shift = length - part.repeated_tokens
            targets += [(max(start + shift, length), max(end + shift, length)) for start, end in its_targets]
            ids.append(its_ids[part.repeated_tokens :])
            length += len(ids[-1])
    return np.concatenate(ids), targets


def _encode_parts(
    texts: list[str], spans: list[list[CharacterRange]], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, list[CharacterRange]]]:
    """Encodes the parts, and asks for offsets, which double the cost, only where a span starts or ends."""
    is_uniform = [its in ([], [(0, len(text))]) for text, its in zip(texts, spans, strict=True)]
    mixed = [not it for it in is_uniform]
    plain = iter(tokenizer.encode(list(compress(texts, is_uniform))))
    exact = iter(tokenizer.encode_with_spans(list(compress(texts, mixed)), list(compress(spans, mixed))))
    for uniform, its_spans in zip(is_uniform, spans, strict=True):
        yield ((ids := next(plain)), [(0, len(ids))] * len(its_spans)) if uniform else next(exact)


def _text_document(job: TextJob, ids: np.ndarray) -> Document | Notice:
    part, tokenizer = job.part, job.tokenizer
    ids = ids[part.repeated_tokens :]
    if part.is_first and part.is_last and not len(ids):
        return Notice(job.file, job.line, "empty")
    opening = _missing_opening(ids, tokenizer) if part.is_first else []
    ending = _missing_ending(part.text, ids, tokenizer.document_end, tokenizer) if part.is_last else []
    return Document(job.file, job.line, _joined(opening, ids, ending), continues=not part.is_first)


def _masked_document(job: MaskedJob, ids: np.ndarray, spans: list[CharacterRange]) -> Document | Notice:
    labels, count = np.full_like(ids, NO_TARGET), len(spans) - len(job.weighted)
    for start, end in spans[:count]:
        labels[start:end] = ids[start:end]
    weights = np.ones(len(ids)) if job.weighted else None  # only of chats and segments, which gain no tokens
    if weights is not None:
        for (start, end), (_, weight) in zip(spans[count:], job.weighted, strict=True):
            weights[start:end] = weight
    if not job.is_chat:
        opening = _missing_opening(ids, job.tokenizer)
        ending = _missing_ending(job.text, ids, job.tokenizer.answer_end, job.tokenizer)
        ids, labels = _joined(opening, ids, ending), _joined([NO_TARGET] * len(opening), labels, ending)
    if not count_targets(labels):
        return Notice(job.file, job.line, NO_TARGETS)
    document = Document(job.file, job.line, ids, labels, same_chat=job.same_chat, weights=weights)
    return _with_images(document, job.images, job.tokenizer)


def _answer_document(job: AnswerJob, encoded: list[np.ndarray]) -> Document | Notice:
    prompt, *wholes = encoded
    if not job.is_chat:
        tokenizer = job.texts[0][0]
        prompt = _joined(_missing_opening(prompt, tokenizer), prompt, [])
        endings = (
            _missing_ending(text, ids, tokenizer.answer_end, tokenizer)
            for (_, text), ids in zip(job.texts[1:], wholes, strict=True)
        )
        wholes = [
            _joined(_missing_opening(it, tokenizer), it, end) for it, end in zip(wholes, endings, strict=True)
        ]
    common = min(len(prompt), *map(len, wholes))
    agree = (prompt[:common] == wholes[0][:common]) & (prompt[:common] == wholes[1][:common])
    start, ids = max(int(np.append(agree, False).argmin()), 1), wholes[job.is_rejected]
    if start >= min(map(len, wholes)):
        return Notice(job.file, job.line, "of a pair in which an answer has no token")
    labels = np.where(np.arange(len(ids)) < start, NO_TARGET, ids)
    document = Document(job.file, job.line, ids, labels, same_chat=job.is_rejected)
    return _with_images(document, job.images, job.texts[0][0])


def _with_images(document: Document, images: Sequence[ImageSource], tokenizer: Tokenizer) -> Document:
    return document.with_images(document.tokens == tokenizer.image_ids[1], images) if images else document


def _missing_opening(ids: np.ndarray, tokenizer: Tokenizer) -> list[int]:
    """The tokens that open a document, such as a BOS, unless the text already starts with them."""
    return [] if ids[: len(tokenizer.opening)].tolist() == tokenizer.opening else tokenizer.opening


def _missing_ending(text: str, ids: np.ndarray, ending: list[int], tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a document, unless the text has an end token before its trailing white space."""
    ends = [*tokenizer.stops, *ending]
    words = text.rstrip()
    if len(words) < len(text):
        spellings = tuple(tokenizer.added_tokens[it].content for it in ends if it in tokenizer.added_tokens)
        if words.endswith(spellings) and np.isin(ids[len(words) - len(text) - 1 :], ends).any():
            return []
    return [] if len(ids) and ids[-1] in ends else ending


def _joined(opening: list[int], ids: np.ndarray, ending: list[int]) -> np.ndarray:
    return np.concatenate([np.array(opening, ids.dtype), ids, np.array(ending, ids.dtype)])
