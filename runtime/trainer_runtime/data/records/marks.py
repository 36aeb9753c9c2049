"""The marks with which other trainers' formats weigh a record or a turn, or keep it from being trained on."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.fields import keyword
from trainer_runtime.data.records.media import IMAGE_FIELDS
from trainer_runtime.system.terminal_text import quoted

# On a turn. In order: OpenAI's, Axolotl's two, ms-swift's two, and LlamaFactory's.
TURN_MARKS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight")
# On a record. Its `loss` is more often a model's score than a mark.
_RECORD_MARKS = ("weight", "train", "training", "loss_scale", "loss_weight", "sample_weight")
# On a record, false for an undesirable answer: TRL's and ms-swift's, and LlamaFactory's.
_VERDICTS = ("label", "kto_tag")
_SWITCHES = ("train", "training", "loss")  # these marks are true or false, and the others are weights
LARGEST_WEIGHT = 1e6
_OFFSETS = re.compile(r"train(ing)?_details?$")


def take_turn_mark(fields: dict[str, Any], is_assistant: bool) -> float | None:
    """The turn's weight, if it has one. A turn that is not to be trained has 0."""
    for name in fields:
        if _OFFSETS.search(name) and fields[name]:
            raise part_of_a_turn(name)
        if is_assistant and (name.endswith("mask") or (name == "masked" and _is_true(fields[name]))):
            raise BadRecord(  # in some formats a true mask trains a turn, and in others it hides one
                f"an assistant's turn has {quoted(name)}",
                "Remove it, and give each turn that must not be trained a 'weight' of 0.",
            )
    given = [name for name in TURN_MARKS if name in fields]
    if not given:
        return None
    weight = take_weight(fields, given)
    if not is_assistant and weight not in (0, 1):
        raise BadRecord(
            "a turn that is not the assistant's has a weight",
            "Weigh the whole record, or write the example as 'segments'.",
        )
    # On another role's turn, a weight of 1 changes nothing, but a switch asks to train it.
    return None if not is_assistant and weight == 1 and given[0] not in _SWITCHES else weight


def take_weight(fields: dict[str, Any], names: Iterable[str]) -> float:
    """Removes the marks of these names, and gives the weight that they agree on, or else 1."""
    weights = {name: _as_weight(name, mark) for name in names if (mark := fields.pop(name, "")) != ""}
    numbers = {weight for name, weight in weights.items() if not (name in _SWITCHES and weight)}
    if len(numbers) > 1 or (0 in numbers and any(weights.values())):
        raise BadRecord(f"{' and '.join(map(quoted, weights))} are both given, and differ", "Keep one.")
    return numbers.pop() if numbers else 1.0


def _as_weight(name: str, mark: Any) -> float:
    if _is_true(mark) or _is_false(mark):
        return float(_is_true(mark))
    with suppress(TypeError, ValueError, OverflowError):
        if name not in _SWITCHES and abs(weight := float(mark)) <= LARGEST_WEIGHT:
            return weight
    wanted = "true or false" if name in _SWITCHES else f"a number within {LARGEST_WEIGHT:,.0f} of 0"
    raise BadRecord(
        f"its {name!r} is not {wanted}", f"It is {quoted(mark)}. If it is no mark, rename or remove it."
    )


def mark_against_training(fields: dict[str, Any]) -> str | None:
    """The field that keeps a whole record from being trained on, if one does."""
    return next((name for name in _RECORD_MARKS if name in fields and _is_false(fields[name])), None)


def take_record_weight(fields: dict[str, Any]) -> float:
    return 1.0 if fields.keys().isdisjoint(_RECORD_MARKS) else take_weight(fields, _RECORD_MARKS)


def take_part_mark(fields: dict[str, Any]) -> str:
    """Removes the marks of a content part or a call, and names one that is not for training it in full."""
    marks = {name: fields.pop(name) for name in TURN_MARKS if name in fields}
    return next((name for name, mark in marks.items() if not _is_true(mark)), "")


def part_of_a_turn(name: str) -> BadRecord:
    return BadRecord(
        f"{quoted(name)} marks only a part of a turn for training",
        "A turn is trained whole or not at all. Mark the turn, or write the example as 'segments'.",
    )


def refuse_undesirable(fields: dict[str, Any], may_be_a_class: bool) -> None:
    """Refuses an answer that is labelled as bad. Beside named columns, a `label` of 0 is a class."""
    for name in _VERDICTS:
        is_class = may_be_a_class and name == "label" and keyword(str(fields.get(name))) != "false"
        if _is_false(fields.get(name)) and not is_class:
            raise BadRecord(
                f"this answer is labelled undesirable by {name!r}",
                "Remove such records, which teach it. If the label is only a class, add "
                f",field.class={name} to the name of the data.",
            )


def is_approval(name: str, value: Any) -> bool:
    return name in _VERDICTS and _is_true(value)


def _is_true(value: Any) -> bool:
    return isinstance(value, str | int | float) and keyword(str(value)) in ("true", "1", "1.0")


def _is_false(value: Any) -> bool:
    return isinstance(value, str | int | float) and keyword(str(value)) in ("false", "0", "0.0")


def refuse_comparisons(fields: dict[str, Any]) -> None:
    """Refuses preference data and step-by-step labels, which hold answers that must not be learnt."""
    if "completions" in fields and "labels" in fields:
        raise BadRecord(
            "its 'completions' are steps with 'labels', for a reward model",
            "Join the steps of the right solutions into one 'completion'.",
        )
    rejected = [name for name in ("rejected_response", "rejected_messages") if fields.get(name)]
    if "chosen" in fields and "rejected" in fields:
        rejected.append("rejected")
    if rejected:
        raise BadRecord(
            f"this is preference data, with {rejected[0]!r}",
            "`trainer-compiler train --objective dpo` trains on the pairs. "
            f"For its better answers alone: --data-fields {_better_answer_fields(fields)}.",
        )


def _better_answer_fields(fields: dict[str, Any]) -> str:
    """The --data-fields that reads the preferred answers, with fields that other records may have."""
    chosen = fields.get("chosen")
    context = ",".join(["system,tools,chat_template_kwargs", *filter(fields.__contains__, IMAGE_FIELDS)])
    chat = next((name for name in ("messages", "conversations", "conversation") if name in fields), None)
    if "chosen_messages" in fields:
        return f"messages=chosen_messages,{context}"
    if chosen is None and chat:
        return f"{chat},{context}"
    if isinstance(chosen, list) and len(chosen) > 1 and not _is_assistants(chosen[0]):  # with its prompt
        return f"messages=chosen,{context}"
    if chat:
        return f"prompt={chat},completion=chosen,{context}"
    answer = "chosen" if chosen is not None else "response" if "response" in fields else "output"
    if "prompt" in fields:
        return f"prompt,{'response' if answer == 'response' else f'completion={answer}'},{context}"
    if requests := [name for name in ("instruction", "question", "query") if name in fields]:
        return f"{','.join(requests)},input,context,output={answer},history,{context}"
    return f"input,output={answer},{context}" if "input" in fields else "text=chosen"


def _is_assistants(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role", message.get("from")) in ("assistant", "gpt")
