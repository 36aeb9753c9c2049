"""The stages of a build, in order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_compiler.checker import check_program
from trainer_compiler.emit.folder import check_replaceable, write_folder
from trainer_compiler.emit.installer import installer_files
from trainer_compiler.emit.nvcc import compile_sources, find_nvcc
from trainer_compiler.emit.package import plan_only_files, runnable_files, source_files
from trainer_compiler.emit.program import emit_program
from trainer_compiler.emit.sources import KernelSource, Sources
from trainer_compiler.ir.printer import format_graph
from trainer_compiler.ir.verifier import verify
from trainer_compiler.plan.advice import refusal
from trainer_compiler.plan.choose.estimator import Estimator
from trainer_compiler.plan.cost import warn_of_unknown_rates
from trainer_compiler.plan.plan import Plan
from trainer_compiler.plan.planner import Planner
from trainer_compiler.report.figures import figures
from trainer_compiler.report.forms import report_files
from trainer_compiler.spec import JobSpec
from trainer_compiler.stages import stage
from trainer_compiler.tuning.store import UNTUNED, Tuning
from trainer_runtime.program import Program


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    program: Program
    sources: list[KernelSource]


def compile_job(job: JobSpec, tuning: Tuning = UNTUNED) -> Compiled:
    """Plans a job, and emits and checks its Program. It runs no nvcc and writes no file."""
    warn_of_unknown_rates(job.hardware)
    with stage("Planning"):
        planner = Planner(job, Estimator(job, tuning.timings))
        plan = planner.fastest()
    if plan is None:
        with stage("It does not fit. Finding what would"):
            raise refusal(planner)
    with stage("Writing the program and checking it"):
        for graph in plan.graphs.values():
            verify(graph)
        sources = Sources()
        program = replace(emit_program(plan, sources), algorithms=dict(tuning.algorithms))
        check_program(program)
    return Compiled(plan, program, sources.all())


def build(
    job: JobSpec,
    folder: Path,
    tuning: Tuning = UNTUNED,
    *,
    plan_only: bool = False,
    dump_graphs: bool = False,
    with_tradeoffs: bool = True,
) -> dict[str, Any]:
    """Writes the package, or with `plan_only` just its reports and sources, and returns the report."""
    needs_nvcc = not plan_only and not job.hardware.is_cpu
    check_replaceable(folder)
    nvcc = find_nvcc(job.hardware.architecture).toolchain if needs_nvcc else None  # fails before planning
    compiled = compile_job(job, tuning)
    cubins = compile_sources(compiled.sources, job.hardware.architecture) if needs_nvcc else []
    with stage("Writing the report"):
        report = figures(compiled.plan, compiled.program, compiled.sources, cubins, with_tradeoffs)
    files = source_files(compiled.sources) | report_files(report)
    if dump_graphs:
        for index, (name, graph) in enumerate(compiled.plan.graphs.items()):
            files[f"graphs/{index}-{name}.txt"] = format_graph(graph).encode()
    if plan_only:
        files |= plan_only_files()
    else:
        files |= runnable_files(compiled.program, cubins)
        files |= installer_files(job, compiled.program, files)
    write_folder(folder, files, nvcc)
    return report
