"""Both sides of a Ray call that carries many requests. A call costs more than all other work on a short rollout."""

import asyncio
import pickle
from collections.abc import AsyncIterator, Sequence
from types import SimpleNamespace
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutReplicaRegistry

Answer = tuple[int, Any, str | None]  # a request's place in its call, and its output or its error

_MEDIA = ("image_data", "video_data", "audio_data")


class ServesBatches:
    """Goes beside a server's class, whose own `generate` serves each request."""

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


def register_vllm_replica() -> None:
    """Here, `rollout.name=vllm` then starts verl's server with `ServesBatches`, unless it is a user's own."""
    verls: Any = RolloutReplicaRegistry.get("vllm")
    if not verls.__module__.startswith("verl."):
        return

    class Replica(verls):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            server = self.server_class.__ray_actor_class__  # type: ignore[has-type]
            self.server_class = ray.remote(type(server.__name__, (server, ServesBatches), {}))

    RolloutReplicaRegistry.register("vllm", lambda: Replica)


class BatchedServer:
    """Stands in for a server's handle. The requests of one turn of the event loop travel together."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._serves_batches = handle, hasattr(handle, "generate_many")
        self._waiting: list[tuple[bytes, asyncio.Future[Any]]] = []
        self._calls: set[asyncio.Task[None]] = set()
        self.generate = SimpleNamespace(remote=self._generate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _generate(self, **request: Any) -> Any:
        # Ray moves large arrays better than pickle does.
        if not self._serves_batches or any(request.get(name) is not None for name in _MEDIA):
            return self._handle.generate.remote(**request)
        if not self._waiting:
            self._calls.add(call := asyncio.create_task(self._send()))
            call.add_done_callback(self._calls.discard)
        # Pickled apart, since a prompt's requests share their sampling parameters, and servers write into those.
        self._waiting.append((pickle.dumps(request), answer := asyncio.get_running_loop().create_future()))
        return answer

    async def _send(self) -> None:
        (requests, answers), self._waiting = zip(*self._waiting, strict=True), []
        failure: Exception = RuntimeError("the server's call ended without an answer")
        try:
            async for ready in self._handle.generate_many.remote(requests):
                for index, output, error in await ready:
                    _settle(answers[index], output, None if error is None else RuntimeError(error))
        except Exception as error:
            failure = error
        finally:
            for answer in answers:
                _settle(answer, None, failure)


def _settle(answer: "asyncio.Future[Any]", output: Any, error: Exception | None) -> None:
    if answer.done():
        return
    if error:
        answer.set_exception(error)
    else:
        answer.set_result(output)
