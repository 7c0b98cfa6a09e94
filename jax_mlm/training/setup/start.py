"""Opens what a run starts from, and resolves its config. Nothing here reads the corpus, so mistakes show at once."""

from dataclasses import dataclass

from jax_mlm.config.request import RunRequest
from jax_mlm.config.resolve import differences, resolve_new, resolve_resumed
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import objective_kind
from jax_mlm.data.config import CHARACTERS
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import read_model, tokenizer_for
from jax_mlm.models import Pretrained
from jax_mlm.objectives import objective_class
from jax_mlm.runs import RunDir, migrations
from jax_mlm.runs.trackers import require_trackers
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.setup.starting_model import read_init_model
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path


@dataclass
class Start:
    """A run's config, and what it names besides the data."""

    config: RunConfig
    request: RunRequest
    resumed: RunDir | None = None  # The run's folder, if it has a checkpoint to go on from.
    init_model: Pretrained | None = None  # What `init_from` names. A resumed run does not need it.
    teacher: Pretrained | None = None
    tokenizer: Tokenizer | None = None  # It is None if the run has to train one.
    peak_flops: float | None = None  # Of all devices, if a plan is for other ones than this machine has.


def resolve_run(
    request: RunRequest, resumed: RunDir | None, monitor: Monitor, init_model: Pretrained | None = None
) -> Start:
    """The start of a new run, or of the `resumed` one.

    `init_model` is what `init_from` names, if the caller has that already.
    """
    draft = request.draft
    require_trackers(draft.train.trackers)
    teacher = _read_teacher(request, monitor)
    if resumed:
        config = resolve_resumed(request, resumed.config)
        _check_same_run(config, resumed)
        return Start(config, request, resumed=resumed, teacher=teacher, tokenizer=resumed.tokenizer)

    advice = "Name an embedding model with init_from. To search without one, run `jax-mlm index bm25`"
    require(draft.init_from or not draft.rankers, f"adapting needs a model to start from. {advice}")
    init_model = read_init_model(draft, monitor, init_model)
    if draft.data.tokenizer == CHARACTERS:
        require(
            not init_model, f"data.tokenizer={CHARACTERS} is for a new model, and init_from brings its own tokenizer"
        )
        return Start(resolve_new(request, None, teacher), request, teacher=teacher)
    if draft.data.tokenizer:
        tokenizer = Repository(draft.data.tokenizer).tokenizer()
        if init_model:
            tokenizer = tokenizer_for(tokenizer, init_model.config, init_model.pooling)
        config = resolve_new(request, init_model, teacher, tokenizer.vocabulary.size)
    elif init_model:
        tokenizer = init_model.tokenizer
        config = resolve_new(request, init_model, teacher)
    elif teacher:
        tokenizer = teacher.tokenizer
        config = resolve_new(request, None, teacher, tokenizer.vocabulary.size)
    else:
        return Start(resolve_new(request), request)
    return Start(config, request, init_model=init_model, teacher=teacher, tokenizer=tokenizer)


def _read_teacher(request: RunRequest, monitor: Monitor) -> Pretrained | None:
    if not request.teacher or not objective_class(objective_kind(request.settings)).takes_teacher:
        return None
    try:
        return read_model(request.teacher, None, monitor)
    except InputError as error:
        raise InputError(f"objective.teacher: {error}") from error


def _check_same_run(config: RunConfig, run: RunDir) -> None:
    changed = differences(config, run.config, ignored=migrations.newly_needed_keys(run))
    require(not changed, run.mismatch("; ".join(changed[:6])))

    name = config.data.named_tokenizer
    if name and as_path(name).exists():  # The run has its own copy, so the file may be gone.
        ours = run.tokenizer.backend.get_vocab()
        theirs = Repository(name).tokenizer().backend.get_vocab()
        is_same = theirs.items() <= ours.items() if config.data.add_tokens else theirs == ours
        require(is_same, run.mismatch(f"the tokenizer {name} is not the one that it was trained with"))
