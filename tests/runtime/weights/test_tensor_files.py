import errno
import itertools
import os
import resource

import numpy as np
import pytest
import safetensors.numpy

from trainer_runtime.errors import UserError
from trainer_runtime.weights import tensor_files
from trainer_runtime.weights.tensor_files import TensorFile, tensor_header, write_tensor_file


def copy(source, destination):
    file = TensorFile(source)
    arrays = [np.frombuffer(b"".join(file.read_bytes(name)), np.uint8) for name in file.tensors]
    write_tensor_file(destination, zip(file.tensors.values(), arrays, strict=True), file.metadata)


@pytest.mark.parametrize("metadata", [None, {}, {"format": "é"}])
def test_a_file_of_the_package_is_copied_byte_for_byte_whatever_its_dtypes(tmp_path, monkeypatch, metadata):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 7)
    values = np.random.default_rng(0).integers(0, 2, 48, np.uint8)
    specs = {
        f"{name} é {shape}": safetensors.TensorSpec(
            dtype=name,
            shape=shape,
            data_ptr=values.ctypes.data,
            data_len=int(np.prod(shape)) * max(bits // 8, 1),
        )
        for name, bits in tensor_files._DTYPES.values()
        for shape in [(2, 3), (0, 4), *([()] if bits > 4 else [])]
    }
    safetensors.serialize_file(specs, tmp_path / "source", metadata)
    copy(tmp_path / "source", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "source").read_bytes()


def test_every_range_is_read_even_after_the_file_is_deleted(tmp_path):
    values = np.arange(24, dtype=np.float16)
    safetensors.numpy.save_file({"a": values.reshape(4, 3, 2)}, tmp_path / "file")
    file = TensorFile(tmp_path / "file")
    (tmp_path / "file").unlink()
    for start, stop in itertools.combinations(range(25), 2):
        assert np.array_equal(file.read_floats("a", start, stop), values[start:stop])


def test_a_file_that_shrinks_while_it_is_open_is_a_message(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(5000, np.float32)}, tmp_path / "file")
    file = TensorFile(tmp_path / "file")
    os.truncate(tmp_path / "file", 100)
    with pytest.raises(UserError, match="has changed"):
        file.read_floats("a", 4000, 5000)


def test_others_may_read_a_written_file_as_they_may_any_other(tmp_path):
    write_tensor_file(tmp_path / "ours", [])
    (tmp_path / "other").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_failed_write_is_the_systems_own_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            write_tensor_file(tmp_path / "file", [(tensor_header("a", "U8", (200,)), np.ones(200, np.uint8))])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "file"))
