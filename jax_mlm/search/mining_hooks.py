"""`data.negatives_from`: attaches the mining of negatives to a fine-tuning run."""

from jax_mlm.data import Mining
from jax_mlm.search.mining import mining_from
from jax_mlm.training.setup.hooks import SetupHooks


class MiningHooks(SetupHooks):
    def mining(self) -> Mining:
        data = self.config.data
        assert data.negatives_from
        return mining_from(data.negatives_from, data.negatives, self.monitor)
