"""Turns the failures of the Hugging Face hub's client into messages, for models and data sets alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainer_runtime.errors import UserError

# How a file starts that was cloned from the hub without Git LFS.
LFS_POINTER = b"version https://git-lfs"
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@contextmanager
def explaining_hub_errors(repository: str, kind: str) -> Iterator[None]:
    """Raises a UserError for whatever fails within it. `kind` is "model" or "data set"."""
    from huggingface_hub import errors  # slow to import, and local files never need it

    missing = (
        f"There is no folder {repository!r} here" if kind == "model" else f"No file matches {repository!r}"
    )
    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is gated. Accept its terms on the Hugging Face hub, then {_LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"The hub has no such revision of {repository}. Name a branch, a tag or a commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{missing}, and the Hugging Face hub has no such {kind}. "
            f"Check the spelling; for a private {kind}, {_LOG_IN}."
        ) from error
    except Exception as error:  # the HTTP library, and so the kinds raised, differ between hub releases
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{missing}, and it could not be fetched from the Hugging Face hub ({cause}). "
            "Check the spelling, the network and the disk that holds HF_HOME, "
            f"or download the {kind} elsewhere and name its folder."
        ) from error
