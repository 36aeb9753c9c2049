from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub import errors

from tests.support.runs import small_job, trainer
from trainer_runtime.errors import UserError
from trainer_runtime.hub import model_folder


def test_a_path_is_never_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    (tmp_path / "config.json").touch()
    assert model_folder(tmp_path) == tmp_path
    for name, words in [(tmp_path / "config.json", "is a file"), ("./model", "no folder"), ("", "no folder")]:
        with pytest.raises(UserError, match=words):
            model_folder(name)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (errors.GatedRepoError, "gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "no such model.*spelling"),
        (errors.LocalEntryNotFoundError, "could not be fetched.*network"),
        (ConnectionError, "could not be fetched.*network"),
    ],
)
def test_a_failed_download_says_why(monkeypatch, kind, words):
    def download(repository, allow_patterns):
        raise kind.__new__(kind)  # their constructors differ between releases

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=f"owner/model.*{words}"):
        model_folder("owner/model")


def test_weights_are_downloaded_only_to_train_from_them(tmp_path, monkeypatch):
    job, snapshot = small_job(tmp_path, overwrite_output_dir=True), tmp_path / "snapshot"
    snapshot.mkdir()

    def download(repository, allow_patterns):
        for path in (tmp_path / "source").iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                (snapshot / path.name).write_bytes(path.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    job["model"] = "owner/model"
    trainer().run("train", **job, dry_run=True).succeeded()
    trainer().run("train", **job, from_scratch=True).succeeded()
    assert not (snapshot / "model.safetensors").exists()
    trainer().run("train", **job).succeeded()
    assert (snapshot / "model.safetensors").exists()
