"""The objectives that `objective.kind` can name."""

from collections.abc import Callable
from typing import TypeVar

from jax_mlm.models import Pretrained
from jax_mlm.objectives.base import Objective, ObjectiveConfig
from jax_mlm.utils import check_config_class, require

DEFAULT_KIND = "masked"
OBJECTIVES: dict[str, type[Objective]] = {}
Class = TypeVar("Class", bound=type[Objective])


def register_objective(kind: str) -> Callable[[Class], Class]:
    """A class decorator that makes a subclass of `Objective` available as `objective.kind=KIND`."""

    def register(cls: Class) -> Class:
        require(issubclass(cls, Objective), f"{cls.__name__} must be a subclass of jax_mlm.Objective")
        check_config_class(cls, ObjectiveConfig)
        # A user's objective may be replaced, because a notebook registers it again each time that its cell runs.
        built_in = kind in OBJECTIVES and OBJECTIVES[kind].__module__.startswith("jax_mlm.")
        require(not built_in, f"{kind!r} is a built-in objective, so {cls.__name__} needs another name")
        cls.kind = kind
        OBJECTIVES[kind] = cls
        return cls

    return register


def objective_class(kind: str) -> type[Objective]:
    advice = "To use your own, import or define it first, or name its module under plugins in the config"
    require(kind in OBJECTIVES, f"objective.kind must be one of {sorted(OBJECTIVES)}, got {kind!r}. {advice}")
    return OBJECTIVES[kind]


def objective_taught_by(teacher: Pretrained, kind: str | None) -> type[Objective]:
    """The objective that learns from `teacher`. By default, a teacher's task comes before its token head."""
    kinds = [name for name, cls in OBJECTIVES.items() if cls.takes_teacher and cls.can_learn_from(teacher)]
    require(kinds, f"{teacher.name} cannot teach: it must be a masked language model, an embedding model or a reranker")
    if kind is not None:
        require(kind in kinds, f"{teacher.name} can teach objective.kind={' or '.join(kinds)}, but not {kind}")
        return OBJECTIVES[kind]
    tasks = [name for name in kinds if name != DEFAULT_KIND]
    return OBJECTIVES[tasks[0] if tasks else DEFAULT_KIND]


def default_objective(model: Pretrained) -> type[Objective]:
    """The objective that continues the pre-training of `model`, for a config that names none."""
    kinds = [model.objective.get("kind", DEFAULT_KIND), DEFAULT_KIND, *OBJECTIVES]
    return next(OBJECTIVES[kind] for kind in kinds if OBJECTIVES[kind].continues(model))
