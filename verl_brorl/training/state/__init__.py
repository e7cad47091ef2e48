"""What lets a run stop and go on: checkpoints, resumes, the reference and the watchdog."""
