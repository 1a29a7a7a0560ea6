"""Keep the list of best checkpoints true when a run goes on from a stored one."""

import logging

from steadytrain.batching.order import Split
from steadytrain.config.changes import changes
from steadytrain.schema import Config
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.training.progress import Progress

log = logging.getLogger(__name__)

_PICK_HELD_OUT = ("data.train", "data.root", "data.valid_share", "data.split_seed", "data.hold_out")


def review_best(progress: Progress, valid: Split, config: Config, checkpoints: Checkpoints) -> None:
    """After a resume or a rollback. Scores compete only if they measure the same thing."""
    progress.best = [entry for entry in progress.best if checkpoints.path(entry[1]).is_dir()]
    if progress.best:
        keys, reason = list(config.changes_scores), ""
        if not (progress.best_data and valid.fingerprint):
            keys += ["data.valid", *(() if config.data.valid else _PICK_HELD_OUT)]
        elif progress.best_data != valid.fingerprint:
            reason = "the validation data has changed"
        if reason := changes(checkpoints.config(progress.step), config, keys) or reason:
            log.warning("Earlier scores no longer compete for best, because %s.", reason)
            progress.best = []
    progress.best_data = valid.fingerprint
