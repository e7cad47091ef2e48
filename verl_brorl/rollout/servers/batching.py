"""Both sides of a Ray call that carries many requests, and our subclass of verl's vLLM server, which takes such calls.

A call costs more than all other work on a short rollout.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable, Sequence
from types import SimpleNamespace
from typing import Any

import ray
from verl.workers.rollout.replica import CONTROL_METHOD_CONCURRENCY, RolloutReplicaRegistry

Answer = tuple[int, Any, str | None]  # a request's place in its call, and its output or its error

_MEDIA = ("image_data", "video_data", "audio_data")
_RAY_CALLS_AT_ONCE = 1000
_ABORT_POLL_S = 0.01


def requests_to_stay_busy(rollout: Any) -> int:
    """Returns the requests that keep one replica busy: twice what its engines decode at once."""
    return 2 * rollout.max_num_seqs * rollout.data_parallel_size


def requests_admitted(rollout: Any, serves_batches: bool = True) -> int:
    """Returns how many requests one server's actor may have at once.

    More would queue in Ray ahead of the calls that abort, resume or wake the server.
    """
    # verl makes room for one engine, however many the replica has.
    room = requests_to_stay_busy(rollout) if serves_batches and rollout.name == "vllm" else rollout.max_num_seqs
    return max(_RAY_CALLS_AT_ONCE - CONTROL_METHOD_CONCURRENCY, room)


class ServesBatches:
    """A mixin that lets a server take many requests in one call. The server's own `generate` serves each."""

    generate: Any

    async def generate_many(self, requests: Sequence[bytes]) -> AsyncIterator[list[Answer]]:
        """Takes the pickled arguments of each request, and sends each answer as soon as it is ready."""
        ready: asyncio.Queue[Answer] = asyncio.Queue()

        async def serve(index: int, request: bytes) -> None:
            try:
                ready.put_nowait((index, await self.generate(**pickle.loads(request)), None))
            except (Exception, asyncio.CancelledError) as error:
                # As text: an error that the worker cannot unpickle would fail the other requests too.
                ready.put_nowait((index, None, str(error) or repr(error)))

        tasks = [asyncio.create_task(serve(*numbered)) for numbered in enumerate(requests)]
        left = len(tasks)
        while left:
            answers = [await ready.get()]
            answers += [ready.get_nowait() for _ in range(ready.qsize())]
            left -= len(answers)
            yield answers


class _VllmServer(ServesBatches):
    """A mixin that goes before verl's vLLM server class."""

    engine: Any

    async def generate(self, prompt_ids: Any, sampling_params: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        """Generates as verl does, but has vLLM detokenise only if the request has stop strings."""
        # verl's server returns only tokens, so vLLM needs the text for nothing but stop strings.
        params = {"detokenize": bool(sampling_params.get("stop"))} | sampling_params
        return await super().generate(prompt_ids, params, *arguments, **options)

    async def abort_all_requests(self, *arguments: Any, **options: Any) -> Any:
        """Aborts all requests as verl does, and meanwhile aborts the queued ones in the engine.

        verl first waits until each request has an output, which a queued one gets at once only if it is aborted.
        """
        aborting = asyncio.create_task(super().abort_all_requests(*arguments, **options))  # type: ignore[misc]
        await asyncio.wait([aborting], timeout=_ABORT_POLL_S)
        while not aborting.done():
            states = self.engine.output_processor.request_states
            if queued := [request_id for request_id, state in states.items() if state.is_prefilling]:
                await self.engine.abort(queued, internal=True)
            await asyncio.wait([aborting], timeout=_ABORT_POLL_S)
        return aborting.result()


def vllm_server_class(verl_class: type) -> type:
    """Returns a subclass of verl's vLLM server class that takes batched requests and aborts faster."""
    return type(verl_class.__name__, (_VllmServer, verl_class), {})


def register_vllm_replica() -> None:
    """Makes `rollout.name=vllm` start our subclass of verl's server, unless a user has registered their own."""
    verl_class: Any = RolloutReplicaRegistry.get("vllm")
    if not verl_class.__module__.startswith("verl."):
        return

    class Replica(verl_class):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            server = self.server_class.__ray_actor_class__  # type: ignore[has-type]
            self.server_class = ray.remote(vllm_server_class(server))

        @property
        def max_concurrency(self) -> int:
            return requests_admitted(self.config) + CONTROL_METHOD_CONCURRENCY

    RolloutReplicaRegistry.register("vllm", lambda: Replica)


class BatchedServer:
    """Stands in for a server's handle. The requests of one turn of the event loop travel together."""

    def __init__(self, handle: Any, added_params: Callable[[], dict[str, Any]] = dict) -> None:
        """`added_params` gives sampling parameters for the request that is being sent."""
        self._handle, self._added_params = handle, added_params
        self.serves_batches = hasattr(handle, "generate_many")
        self._waiting: list[tuple[bytes, asyncio.Future[Any]]] = []
        self._calls: set[asyncio.Task[None]] = set()
        self.generate = SimpleNamespace(remote=self._generate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _generate(self, **request: Any) -> Any:
        """Returns a future of one request's output. It joins the next batched call, unless it must go alone."""
        request["sampling_params"] = request["sampling_params"] | self._added_params()
        # Ray moves large arrays better than pickle does.
        if not self.serves_batches or any(request.get(name) is not None for name in _MEDIA):
            return self._handle.generate.remote(**request)
        if not self._waiting:
            self._calls.add(call := asyncio.create_task(self._send()))
            call.add_done_callback(self._calls.discard)
        # Pickled apart, since a prompt's requests share their sampling parameters, and servers write into those.
        self._waiting.append((pickle.dumps(request), answer := asyncio.get_running_loop().create_future()))
        return answer

    async def _send(self) -> None:
        """Sends all waiting requests in one call, and resolves each one's future as its answer or an error arrives."""
        (requests, answers), self._waiting = zip(*self._waiting, strict=True), []
        failure: Exception = RuntimeError("the server's call ended without an answer")
        try:
            async for ready in self._handle.generate_many.remote(requests):
                for index, output, error in await ready:
                    _resolve_future(answers[index], output, None if error is None else RuntimeError(error))
        except Exception as error:
            failure = error
        finally:
            for answer in answers:
                _resolve_future(answer, None, failure)


def _resolve_future(answer: "asyncio.Future[Any]", output: Any, error: Exception | None) -> None:
    """Gives the future its output or its error, unless it is already done."""
    if answer.done():
        return
    if error:
        answer.set_exception(error)
    else:
        answer.set_result(output)
