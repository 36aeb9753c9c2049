"""The mixed-integer program against brute force, with the rules written out a second time."""

import itertools
import math
import random
from collections import defaultdict

import pytest

from trainer_compiler.plan.choose import linear_program, solver
from trainer_compiler.plan.choose.activations import Activation, Block, Recomputation
from trainer_compiler.plan.choose.placement import EqualGroups
from trainer_compiler.plan.choose.problem import Peak, Problem, Profile

LAYERS, STATE, MASTERS = 3, 30, 10
CHOICES = ("keep", "offload", "recompute")


def random_problem(rng):
    """Blocks 0 to 2 each make a value, another from it, and the next one's input. Two bare ones follow."""
    profiles = []
    for number in range(LAYERS + 2):
        block = Block()
        for name, inputs in (("a", set()), ("b", {"a"}), ("out", {"b"})) * (number < LAYERS):
            block.recomputations[name] = Recomputation(inputs, seconds=rng.uniform(0.01, 0.3))
            offloadable = number + (name == "out") < LAYERS and rng.random() < 0.6
            block.activations[name] = Activation(
                name, name == "out", False, True, offloadable, True, rng.random() < 0.8, rng.randrange(10, 60)
            )
        own = {name: it.nbytes for name, it in block.activations.items() if name != "out"}
        peaks = [Peak(rng.randrange(50, 90), own), Peak(rng.randrange(90, 130), dict(list(own.items())[:1]))]
        seconds = defaultdict(float, forward=rng.uniform(0.2, 0.8), backward=rng.uniform(0.4, 1.2))
        profiles.append(Profile(block, rng.randrange(50, 90), peaks, 5, seconds, elapsed_seconds=0.2))
    trained = [EqualGroups({"head": LAYERS + 1}, MASTERS, 0)]
    return Problem(profiles, range(LAYERS + 2), trained, [], 1, STATE, 10, 0.0, 1, host_rate=80.0)


def recompute_seconds(block, choices):
    rerun, wanted = set(), [name for name, it in block.activations.items() if it.needed or it.is_residual]
    while wanted:
        if choices[name := wanted.pop()] == "recompute" and name not in rerun:
            rerun.add(name)
            wanted += block.recomputations[name].inputs
    return sum(block.recomputations[name].seconds for name in rerun)


def outcome(problem, choices, moments):
    """The added seconds, the peak and the host's bytes. The peak is infinite if a rule is broken."""
    blocks = [profile.block for profile in problem.profiles]
    chosen = [
        dict(zip(block.activations, own, strict=True)) for block, own in zip(blocks, choices, strict=True)
    ]

    def size(number, names, *ways):
        found = blocks[number].activations.items() if number >= 0 else ()
        return sum(it.nbytes for name, it in found if name in names and chosen[number][name] in ways)

    link, peak, backlog, kept, arriving = solver.LINK_USE * problem.host_rate, 0, 0.0, 0, 0
    for number, profile in enumerate(problem.profiles):
        below = kept + size(number - 1, ["out"], *CHOICES)
        peak = max(peak, below + profile.forward_bytes + size(number, "ab", "keep", "offload") + backlog)
        is_remade = size(number - 1, ["out"], "recompute")
        early = sum(it.nbytes for n, it in blocks[number - 1].activations.items() if it.needed and n != "out")
        above = 5 * (len(blocks) - 1 - number) + arriving + early * bool(is_remade)
        for live, absent, _ in profile.backward_peaks:
            peak = max(peak, below + above + live + size(number, absent, "keep", "offload"))
        leaving = size(number - 1, ["out"], "offload") + size(number, "ab", "offload")
        backlog = max(0.0, backlog + leaving - link * profile.compute_seconds["forward"])
        late = arriving > link * profile.compute_seconds["backward"] or (
            backlog and number >= len(blocks) - 2
        )
        if late or (is_remade and size(number, ["out"], "recompute")):
            peak = math.inf
        kept, arriving = kept + size(number - 1, ["out"], "keep") + size(number, "ab", "keep"), leaving
    moved = 2 * MASTERS * moments
    seconds = sum(map(recompute_seconds, blocks, chosen)) + moved / problem.host_rate
    offloaded = sum(size(number, ["a", "b", "out"], "offload") for number in range(LAYERS))
    return seconds, peak + STATE - moved, offloaded + moved


def every_choice(problem):
    def options(block):
        each = ([c for c in CHOICES if c != "offload" or it.offloadable] for it in block.activations.values())
        return itertools.product(*each)

    return itertools.product(*(options(profile.block) for profile in problem.profiles))


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_finds_what_brute_force_finds(seed, monkeypatch):
    monkeypatch.setattr(solver, "TRANSFER_PRICE", 0)
    monkeypatch.setattr(solver, "MEMORY_PRICE", 0)
    monkeypatch.setattr(Problem, "fetch_seconds", lambda *_: 1e3)
    problem = random_problem(random.Random(seed))
    program = solver.Solver(problem)
    everything = [
        outcome(problem, choices, moments) for choices in every_choice(problem) for moments in (0, 1)
    ]
    best = set()
    for budget, host in itertools.product((140, 210, 250, 300, 380, 900), (0, 70, 900)):
        fitting = [seconds for seconds, peak, used in everything if peak <= budget and used <= host]
        solution = program.fastest(budget, host)
        best.add(min(fitting, default=None))
        if fitting or not (solution and solution.placement.masters):
            assert (solution is None) == (not fitting)
        if fitting:
            seconds, peak, used = outcome(problem, solution.choices, len(solution.placement.moments))
            assert peak <= budget + 1e-3 and used == solution.host_bytes <= host
            assert solution.seconds == pytest.approx(problem.base_seconds + seconds)
            assert solution.seconds == pytest.approx(
                problem.base_seconds + min(fitting), rel=linear_program.CLOSE
            )
            assert program.bound(budget, host).seconds <= solution.seconds + 1e-9
    assert len(best) > 3, "the budgets must matter"
    assert outcome(problem, program.smallest(0).choices, 0)[1] == min(
        peak for _, peak, used in everything if not used
    )


@pytest.mark.parametrize("search", ["narrow", "wide"])
def test_a_search_frees_what_the_relaxation_settled_if_nothing_else_fits(search):
    program = linear_program.LinearProgram()
    cheap, dear = program.integer(1), program.integer(1)
    program.require(1, 2 * cheap + dear)
    program.require(2 * cheap, 1)
    assert cheap.at(program.minimise(cheap + 5 * dear, [], "relaxed")) == pytest.approx(0.5)
    assert dear.at(program.minimise(cheap + 5 * dear, [], search)) == pytest.approx(1)
