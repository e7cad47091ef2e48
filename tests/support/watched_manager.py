"""A rollout manager that notes each job with rollouts to generate, and whether it had to wait for a verdict."""

import json
import os
import threading
from pathlib import Path

from verl_brorl.rollout import LargeNRolloutManager


class WatchedManager(LargeNRolloutManager):
    def _dispatch_jobs(self, jobs):
        waited = threading.current_thread().name == "brorl-collector"  # which reads the workers' reports
        with Path(os.environ["TEST_RUN_FOLDER"], "jobs.jsonl").open("a") as file:
            for job in (job for job in jobs if not job.experts_only):
                print(json.dumps({"step": job.step, "rollouts": len(job.rollouts), "waited": waited}), file=file)
        super()._dispatch_jobs(jobs)
