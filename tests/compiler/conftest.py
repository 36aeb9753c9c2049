import pytest

from tests.support.models import CONFIGS
from trainer_compiler.spec.model_sources import model_from_config


@pytest.fixture(scope="session")
def hybrid():
    """The awkward hybrid with six layers, enough for every choice to be open. It needs no transformers."""
    layers = {"num_hidden_layers": 6, "layer_types": CONFIGS["qwen3_5"]["layer_types"] * 2}
    return model_from_config(CONFIGS["qwen3_5"] | layers | {"model_type": "qwen3_5"}, "hybrid")
