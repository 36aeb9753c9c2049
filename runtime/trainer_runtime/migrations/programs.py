"""Brings a Program that an earlier release stored to the present format.

Format 2 only added fields, whose defaults mean what format 1 meant. Format 3 has one matmul operator where
there were twelve, and takes each token's position and weight from ports.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainer_runtime.program import (
    ADAPTER_SUFFIXES,
    POSITIONS,
    TOKEN_WEIGHTS,
    Buffer,
    Compute,
    Copy,
    Instruction,
    Lora,
    Program,
    Trial,
)
from trainer_runtime.tensor import DType, Tensor

OLDEST_FORMAT = 1
_ALIGNMENT = 256

_Attributes = dict[str, Any]


def upgrade(program: Program, version: int) -> Program:
    if version >= 3:
        return program
    if matrices := [it for it in program.model.adapters if it.name.endswith(ADAPTER_SUFFIXES[0])]:
        program = replace(program, model=replace(program.model, lora=Lora(matrices[0].shape[0])))
    program = _with_port(program, POSITIONS, "i32", program.expanded_len)
    program = _with_port(program, TOKEN_WEIGHTS, "f32", program.job.rank_len)
    entries = {
        name: tuple(_instruction(program, it) for it in items) for name, items in program.entries.items()
    }
    return replace(program, entries=entries, trials=tuple(_trial(program, it) for it in program.trials))


def upgrade_operator(name: str, attributes: _Attributes) -> tuple[str, _Attributes]:
    """An operator of format 1 or 2, as format 3 names it."""
    if not name.endswith("matmul"):
        return name, attributes
    is_scaled, is_wide = "scaled" in name, attributes.get("widen", False)
    epilogue: _Attributes = {"kind": "store_wide" if is_wide else "store"}
    if "swiglu_grad" in name:
        epilogue = {"kind": "swiglu_grad", "keep_hidden": attributes.get("keep_hidden", True)}
    elif "swiglu" in name:
        epilogue = {"kind": "swiglu", "keep_gate_up": attributes["keep_gate_up"]}
    is_forward = attributes.get("transpose_b", attributes.get("transpose_thin_b", "swiglu_grad" not in name))
    layout = {
        "kind": "layout",
        "transpose_a": attributes.get("transpose_a", False),
        "transpose_b": is_forward,
    }
    scaling = {"kind": "scaling", "per_column": is_wide, "finds": attributes.get("scales", [])}
    return "matmul", {
        "layout": layout | {"transpose_b": is_forward or is_scaled},
        "epilogue": epilogue,
        "scaling": scaling if is_scaled else None,
        "low_rank": {"kind": "low_rank", "layout": layout} if name.startswith("widened") else None,
    }


def _with_port(program: Program, name: str, dtype: DType, size: int) -> Program:
    """Adds a row input after the end of the device arena."""
    offset = -(-program.arena_bytes["device"] // _ALIGNMENT) * _ALIGNMENT
    port = Tensor("device", offset, dtype, (size,), size, buffer=len(program.buffers))
    return replace(
        program,
        arena_bytes=program.arena_bytes | {"device": port.end},
        buffers=(*program.buffers, Buffer(name, "ports", "device", offset, port.row_bytes, lasting=True)),
        ports=replace(program.ports, row_inputs=program.ports.row_inputs | {name: port}),
    )


def _instruction(program: Program, old: Instruction) -> Instruction:
    if not isinstance(old, Compute):
        return old
    ports = program.ports.row_inputs
    if old.operator == "loss_weights":
        calls = (Copy(ports[TOKEN_WEIGHTS], *old.outputs),) if old.calls else ()
        return replace(old, operator="duplicate", attributes={}, inputs=(ports[TOKEN_WEIGHTS],), calls=calls)
    if old.operator == "rope_table":  # its compiled kernel goes on reading the documents' bounds
        return replace(old, inputs=(ports[POSITIONS], *old.inputs))
    name, attributes = upgrade_operator(old.operator, old.attributes)
    return replace(old, operator=name, attributes=attributes)


def _trial(program: Program, trial: Trial) -> Trial:
    old = program.entries[trial.entry][trial.index]
    assert isinstance(old, Compute)
    if old.operator in ("loss_weights", "rope_table"):
        new = _instruction(program, old)
        assert isinstance(new, Compute)
        window = new.inputs[0].leading(trial.outputs[0].shape[0])
        return replace(trial, attributes=new.attributes, inputs=(window,))
    return replace(trial, attributes=upgrade_operator(old.operator, trial.attributes)[1])
