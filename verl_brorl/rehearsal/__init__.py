"""`brorl.rehearse=true`: runs a GPU command in miniature on the CPU, and estimates what the real one needs."""

import sys
import traceback
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from verl_brorl.errors import UsageError

__all__: list[str] = []  # used through brorl.rehearse


class Rehearsal(Callback):
    """The Hydra callback that runs a rehearsal in place of the real run."""

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Under `brorl.rehearse`, rehearses the command, prints the report and exits.

        Hydra turns a callback's exception into a warning and starts the real run, so every failure exits too.
        """
        if not config.brorl.rehearse:
            return
        try:
            from verl_brorl.rehearsal.run import rehearse

            print(rehearse(config))
        except UsageError as error:
            sys.exit(f"verl-brorl: The rehearsal failed. {error}")
        except Exception:
            sys.exit(f"{traceback.format_exc()}verl-brorl: The rehearsal failed on the error above.")
        sys.exit(0)
