"""Reports of small builds, and the compiler's command run in this process."""

import pytest

from trainer_compiler import cli, pipeline
from trainer_compiler.report.figures import figures
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.tuning.store import UNTUNED


def compile_report(
    model="small-hybrid",
    gpus="2xH200",
    tuning=UNTUNED,
    cubins_of=lambda sources: [],
    with_tradeoffs=True,
    **flags,
):
    """What was compiled, and its report. nvcc does not run."""
    compiled = pipeline.compile_job(make_job(load_model(str(model)), gpus, **flags), tuning)
    cubins = cubins_of(compiled.sources)
    return compiled, figures(
        compiled.plan, compiled.program, compiled.sources, cubins, with_tradeoffs=with_tradeoffs
    )


def run_compiler(capsys, *arguments):
    """The exit status, stdout and stderr of `trainer-compiler ARGUMENTS`."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        cli.main(list(map(str, arguments)))
    return exit.value.code, *capsys.readouterr()
