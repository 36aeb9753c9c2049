"""The mixed-integer program against brute force, with the rules written out a second time."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest

from trainer_compiler.plan import linear_program, solver
from trainer_compiler.plan.problem import Block, Item, Problem, Recomputation

LAYERS = 3
CHOICES = ("keep", "park", "recompute")


def random_problem(rng):
    """Blocks 0 to 2 each make a value, another from it, and the next one's input. Two bare ones follow."""
    items, steps = {}, {}
    for block in range(LAYERS):
        source = {f"out{block - 1}"} if block else set()
        for name, inputs in (
            (f"a{block}", source),
            (f"b{block}", {f"a{block}"}),
            (f"out{block}", {f"b{block}"}),
        ):
            crosses = name.startswith("out")
            steps[name] = Recomputation(inputs, seconds=rng.uniform(0.01, 0.3))
            needed, parkable = rng.random() < 0.8, block + crosses < LAYERS and rng.random() < 0.6
            items[name] = Item(name, block + crosses, crosses, True, parkable, needed, rng.randrange(10, 60))
    blocks = [
        Block(rng.randrange(50, 90), rng.randrange(90, 130), rng.uniform(0.2, 0.8), rng.uniform(0.4, 1.2), 25)
        for _ in range(LAYERS + 2)
    ]
    return Problem(
        items, steps, blocks, update_bytes=60, base_seconds=1.0, collective_slack=9.0, host_rate=80.0
    )


def recompute_seconds(problem, choices):
    rerun, wanted = set(), [name for name, item in problem.items.items() if item.needed or item.crosses]
    while wanted:
        name = wanted.pop()
        if choices[name] == "recompute" and name not in rerun:
            rerun.add(name)
            wanted += problem.steps[name].inputs
    return sum(problem.steps[name].seconds for name in rerun)


def peak_and_host_bytes(problem, choices):
    """The peak is infinite for choices that break a rule."""

    def total(choice, homes, inputs=True):
        chosen = (item for name, item in problem.items.items() if choices[name] == choice)
        return sum(item.nbytes for item in chosen if item.home in homes and (inputs or not item.crosses))

    dropped = {
        item.home for name, item in problem.items.items() if item.crosses and choices[name] == "recompute"
    }
    link, peak, backlog = solver.LINK_USE * problem.host_rate, problem.update_bytes, 0.0
    for index, block in enumerate(problem.blocks):
        held = total("keep", range(index)) + total("keep", [index], False) + total("park", [index], False)
        arriving = total("park", [index - 1])
        remade = sum(problem.blocks[home].rebuild_bytes for home in dropped & {index, index + 1})
        peak = max(
            peak, block.forward_bytes + held + backlog, block.backward_bytes + held + arriving + remade
        )
        backlog = max(0.0, backlog + total("park", [index]) - link * block.forward_seconds)
        late = arriving > link * block.backward_seconds or (backlog and index >= len(problem.blocks) - 2)
        if late or {index, index + 1} <= dropped:
            peak = float("inf")
    return peak, total("park", range(len(problem.blocks)))


def every_choice(problem):
    options = [[c for c in CHOICES if c != "park" or item.parkable] for item in problem.items.values()]
    for combination in itertools.product(*options):
        choices = dict(zip(problem.items, combination, strict=True))
        yield recompute_seconds(problem, choices), *peak_and_host_bytes(problem, choices)


@pytest.mark.parametrize("seed", range(6))
def test_the_solver_finds_what_brute_force_finds(seed, monkeypatch):
    monkeypatch.setattr(solver, "PARK_PRICE", 0)
    monkeypatch.setattr(solver, "KEEP_PRICE", 0)
    problem = random_problem(random.Random(seed))
    everything = list(every_choice(problem))
    outcomes = set()
    for budget, host in itertools.product((120, 190, 230, 280, 360, 900), (0, 70, 900)):
        fitting = [seconds for seconds, peak, parked in everything if peak <= budget and parked <= host]
        solution = solver.fastest(problem, budget, host)
        outcomes.add(min(fitting, default=None))
        assert (solution is None) == (not fitting)
        if solution:
            peak, parked = peak_and_host_bytes(problem, solution.choices)
            assert peak <= budget + 1e-3 and parked <= host
            seconds = problem.base_seconds + recompute_seconds(problem, solution.choices)
            assert seconds == pytest.approx(problem.base_seconds + min(fitting), rel=linear_program.GAP)
            assert solver.bound(problem, budget, host).seconds <= seconds + 1e-9
    assert len(outcomes) > 3, "the budgets must matter"
    least = min(peak for _, peak, parked in everything if not parked)
    assert peak_and_host_bytes(problem, solver.leanest(problem, 0).choices)[0] == least


def test_the_leanest_choice_is_remembered_only_while_its_problem_lives():
    problem = random_problem(random.Random(0))
    assert solver.leanest(problem, 0) is solver.leanest(problem, 0)
    assert solver.leanest(problem, 900) is not solver.leanest(problem, 0)
    reference = weakref.ref(problem)
    del problem
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("is_hopeless", [False, True])
def test_a_whole_search_is_made_unless_it_is_hopeless(is_hopeless):
    """Half of the first variable satisfies the relaxation. Only the dearer second one does as a whole."""
    program = linear_program.LinearProgram()
    cheap, dear, *_ = (program.variable(price, 1) for price in range(1, linear_program.SMALL + 2))
    program.binaries = len(program.prices)
    program.rows += [([(cheap, -2), (dear, -1)], -1), ([(cheap, 2)], 1)]
    prices = np.array(program.prices)
    found = program.minimise(prices, program.relax(prices), is_hopeless=lambda: is_hopeless)
    assert found is None if is_hopeless else found.round().nonzero()[0].tolist() == [dear]
