"""The charts that a stored run's recipe declares."""

import logging
from collections.abc import Mapping

from steadytrain.config.trust import is_known_code
from steadytrain.html_report.history import History
from steadytrain.recipe import recipe_class

log = logging.getLogger(__name__)


def recipe_charts(run: History) -> Mapping[str, str | None]:
    """As `Recipe.charts`. Empty if the recipe is missing or untrusted: a report needs no code."""
    try:
        # The parent too, because the folder that was opened may be a sweep's.
        folders = [run.folder.path, run.folder.path.parent]
        if is_known_code(run.config["recipe"]["_target_"], folders):
            return recipe_class(run.config).charts
        reason = "it is not installed"
    except Exception as error:  # importing a user's module can raise anything
        reason = str(error)
    log.info("%s gets the default charts, because its recipe was not read: %s", run.name, reason)
    return {}
