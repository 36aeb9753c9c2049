"""Runs the layers' large matmuls in fp8. docs/fp8.md has the recipe."""

from trainer_compiler.passes.fp8.backward import round_backward
from trainer_compiler.passes.fp8.matmuls import to_fp8
from trainer_compiler.passes.fp8.scales import scales_into_producer
from trainer_compiler.passes.fp8.weights import choose_fp8_weights

__all__ = ["choose_fp8_weights", "round_backward", "scales_into_producer", "to_fp8"]
