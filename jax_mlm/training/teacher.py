"""`objective.teacher`: reading the model that a run learns from."""

from dataclasses import replace

from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import as_names, section
from jax_mlm.inference.load import read_model
from jax_mlm.models import Pretrained
from jax_mlm.objectives import DEFAULT_KIND, objective_class, objective_taught_by
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import InputError, Monitor, require


def with_teacher(request: RunRequest, monitor: Monitor) -> tuple[RunRequest, Pretrained | None]:
    """The teacher, if there is one, and the request with its defaults: the student learns what the teacher does."""
    given = section(request.settings, "objective")
    if not given.get("teacher") or not objective_class(str(given.get("kind", DEFAULT_KIND))).takes_teacher:
        return request, None
    try:
        teacher = read_model(as_names(given["teacher"])[0], None, monitor)
    except InputError as error:
        raise InputError(f"objective.teacher: {error}") from error
    cls = objective_taught_by(teacher, given.get("kind"))
    objective = cls.inherited_settings(teacher, given) | {"kind": cls.kind} | given
    return replace(request, settings=request.settings | {"objective": objective}), teacher


def checked_teacher(teacher: Pretrained, tokenizer: Tokenizer, config: RunConfig) -> Pretrained:
    """Both models read the same rows, so they need the same tokens, and the teacher enough positions."""
    advice = f"To move the student to the teacher's, set data.tokenizer={teacher.name} and leave out data.add_tokens"
    same = tokenizer.backend.get_vocab() == teacher.tokenizer.backend.get_vocab()
    require(same, f"the student and the teacher have different vocabularies. {advice}")
    if teacher.config.has_position_table and config.data.length > (limit := teacher.config.max_positions):
        raise InputError(f"data.length={config.data.length} is past the teacher's {limit} learned positions")
    return teacher
