"""Loading reads each byte of the base once, and takes the base's checksum on the way."""

import hashlib
import zlib
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies

from tests.support.trainers import small_job, trainer
from trainer_runtime.weights import checksums, shards
from trainer_runtime.weights.checksums import Checksum
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorFile, largest_magnitude


def plain_checksum(tensors):
    hashes = (hashlib.sha256(ascii((name, zlib.crc32(it))).encode()) for name, it in tensors.items())
    return f"{sum(int.from_bytes(it.digest()[:8], 'little') for it in hashes):x}"


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(strategies.lists(strategies.lists(strategies.integers(0, 60), min_size=2, max_size=2), max_size=8))
def test_the_checksum_is_the_same_whatever_was_read_before(ranges):
    tensors = {"a": np.random.default_rng(0).bytes(60), "empty": b"", "unread": b"xyz"}

    def read(name, start, out):
        out[...] = np.frombuffer(tensors[name], np.uint8)[start : start + out.size]

    checksum = Checksum({name: len(it) for name, it in tensors.items()}, read)
    for start, stop in map(sorted, ranges):
        checksum.read("a", start, np.empty(stop - start, np.uint8))
    assert f"{checksum.total():x}" == f"{checksum.total():x}" == plain_checksum(tensors)


@pytest.mark.parametrize(
    "build",
    [{"lora_r": 2}, {"lora_r": 2, "precision": "fp8", "base_precision": "fp8"}, {"gpus": "3xcpu"}],
    ids=["lora", "fp8 base", "sharded"],
)
def test_a_start_and_a_resume_each_read_the_base_once(tmp_path, monkeypatch, build):
    job, read_into, counts = small_job(tmp_path), TensorFile.read_into, []
    stored = safetensors.numpy.load_file(job["model"] / "model.safetensors")

    def counted(file, name, start, out):
        if file.path.parent == job["model"]:
            counts.append((name, out.nbytes))
        read_into(file, name, start, out)

    monkeypatch.setattr(TensorFile, "read_into", counted)
    monkeypatch.setattr("trainer_runtime.weights.pretrained._SAMPLE_BYTES", 0)
    for module in (shards, checksums):
        monkeypatch.setattr(module, "FILL_BYTES", 200)
    for steps in (1, 2):
        trainer(**build).run("train", **job, max_steps=steps, resume=True).succeeded()
        assert sum((Counter(dict([it])) for it in counts), Counter()) == {
            name: it.nbytes for name, it in stored.items()
        }
        counts.clear()
    recorded = (job["output_dir"] / "checkpoint-2" / "checkpoint.json").read_text()
    assert plain_checksum({name: it.tobytes() for name, it in stored.items()}) in recorded


@pytest.mark.parametrize("dtype", FLOAT_DTYPES.values(), ids=FLOAT_DTYPES)
def test_the_largest_magnitude_has_either_sign(dtype):
    for values, largest in [([1, -3, 2], 3), ([-1, 3, -0.0], 3), ([1, -np.inf], np.inf), ([], 0)]:
        assert largest_magnitude(np.array(values, dtype)) == largest
    assert np.isnan(largest_magnitude(np.array([np.inf, -np.nan], dtype)))
