"""The card that tests are running on."""

from functools import cache


@cache
def architecture():
    from trainer_runtime.devices.cuda.gpu import Gpu

    with Gpu() as gpu:
        major, minor = gpu.capability
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


@cache
def card():
    """Its name for `--gpus`."""
    from trainer_compiler.spec import load_model, make_job

    return make_job(load_model("tiny-hybrid"), "auto").hardware.name
