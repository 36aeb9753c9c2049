"""A layer's matmuls in fp8, and the casts that feed them."""

from collections.abc import Iterator

import numpy as np

from benchmarks.cases import Case, Output, Random
from benchmarks.cases.matmul import HIDDEN, MLP, WEIGHTS
from benchmarks.cases.memory_bound import EPS
from trainer_compiler.ops.fp8.norms import WITH_SCALES
from trainer_compiler.ops.fp8.quantise import Quantise, Transpose
from trainer_compiler.ops.fp8.scales import Scales
from trainer_compiler.ops.matmul.epilogues import StoreWide, Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.layout import NT
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.norm import GatedRmsNorm, RmsNorm, RmsNormGrad

# The gates' 96 rows of the delta rule's projection stay in bf16, and so does the head.
FP8_WEIGHTS = {name: shape for name, shape in WEIGHTS.items() if name != "head"} | {
    "delta_in": (16384, HIDDEN)
}
BOTH = ("rows", "columns")
# Rounding tips a few scales to the next power of two. The tests hold scales to the bits of the results.
WITH_SCALES_TOLERANCE = 0.3
TIMES_WEIGHT, WEIGHT_GRADIENT = Matmul(scaling=Scaling()), Matmul(NT, StoreWide(), Scaling(per_column=True))


def cases(tokens: int) -> Iterator[Case]:
    yield from _matmuls(tokens)
    yield from _casts(tokens)


def _factors(rows: int, columns: int, depth: int, wide: bool = False) -> list[Random | np.ndarray]:
    scales = (np.full(count, 2.0**-9, np.float32) for count in (rows, columns if wide else 1))
    return [Random((rows, depth), "e4m3", 64), Random((columns, depth), "e4m3", 64), *scales]


def _matmuls(tokens: int) -> Iterator[Case]:
    for name, (outputs, inputs) in FP8_WEIGHTS.items():
        residual = [Random((tokens, outputs))] if outputs == HIDDEN else []
        forward = [*_factors(tokens, outputs, inputs), *residual]
        yield Case(f"fp8_matmul/{name}/forward", TIMES_WEIGHT, forward, tolerance=0.02)
        yield Case(
            f"fp8_matmul/{name}/input_grad", TIMES_WEIGHT, _factors(tokens, inputs, outputs), tolerance=0.02
        )
        yield Case(f"fp8_matmul/{name}/weight_grad", WEIGHT_GRADIENT, _factors(outputs, inputs, tokens, True))
    forward, backward = (
        _factors(tokens, 2 * MLP, HIDDEN),
        [*_factors(tokens, MLP, HIDDEN), Random((tokens, 2 * MLP))],
    )
    for name, epilogue, operands in (
        ("forward", Swiglu(True), forward),
        ("backward", SwigluGrad(True), backward),
    ):
        yield Case(f"fp8_swiglu/{name}", Matmul(NT, epilogue, Scaling()), operands)
        finding = Matmul(NT, epilogue, Scaling(finds=epilogue.offered))
        yield Case(f"fp8_swiglu/{name}_scales", finding, operands, tolerance=WITH_SCALES_TOLERANCE)
    writer, reader = (
        Matmul(NT, kind(True, compressed=True), Scaling(finds=kind.offered)) for kind in (Swiglu, SwigluGrad)
    )
    written = Case("fp8_swiglu/forward_compressed", writer, forward, tolerance=WITH_SCALES_TOLERANCE)
    yield written
    operands = [*backward[:-1], Output(written, 1)]
    yield Case("fp8_swiglu/backward_compressed", reader, operands, tolerance=WITH_SCALES_TOLERANCE)


def _casts(tokens: int) -> Iterator[Case]:
    for width in HIDDEN, 2 * MLP:
        x = Random((tokens, width))
        scales = Case(f"fp8_cast/{width}/scales", Scales(BOTH), [x])
        yield scales
        for index, along in enumerate(BOTH):
            yield Case(f"fp8_cast/{width}/by_{along}", Quantise((along,)), [x, Output(scales, index)])
        yield Case(f"fp8_cast/{width}/both", Quantise(BOTH), [x, Output(scales, 0), Output(scales, 1)])
    yield Case("fp8_cast/transpose", Transpose(), [Random(WEIGHTS["gate_up"], "e4m3", 64)])
    x, w, heads = Random((tokens, HIDDEN)), Random((HIDDEN,)), Random((tokens, 48 * 128))
    norms = {RmsNorm: [x, w], RmsNormGrad: [x, x, w, x], GatedRmsNorm: [heads, Random((128,)), heads]}
    for plain, operands in norms.items():
        kind, width = WITH_SCALES[plain], 128 if plain is GatedRmsNorm else HIDDEN
        operator = kind(width, EPS, 1.0, scales=kind.offered)
        yield Case(f"fp8_cast/{plain.name}", operator, operands, tolerance=WITH_SCALES_TOLERANCE)
