"""The parts of `rehearse`: its random weights and its profile."""
