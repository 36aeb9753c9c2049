import os
from contextlib import suppress
from functools import cache

import pytest

# Tests run side by side, and so do CPU ranks; a BLAS thread pool in each would only fight the others.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@cache
def has_gpu():
    try:
        from cuda.bindings import driver

        return driver.cuInit(0)[0] == driver.CUresult.CUDA_SUCCESS and driver.cuDeviceGetCount()[1] > 0
    except Exception:  # the bindings raise several kinds when there is no driver to load
        return False


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--precompile", action="store_true", help="only cache the CUBINs of GPU kernel tests")


def only_compiles(item):
    return item.config.getoption("--precompile") and "backend" in item.fixturenames


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not only_compiles(item) and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes; pass --slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not (item.get_closest_marker("gpu") and only_compiles(item)):
        return (yield)
    from tests.support import backends

    backends.BACKENDS["gpu"] = backends.CompilerOnly
    with suppress(AssertionError):  # nothing ran, so every result is wrong
        yield
    return pytest.skip("compiled only")
