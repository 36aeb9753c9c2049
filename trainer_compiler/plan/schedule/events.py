"""Orders the streams with events, wherever two instructions touch the same bytes and one writes."""

from __future__ import annotations

from collections.abc import Sequence

from trainer_runtime.program import STREAMS, Compute, Instruction, Record, Stream, Wait, Work

# The instruction's position, the arena, the first byte, one past the last, and whether it writes.
Access = tuple[int, str, int, int, bool]


def with_events(work: Sequence[Work]) -> tuple[Instruction, ...]:
    """One entry point. Other streams fork from the compute stream, and join it at the end."""
    # For each stream, the last position on each other stream that is known to be done before it goes on.
    # Position -1 is the start of the entry point, on the compute stream.
    known = {stream: {other: -2 if other == "compute" else -1 for other in STREAMS} for stream in STREAMS}
    known_at: dict[int, dict[Stream, int]] = {-1: {"compute": -1}}
    history: dict[Stream, list[Access]] = {stream: [] for stream in STREAMS}
    latest = dict.fromkeys(STREAMS, -1)
    waits: list[list[int]] = [[] for _ in range(len(work) + 1)]

    def wait(position: int, stream: Stream, other: Stream, event: int) -> None:
        if event > known[stream][other]:
            waits[position].append(event)
            for source, done in known_at[event].items():
                known[stream][source] = max(known[stream][source], done)

    for position, instruction in enumerate(work):
        stream, accesses = instruction.stream, _accesses(position, instruction)
        if stream != "compute":
            # It starts no earlier than its place in the list, which is what the plan's memory assumes.
            wait(position, stream, "compute", latest["compute"])
        for other in STREAMS[1:]:
            if other != stream:
                wait(position, stream, other, _last_conflict(accesses, history[other], known[stream][other]))
        known[stream][stream] = latest[stream] = position
        known_at[position] = dict(known[stream])
        history[stream] += accesses
    for other in STREAMS[1:]:
        wait(len(work), "compute", other, latest[other])

    events = {position: n for n, position in enumerate(sorted({event for found in waits for event in found}))}
    ordered: list[Instruction] = [Record("compute", events[-1])] if -1 in events else []
    for position, instruction in enumerate(work):
        ordered += [*(Wait(instruction.stream, events[event]) for event in waits[position]), instruction]
        if position in events:
            ordered.append(Record(instruction.stream, events[position]))
    return (*ordered, *(Wait("compute", events[event]) for event in waits[-1]))


def _accesses(position: int, instruction: Work) -> list[Access]:
    if isinstance(instruction, Compute):
        reads, writes = instruction.inputs, (*instruction.outputs, *instruction.workspace)
    else:
        reads, writes = (instruction.source,), (instruction.destination,)
    touched = [(tensor, False) for tensor in reads] + [(tensor, True) for tensor in writes]
    return [(position, tensor.arena, tensor.offset, tensor.end, writing) for tensor, writing in touched]


def _last_conflict(accesses: Sequence[Access], history: Sequence[Access], done: int) -> int:
    for position, arena, start, end, wrote in reversed(history):
        if position <= done:
            break
        if any(a == arena and s < end and start < e and (w or wrote) for _, a, s, e, w in accesses):
            return position
    return done
