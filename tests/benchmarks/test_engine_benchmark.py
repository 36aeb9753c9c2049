"""The engine's benchmark, with a tiny model on the CPU."""

import json

from click.testing import CliRunner

from benchmarks.engine import main
from tests.support.trainers import LLAMA


def test_it_gives_every_figure(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 256}))
    flags = f"{tmp_path} --small-model {tmp_path} --gpu cpu --ranks 2 --lora-r 2 --repeats 1"
    sizes = "--seq-len 32 --dpo-seq-len 48 --small-seq-len 8 --prompt 6 --answer 2 --answers 3"
    result = CliRunner().invoke(main, f"{flags} {sizes}", catch_exceptions=False)
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["with sharing over without"] > 0 < figures["the engine's speed over train's"]
    assert figures["DPO's update over SFT's"] > 0
    assert {"2 rank(s): a call's fixed cost, ms", "save_weights over the last, s"} < figures.keys()
