"""The state that a new fine-tuning run begins with, in which a new head is fitted to the labels."""

from collections.abc import Callable

import numpy as np

from jax_mlm.optim.optimizers import TrainState
from jax_mlm.training.cross_validation import Selection
from jax_mlm.training.head_fitting import HeadFitter, with_plain_hidden_layer


class FittedStart:
    """The frozen encoder reads the examples once, whichever of them a head is then fitted to.

    Args:
        new_state: gives the same state each time, with the head's new parameters at random.
        has_new_hidden_layer: whether the starting model has none for the head.
    """

    def __init__(self, fitter: HeadFitter, new_state: Callable[[], TrainState], has_new_hidden_layer: bool) -> None:
        self.fitter = fitter
        self.new_state = new_state
        self.sample = fitter.sample()
        params = new_state().params
        vectors = fitter.vectors(params, self.sample)
        self.head = fitter.head_of(params)
        if has_new_hidden_layer:
            self.head = with_plain_hidden_layer(self.head, vectors)
        self.features = fitter.features(self.head, vectors)
        self.targets = [fitter.task.head_targets(example) for example in self.sample]

    def __call__(self, is_selected: Selection) -> TrainState:
        selected = np.repeat(list(map(is_selected, self.sample)), list(map(len, self.targets)))
        head = self.fitter.with_output(self.head, self.features[selected], np.concatenate(self.targets)[selected])
        state = self.new_state()
        return state._replace(params=self.fitter.placed(state.params, head))
