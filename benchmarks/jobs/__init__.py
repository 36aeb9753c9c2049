"""Jobs that nobody tuned: drawn at random, timed, and ranked by their distance from a floor."""
