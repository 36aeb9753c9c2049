"""Where a lowered operator runs. Each backend changes an arena, held on the host, as the calls would."""

from dataclasses import replace

import pytest

from tests.emulator import emulate
from tests.support.lowering import HOPPER
from trainer_runtime.program import Copy, Launch, Zero

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
on_both_backends = pytest.mark.parametrize("backend", ["emulator", GPU])
on_the_gpu = pytest.mark.parametrize("backend", [GPU])


class Emulator:
    # So few multiprocessors that a persistent kernel's blocks take several turns at small sizes.
    target = replace(HOPPER, multiprocessors=4)

    def run(self, lowered, arena):
        sources = {source.name: source for source in lowered.sources.all()}
        for call in lowered.calls:
            if isinstance(call, Launch):
                emulate(sources[call.kernel], call, arena, lowered.inputs, lowered.writable)
            elif isinstance(call, Zero):
                call.destination.view(arena)[...] = 0
            elif isinstance(call, Copy):
                call.destination.view(arena)[...] = call.source.view(arena)
            else:
                a, b = (tensor.view(arena).astype("f4") for tensor in (call.a, call.b))
                product = (a.T if call.transpose_a else a) @ (b.T if call.transpose_b else b)
                call.out.view(arena)[...] = product + (call.addend.view(arena) if call.addend else 0)


def open_backend(name):
    return {"emulator": Emulator}[name]()
