"""The parts of `rehearse`: a lone rank, its random weights, its timed steps and its profile."""
