"""The row that a report advises against waiting on the links."""

from tests.support.reports import compile_report
from trainer_compiler.report import wording


def report_of(seq_len, **flags):
    return compile_report(
        "qwen3-30b-a3b", "8xH100", seq_len=seq_len, layers=8, with_tradeoffs=False, **flags
    )[1]


def waiting(report):
    seconds = {row["part"]: row["seconds"] for row in report["step_parts"]}
    return seconds["waiting for collectives"] / report["predicted_step_seconds"]


def test_the_advised_row_hides_the_wait_and_half_of_it_does_not():
    short = report_of(2048)
    advised = short["with_longer_row"]["seq_len"]
    assert waiting(short) > 0.2 and f"--seq-len {advised} would hide it" in wording.limit(short)[1]
    enough, half = report_of(advised), report_of(advised // 2)
    assert waiting(enough) < wording.NOTABLE_SHARE and enough["with_longer_row"] is None
    assert waiting(half) > wording.HIDDEN_SHARE
