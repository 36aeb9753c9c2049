"""Brings the timings that an earlier release saved to the present kernels."""

from __future__ import annotations

import re
from collections.abc import Mapping

# The digest of release 22ca0e6's kernel sources.
RELEASED_KERNELS = "8a3c98b670548c951c19ba1cc3219ebbcf0e475acde2a94e0df227e553a6b2f0"

# Candidates that do other work than they did then. The loss now also finds each row's argmax.
_CHANGED = ("PortableCrossEntropy",)
# Patterns in a `timing_key` of then, each with its spelling of now.
_RESPELT = {
    r"(ConvSilu|DeltaGates|DeltaRule)Backward": r"\1Grad",
    r"( (ConvSilu|DeltaGates)Grad)\(\)": r"\1(frozen=False)",
    r"( (RmsNorm|GatedRmsNorm|NormRope)Grad\([^)]*)\)": r"\1, frozen=False)",
    r" DeltaRuleGrad\(": " DeltaRuleGrad(frozen=False, ",
    r"( DeltaRule(Grad)?\([^)]*)\)": r"\1, in_segments=False)",
    r"( Attention(Grad)?\([^)]*)\)": r"\1, longest_document=0)",
    r" SwigluGradMatmul\(\)": " SwigluGradMatmul(keep_hidden=True)",
    r"( RopeTable\(frequencies=\([^)]*\))\)": r"\1, scale=1.0)",
}


def upgrade_timings(released: Mapping[str, float]) -> tuple[dict[str, float], list[str]]:
    """The timings that still hold, under their present keys; and the candidates whose timings do not."""
    timings, changed = {}, set()
    for key, seconds in released.items():
        if (candidate := key.partition(" ")[0]) in _CHANGED:
            changed.add(candidate)
            continue
        for old, new in _RESPELT.items():
            key = re.sub(old, new, key)
        timings[key] = seconds
    return timings, sorted(changed)
