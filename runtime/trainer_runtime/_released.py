"""Where to find the modules and names of earlier releases that have since moved or gone."""

from typing import Any

MODULES = {
    "cache": "system.cache",
    "checkpoints.opening": "checkpoints.weight_sources",
    "collectives.mailbox": "devices.cuda.collectives.mailbox",
    "collectives.on_cpu": "devices.cpu.collectives",
    "collectives.on_gpu": "devices.cuda.collectives.within_card",
    "collectives.over_nccl": "devices.cuda.collectives.over_nccl",
    "collectives.peers": "devices.peers",
    "collectives.slot_sum": "devices.slot_sum",
    "command": "system.commands",
    "data.chats": "data.chat.renderer",
    "data.detection": "data.formats.detection",
    "data.dialect": "data.chat.dialect",
    "data.documents": "data.tokens.documents",
    "data.encoding": "data.tokens.tokenizing",
    "data.examples": "data.records.examples",
    "data.fields": "data.records.fields",
    "data.files": "data.formats.files",
    "data.json_records": "data.formats.json_records",
    "data.key_order": "data.records.key_order",
    "data.layout": "data.packing",
    "data.long_text": "data.tokens.long_text",
    "data.messages": "data.records.messages",
    "data.parquet_records": "data.formats.parquet_records",
    "data.progress": "data.tokens.progress",
    "data.sandbox": "data.chat.sandbox",
    "data.streams": "data.formats.streams",
    "data.templates": "data.chat.templates",
    "data.token_cache": "data.tokens.token_cache",
    "data.tokenized": "data.records.token_ids",
    "data.tools": "data.records.tools",
    "data.turns": "data.chat.turns",
    "devices.cpu": "devices.cpu.executor",
    "devices.cpu_debug": "devices.cpu.debug",
    "devices.cuda.schedule": "devices.cuda.bound_entry",
    "durable": "system.durable_files",
    "flags": "system.flags",
    "free_memory": "system.free_memory",
    "hub": "weights.hub",
    "manifest": "package.manifest",
    "model_config": "weights.model_config",
    "program_file": "package.program_file",
    "rehearsal.stage": "rehearsal.lone_rank",
    "rehearse": "rehearsal.command",
    "together": "hosting.first_rank",
    "training.console": "training.logs.console",
    "training.course": "training.batches",
    "training.curves": "training.logs.curves",
    "training.forecast": "training.startup.forecast",
    "training.journal": "training.logs.journal",
    "training.metrics": "training.logs.metrics",
    "training.preparation": "training.startup.sequence",
    "training.reporters": "training.logs.reporters",
    "training.resuming": "training.startup.resuming",
    "training.schedule": "training.learning_rate",
    "training.skipped": "training.logs.skipped",
    "training.start_up": "training.startup.sequence",
    "weights.safetensors_file": "weights.tensor_files",
}

NAMES = {
    "collectives.on_cpu:Alone": "devices.cpu.collectives:CpuLoopback",
    "collectives.on_cpu:describe": "devices.peers:describe_collective",
    "collectives.on_gpu:Alone": "devices.cuda.collectives.within_card:GpuLoopback",
    "data.json_records:Record": "data.formats.json_records:DataRecord",
    "data.problems:counted": "system.terminal_text:counted",
    "data.problems:printable": "system.terminal_text:printable",
    "data.problems:quoted": "system.terminal_text:quoted",
    "data.progress:Progress": "data.tokens.progress:TokenizingProgress",
    "data.tokenizer:Span": "data.tokenizer:CharacterRange",
    "data.tools:read_calls": "_released:read_calls",
    "devices.cpu_debug:Saboteur": "devices.cpu.debug:WorstCaseExecution",
    "devices.cuda.driver:Step": "devices.cuda.driver:BoundCall",
    "devices.cuda.schedule:Schedule": "devices.cuda.bound_entry:BoundEntry",
    "hosting.launchers:speaks": "hosting.launchers:is_main_process",
    "hosting:speaks": "hosting:is_main_process",
    "training.commands:evaluate_model": "_released:evaluate_model",
    "training.commands:train": "_released:train",
    "training.loop:train_rank": "_released:train_rank",
    "training.course:Course": "training.batches:BatchOrder",
    "training.metrics:Record": "training.logs.metrics:MetricsLine",
    "training.preparation:read_corpus": "training.startup.training_data:read_corpus",
    "training.resuming:changes": "training.recipe:describe_changes",
    "training.resuming:check_folder_is_free": "training.startup.output_setup:check_folder_is_free",
    "training.run:Run.course": "training.run:Run.batch_order",
    "training.schedule:Schedule": "training.learning_rate:LearningRateSchedule",
    "training.start_up:Start": "training.startup.sequence:StartingPoint",
    "weights.safetensors_file:SafetensorsFile": "weights.tensor_files:TensorFile",
    "weights.safetensors_file:as_bytes": "_released:as_bytes",
    "weights.safetensors_file:encode_header": "_released:encode_header",
    "weights.safetensors_file:float_header": "weights.tensor_files:tensor_header",
    "weights.shards:Span": "weights.shards:TensorRange",
}


def train(package: Any, run: Any, hosting: Any, dry_run: bool) -> int:
    from trainer_runtime import cli
    from trainer_runtime.training import commands

    if not dry_run:
        return cli.report_training(lambda: commands.run_training(package, run, hosting), run.output)
    cli.print_once(commands.dry_run(package.program, run))
    return 0


def evaluate_model(package: Any, model: str, data: tuple[str, ...], data_options: Any, hosting: Any) -> None:
    import json

    from trainer_runtime import api, cli

    cli.print_once(json.dumps(api.Trainer(package, hosting).evaluate(model, data, data_options)))


def train_rank(run: Any, rank: Any) -> int:
    from trainer_runtime.training.loop import run_rank

    ending = run_rank(run, rank)
    return 128 + ending.signal if ending.signal else int(bool(ending.error))


def read_calls(value: Any) -> list[dict[str, Any]]:
    from trainer_runtime.data.records.fields import list_of
    from trainer_runtime.data.records.tools import read_call

    return [read_call(item)[0] for item in list_of(value, "a tool call")]


def as_bytes(values: Any) -> Any:
    return values.view("u1").data


def encode_header(tensors: Any, metadata: dict[str, str] | None = None) -> bytes:
    """What comes before the bytes of `tensors` in their given order, which the package would change."""
    import json

    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
