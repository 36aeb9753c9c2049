"""Starts a run in two stages: `prepare_run` before any device is opened, then `start_up` on each rank."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from trainer_runtime.checkpoints.reader import Checkpoint
from trainer_runtime.checkpoints.weight_sources import load_frozen, load_weights, open_weights
from trainer_runtime.data import find_templates, pack_rows
from trainer_runtime.hosting import is_main_process
from trainer_runtime.hosting.first_rank import on_first_rank
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank
from trainer_runtime.training import adapting
from trainer_runtime.training.batches import Progress
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.logs.curves import describe_data
from trainer_runtime.training.logs.journal import Journal
from trainer_runtime.training.recipe import RECIPE_OPTIONS, Recipe, check_same_run, describe_build
from trainer_runtime.training.request import Request, as_flags, with_stored
from trainer_runtime.training.run import Run
from trainer_runtime.training.startup import output_setup, resuming, settings, source_model, training_data
from trainer_runtime.training.startup.end_tokens import check_can_learn_to_stop, find_end_tokens
from trainer_runtime.weights.byte_tokenizer import BYTE_VALUES
from trainer_runtime.weights.frozen import PartlyFrozenWeights
from trainer_runtime.weights.layout import Weights

# Version 1 left an epoch's last rows as they fell, and 2 evens them out. A run keeps the one it began with.
_PACKING_VERSION = 2


def prepare_run(program: Program, request: Request) -> Run:
    """Checks the flags, the output folder, the model and the data, and refuses whatever cannot be trained.

    It writes nothing to the output folder, and downloads no weights.
    """
    request = with_stored(request)
    output, resume = request.output, request.options.resume
    earlier = request.stored_run()
    checkpoint = output.newest_checkpoint() if resume else None
    if has_results := bool(earlier) and output.has_results():
        check_same_run(checkpoint or output.final, earlier["recipe"], describe_build(program))
    adapter_fingerprint = earlier["recipe"]["adapter_fingerprint"] if checkpoint else None
    if request.inherited:
        Console(is_main_process()).say(f"From the run in {output.path}: {as_flags(request.inherited)}")

    settings.check_request(program, request)
    options = adapting.with_adapter_settings(program, request.options, request.from_scratch, output)
    options = settings.with_objective_settings(program, options, request.options.given)
    adapter = options.adapter or (str(checkpoint) if adapter_fingerprint else None)
    data_options = request.data_options.giving(template_date=request.data_options.template_day)
    defaulted = [name for name in RECIPE_OPTIONS if name not in request.options.given]
    if has_results:  # every option has now been taken over, and so would count as given
        defaulted = earlier["remembered"].get("defaulted", [])
    request = replace(request, options=options, data_options=data_options)
    output_setup.check_usable(output, options)
    source = source_model.find_source(program, request.model, request.from_scratch, output, resume, adapter)
    if source.folder and not has_results:
        adapting.check_growth(program, source.folder, source.tokenizer_folder, options.adapter)
    configured_by = None if request.from_scratch else source.folder
    coefficient = settings.choose_aux_loss_coef(program, options.router_aux_loss_coef, configured_by)
    options = replace(options, router_aux_loss_coef=coefficient)
    tokenizer, template = source.tokenizer_folder, data_options.chat_template
    accumulation = settings.choose_accumulation(program, request)
    corpus, held_out, reading = training_data.read_training_data(
        program, request, tokenizer, program.job.data_ranks * accumulation
    )
    reads_bytes = not tokenizer and int(corpus.entry.tokens.max()) < BYTE_VALUES <= program.model.vocab_size
    packing_version = earlier.get("remembered", {}).get("packing_version", _PACKING_VERSION)
    end_tokens = find_end_tokens(corpus.entry.labels, tokenizer, data_options)
    if not (request.from_scratch or has_results):  # a stored run always resumes
        check_can_learn_to_stop(program, end_tokens, tokenizer, source.folder)
    data = pack_rows(corpus, not options.no_shuffle, program.expanded_len, even_ends=packing_version > 1)
    eval_data = pack_rows(held_out, False, program.expanded_len) if held_out else None
    earlier_build = earlier.get("remembered", {}).get("build", {})
    build = program.job.build_flags or earlier_build
    if source.is_own_checkpoint and "add_tokens" in earlier_build:  # which only the real source lacks
        build = build | {"add_tokens": earlier_build["add_tokens"]}
    run = Run(
        options=options,
        output=output,
        model_folder=source.folder,
        model_name=source.name,
        adapter_folder=Path(adapter).expanduser() if adapter else None,
        hub_id=source.hub_id,
        source_is_own_checkpoint=source.is_own_checkpoint,
        from_scratch=request.from_scratch,
        reads_bytes=reads_bytes,
        chat_templates=find_templates(tokenizer, template) if template else {},
        accumulation=accumulation,
        data=data,
        data_fingerprint=corpus.fingerprint,
        eval_data=eval_data,
        remembered={
            **request.remembered(),
            **source.remembered,
            **reading,
            "build": build,
            "defaulted": defaulted,
            "packing_version": packing_version,
            "data": describe_data(data, eval_data),
        },
        adapter_fingerprint=adapter_fingerprint,
        end_tokens=end_tokens,
    )
    return replace(run, options=run.batch_order(program).with_whole_intervals())


@dataclass
class StartingPoint:
    """What the training loop begins from, once the devices hold their weights."""

    weights: Weights  # the source model, which gives checkpoints and the export their layout and side files
    progress: Progress
    resumed: bool
    recipe: Recipe  # as checkpoints record it
    journal: Journal | None = None  # only the first rank has one


def start_up(rank: Rank, run: Run, console: Console, resources: ExitStack) -> StartingPoint:
    """Locks the output folder, loads the newest checkpoint or else the source model, and opens the logs.

    Every rank calls it. An earlier run's files are touched only once every rank holds its weights.
    """
    weights = run.open_weights(rank.program)
    on_first_rank(rank, lambda: output_setup.claim(run, resources))
    resumes = run.options.resume and bool(on_first_rank(rank, run.output.checkpoint_steps))
    if not resumes:
        if run.options.resume:
            console.say(f"There is no checkpoint in {run.output.path}: starting from the beginning.")
        load_weights(rank, weights)
    elif rank.program.has_frozen and not run.source_is_own_checkpoint:
        load_frozen(rank, weights)
    recipe = run.recipe(rank.program, weights) | source_model.describe_provenance(rank, run, weights)
    if resumes:
        start = _resume(rank, run, weights, recipe, console)
    else:
        start = StartingPoint(weights, Progress(), resumed=False, recipe=recipe)
    start.weights = source_model.detach(rank, run, start.weights, resources)
    rank.exchange("loaded")

    def open_journal() -> None:
        output_setup.make_room(run, start.resumed, start.recipe, console)
        start.journal = Journal(run, rank.program.model.name, start.progress, start.recipe, console)
        resources.callback(start.journal.close)

    on_first_rank(rank, open_journal)
    return start


def _resume(rank: Rank, run: Run, weights: Weights, recipe: Recipe, console: Console) -> StartingPoint:
    manifest = resuming.restore_newest(rank, run.output, recipe, console)
    assert manifest, "the folder is locked, and had a checkpoint"
    progress = Progress(**manifest.progress)
    folder = run.output.checkpoint(progress.step)
    console.say(f"Resuming from {folder}")
    updates_are_left = run.batch_order(rank.program).schedule(progress).total_steps > progress.step
    recipe = resuming.recipe_in_use(manifest.recipe, recipe, updates_are_left, console)
    if run.source_is_own_checkpoint:
        weights = Checkpoint(folder)  # the one that was chosen earlier may have proved damaged
        if rank.program.frozen:
            weights = PartlyFrozenWeights(open_weights(folder, rank.program.model), rank.program)
        if rank.program.has_frozen:
            load_frozen(rank, weights)
    return StartingPoint(weights, progress, resumed=True, recipe=recipe)
