"""A faulty server and a user's own agent loop. Runs load this as `model.external_lib`."""

import asyncio
import json
import os
import signal
import threading
from pathlib import Path

import psutil
import ray
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from support.tiny import make_tokenizer
from verl_brorl.cpu.replica import CpuReplica, register_rollout
from verl_brorl.cpu.server import CpuServer
from verl_brorl.rollout import progress
from verl_brorl.training import store
from verl_brorl.training.ranks import passes

# Small enough that a tiny batch takes several chunks and calls, and a short step reports progress.
store.CHUNK_ROWS, passes.ROWS_PER_CALL, progress.INTERVAL_S = 12, 20, 1.0


def record(**event):
    with Path(os.environ["TEST_RUN_FOLDER"], "server.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def is_first(name):
    """True for one caller among all processes of the run. The file's time says when that was."""
    try:
        Path(os.environ["TEST_RUN_FOLDER"], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class FaultyServer(CpuServer):
    """Prompts 900 to 909 always fail, 910 to 919 fail three times in all, and 920 to 929 run until aborted."""

    failures_left = 3
    running = 0
    tokenizer = make_tokenizer()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        abort = self.engine.abort
        self.engine.abort = lambda request_id: record(aborted=request_id) or abort(request_id)

    async def generate(self, prompt_ids, sampling_params, request_id, **media):
        prompt = self.tokenizer.decode(prompt_ids)
        fails = prompt.startswith("90") or (prompt.startswith("91") and self.failures_left > 0)
        self.failures_left -= fails and prompt.startswith("91")
        self.running += 1
        record(id=request_id, prompt=prompt, fails=fails, running=self.running)
        try:
            if fails:
                raise ConnectionError("the test server dropped this request")
            if prompt.startswith("92"):
                self.all_aborted = getattr(self, "all_aborted", None) or asyncio.Event()
                await self.all_aborted.wait()
            return await super().generate(prompt_ids, sampling_params, request_id, **media)
        finally:
            self.running -= 1

    async def abort_all_requests(self, reject_request=False):
        await super().abort_all_requests(reject_request)
        if getattr(self, "all_aborted", None):
            self.all_aborted.set()


class FaultyReplica(CpuReplica):
    server_class = FaultyServer


register_rollout("faulty", FaultyReplica)


class BreakingServer(CpuServer):
    """The first of these to get a request fails every one."""

    is_broken = None

    async def generate(self, *arguments, **options):
        if self.is_broken is None:
            self.is_broken = is_first("broken")
        if self.is_broken:
            raise MemoryError("the test server is broken")
        return await super().generate(*arguments, **options)


class BreakingReplica(CpuReplica):
    server_class = BreakingServer


register_rollout("one_broken", BreakingReplica)


class LoadingServer(CpuServer):
    """Never finishes loading its model."""

    def __init__(self, *arguments):
        record(loading=True)
        threading.Event().wait()


class LoadingReplica(CpuReplica):
    server_class = LoadingServer


register_rollout("loading", LoadingReplica)


@register("two_turns")
class TwoTurnLoop(AgentLoopBase):
    """Three tokens, a tool's answer, and three more. Seeded, so that two runs with equal weights see equal rollouts."""

    async def run(self, sampling_params, raw_prompt, index, session_id, **kwargs):
        prompt, response, mask, log_probs = await self.ct_build_initial_tokens(raw_prompt), [], [], []
        for turn in range(2):
            params = sampling_params | {"seed": 1000 * int(index) + 2 * session_id + turn, "max_tokens": 3}
            output = await self.server_manager.generate(
                request_id=f"{index}-{session_id}", prompt_ids=prompt + response, sampling_params=params
            )
            tool = self.tokenizer.encode("==") if turn == 0 else []
            response += output.token_ids + tool
            mask += [1] * len(output.token_ids) + [0] * len(tool)
            # Off by a little, as a GPU server's are, so that importance weights matter.
            log_probs += [value * (0.6 + 0.1 * session_id) for value in output.log_probs] + [0.0] * len(tool)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=log_probs,
            num_turns=4,
            metrics={},
            extra_fields=output.extra_fields,
        )


@register("own")
class OwnLoop(SingleTurnAgentLoop):
    """Any loop but verl's own hides from the worker how it renders a prompt."""


@register("dies")
class DyingLoop(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        os._exit(1)


@register("signals")
class SignallingLoop(SingleTurnAgentLoop):
    """In step 2, sends one of the run's own processes a signal. TEST_SIGNAL names both, as in `SIGKILL server`."""

    async def run(self, sampling_params, **kwargs):
        if kwargs["global_steps"] >= 2 and is_first("signalled"):
            name, target = os.environ["TEST_SIGNAL"].split()
            process = psutil.Process(await self._actor(target).__ray_call__.remote(lambda _: os.getpid()))
            if target == "engine":
                (process,) = (child for child in process.children() if "EngineCore" in " ".join(child.cmdline()))
            process.send_signal(signal.Signals[name])
        return await super().run(sampling_params, **kwargs)

    def _actor(self, target):
        balancer = self.server_manager._load_balancer
        if target == "balancer":
            return balancer
        if target in ("server", "engine"):
            return ray.get(balancer.__ray_call__.remote(lambda balancer: next(iter(balancer._servers.values()))))
        return ray.get_actor(**next(actor for actor in ray.util.list_named_actors(True) if target in actor["name"]))


@register("cancels")
class CancellingLoop(SingleTurnAgentLoop):
    """Once the other rollouts have ended, one starts a long request, cancels it, and records what came back."""

    async def run(self, sampling_params, **kwargs):
        output, client = await super().run(sampling_params, **kwargs), self.server_manager
        if is_first("cancelled"):
            while client.in_flight:
                await asyncio.sleep(0.1)
            params = {"max_tokens": 200, "ignore_eos": True}
            call = asyncio.create_task(client.generate("long", prompt_ids=output.prompt_ids, sampling_params=params))
            await asyncio.sleep(1)
            (request,) = client.in_flight
            call.cancel()
            answer = await request
            record(stop_reason=answer.stop_reason, tokens=len(answer.token_ids))
        return output
