"""Notes what a starting run is doing, many times a second, for stages.py. Python imports it by itself."""

import os
import sys
import threading
import time
import traceback

INTERVAL_SECONDS = 0.03
# The first of these functions that any thread is in names the stage.
STAGES = {
    "Loop._update": "The first update",
    "score": "Evaluating",
    "load_checkpoint": "Loading the checkpoint",
    "Checksum.total": "The rest of the checksum",
    "load_frozen": "Loading the frozen weights",
    "fill_masters": "Loading the trained weights",
    "PretrainedWeights.__init__": "Opening the model's files",
    "start_up": "The rest of the run's start",
    "Gpu.capture": "Capturing graphs",
    "BoundEntry.__init__": "Binding",
    "GpuRank._distinct_matmuls": "Loading kernels and libraries",
    "Binder.load": "Loading kernels and libraries",
    "Gpu.run": "Loading kernels and libraries",
    "Gpu._pin": "Pinning: the driver",
    "touch_pages": "Pinning: touching pages",
    "Gpu.__init__": "Opening the GPU",
    "require_gpus": "Opening the GPU",
    "_find_and_load": "Python and imports",
    "Package.program": "Reading the package",
    "compile_sources": "nvcc",
    "Planner.fastest": "Planning",
    "compile_job": "Writing and checking the program",
    "figures": "Writing the report",
    "_compile_into": "Writing the package",
    "_build_in_cache": "Finding the build",
    "job_for_run": "Choosing the job",
    "prepare_run": "Reading the data",
    "read_corpus": "Reading the data",
}


def note_stages(path: str) -> None:
    with open(path, "a", buffering=1) as log:
        log.write(f"{time.time()} Python and imports\n")
        while True:
            time.sleep(INTERVAL_SECONDS)
            stacks = map(traceback.walk_stack, sys._current_frames().values())
            names = {frame.f_code.co_qualname for stack in stacks for frame, _ in stack}
            log.write(f"{time.time()} {next((STAGES[it] for it in STAGES if it in names), 'Other')}\n")


if os.environ.get("STAGE_SAMPLER_PARENT") == str(os.getppid()):  # and so not in the run's own children
    threading.Thread(target=note_stages, args=[os.environ["STAGE_SAMPLER_LOG"]], daemon=True).start()
