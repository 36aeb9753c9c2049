"""Replaces patterns of nodes with fused ones, wherever the cost model says that it pays."""

from trainer_compiler.passes.fusion.chains import chains, chains_with_recomputed_inputs
from trainer_compiler.passes.fusion.gather import dispatch_into_matmuls
from trainer_compiler.passes.fusion.low_rank import low_rank_term_into_matmul
from trainer_compiler.passes.fusion.patterns import (
    addend,
    gated_norm,
    gates_into_delta_rule,
    loss_with_gradient,
    norm_with_rope,
)
from trainer_compiler.passes.fusion.rewrite import Fusion, Pattern, Price, fuse
from trainer_compiler.passes.fusion.swiglu import swiglu_into_input_gradient, swiglu_into_matmul
from trainer_compiler.passes.fusion.weighted_swiglu import (
    weighted_swiglu_into_input_gradient,
    weighted_swiglu_into_matmul,
)

__all__ = ["AFTER_AUTODIFF", "BEFORE_AUTODIFF", "Fusion", "Pattern", "Price", "fuse"]

# These give operators with gradient rules of their own, so one match fuses both directions.
BEFORE_AUTODIFF = (gated_norm, norm_with_rope, gates_into_delta_rule)
AFTER_AUTODIFF = (
    low_rank_term_into_matmul,
    addend,
    loss_with_gradient,
    chains_with_recomputed_inputs,
    chains,
    swiglu_into_input_gradient,
    swiglu_into_matmul,
    weighted_swiglu_into_input_gradient,
    weighted_swiglu_into_matmul,
    dispatch_into_matmuls,
)
