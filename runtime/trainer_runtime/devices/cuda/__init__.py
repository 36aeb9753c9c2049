"""The GPU device, on the CUDA Driver API. Nothing imports it until a GPU is wanted."""

from trainer_runtime.errors import UserError

try:
    import cuda.bindings.driver  # noqa: F401
except ImportError as error:
    raise UserError(
        f"Running on a GPU needs NVIDIA's Python bindings ({error}). "
        "Install them with `pip install 'cuda-python>=13,<14'`."
    ) from error
