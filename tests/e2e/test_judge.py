"""A run whose reward is a service that takes 32 calls at once."""

import dataclasses
import socketserver
import threading
import time

import pytest

from support.launcher import SUPPORT

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


class Judge(socketserver.ThreadingTCPServer):
    request_queue_size, daemon_threads = 1024, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.slots, self.refused = threading.Semaphore(32), 0

    def finish_request(self, request, address):
        if not self.slots.acquire(blocking=False):
            self.refused += 1
            return
        time.sleep(0.3)
        self.slots.release()
        request.sendall(b"ok")


def test_a_limit_on_concurrent_calls_loses_no_row(launch, tmp_path):
    with Judge() as judge:
        threading.Thread(target=judge.serve_forever, daemon=True).start()
        launch = dataclasses.replace(launch, env={"TEST_JUDGE": str(judge.server_address[1])})
        flags = (f"reward.custom_reward_function.path={SUPPORT}/judge_reward.py", "trainer.total_training_steps=1")
        flags += (
            "data.train_batch_size=8",
            "actor_rollout_ref.rollout.n=64",
            "actor_rollout_ref.rollout.agent.num_workers=3",
        )
        run = launch(tmp_path, "grpo", *flags, "brorl.rollout.reward_concurrency=32")
        judge.shutdown()
    assert (run.metrics[1]["brorl/rollout/count"], run.metrics[1]["brorl/lost/share"], judge.refused) == (512, 0, 0)
