"""verl's single-turn agent loop, with the work that a prompt's rollouts share done once."""

import copy
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


class SharedPromptLoop(SingleTurnAgentLoop):
    """Built once a worker. `for_prompt` gives a copy that any number of one prompt's rollouts may run at once."""

    _media: dict[str, Any]
    _media_features: dict[str, Any]
    _prompt_ids: list[int]

    async def for_prompt(self, messages: Any) -> "SharedPromptLoop":
        loop, messages = copy.copy(self), list(messages)
        loop._media, loop._media_features = await super().process_multi_modal_info(messages), {}
        self._assert_mm_supported(bool(loop._media))
        loop._prompt_ids = await super().ct_build_initial_tokens(
            messages, mm_inputs_out=loop._media_features, **loop._media
        )
        return loop

    def unanswered(self) -> AgentLoopOutput:
        """The prompt as a rollout's output holds it, with no response yet."""
        return AgentLoopOutput(
            prompt_ids=self._prompt_ids,
            response_ids=[],
            response_mask=[],
            multi_modal_data=self._media,
            num_turns=2,
            metrics={},
        )

    async def process_multi_modal_info(self, messages: Any) -> dict[str, Any]:
        return self._media

    async def ct_build_initial_tokens(self, messages: Any, *, mm_inputs_out: dict[str, Any], **media: Any) -> list[int]:
        mm_inputs_out.update(self._media_features)
        return self._prompt_ids

    async def ct_merge_assistant_token(self, prompt_ids: list[int], token_ids: list[int], *args: Any, **kw: Any) -> Any:
        # Joining two lists is not worth verl's trip through a thread pool.
        merged = self.continuous_token_builder.merge_assistant_tokens(prompt_ids, token_ids)
        return merged, *self.continuous_token_builder.align_response_metadata(merged, *args, **kw)
