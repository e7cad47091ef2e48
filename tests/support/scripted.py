"""A rollout worker's generator on a server that writes given texts, with no Ray."""

from collections import deque

from verl.workers.rollout.replica import TokenOutput

from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.jobs import Job
from verl_brorl.rows import TRAIN


class ScriptedServer:
    def __init__(self, texts):
        self.texts, self.tokenizer = deque(texts), None

    async def generate(self, request_id, *, prompt_ids, **options):
        ids = self.tokenizer.encode(self.texts.popleft(), add_special_tokens=False)
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="completed")


def scripted_generator(config, *texts):
    server = ScriptedServer(texts)
    generator = Generator(config, server)
    server.tokenizer = generator.tokenizer
    return generator


def job_for(messages, expert_cell=None, **columns):
    prompt = {"raw_prompt": messages, **columns}
    return Job("uid", TRAIN, 1, 1, prompt, range(1), expert_places=1, expert_cell=expert_cell)
