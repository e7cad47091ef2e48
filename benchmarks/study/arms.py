"""The arms, as the flags that a user would give, and the studies that compare them."""

from dataclasses import dataclass

from benchmarks.study.cipher import CIPHER
from benchmarks.study.maze import MAZE
from benchmarks.study.multiplication import MULTIPLICATION
from benchmarks.study.puzzles import PUZZLES
from benchmarks.study.replay import Replay
from benchmarks.study.sums import SUMS
from benchmarks.study.task import Task

GOAL = 97.0  # pass@1


@dataclass(frozen=True)
class Arm:
    recipe: str  # empty for a command of the user's own
    prompts: int = 32
    n: int = 8
    flags: tuple[str, ...] = ()
    supervised_passes: int = 0  # over the pool's traces, before RL
    rate_factor: int | None = None  # of the rate that was tuned for GRPO. None: it tunes its own
    replay: Replay | None = None

    @property
    def has_experts(self):
        return self.recipe.endswith("_plus") or "brorl.expert.key=target" in self.flags

    @property
    def reads_traces(self):
        return self.has_experts or self.supervised_passes > 0

    def overrides(self, task):
        prompts = int(self.prompts * task.batch_scale)
        return (
            f"+recipe=[{self.recipe},cpu]" if self.recipe else "+recipe=cpu",
            *self.flags,
            f"data.train_batch_size={prompts}",
            f"actor_rollout_ref.rollout.n={self.n}",
            f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts // task.mini_batches}",
        )


_GRPO = ("algorithm.adv_estimator=grpo", "actor_rollout_ref.actor.use_kl_loss=true")  # the rest are verl's defaults


def _candidate(rate_factor, budget=0.25, train_rows=2, replay=None):
    flags = (*_GRPO, "+method=adaptive", f"brorl.grow.budget={budget}", f"brorl.grow.train_rows={train_rows}")
    return Arm("", n=5, flags=flags, rate_factor=rate_factor, replay=replay)


CONTROLS = CONTROL, _ = "my_grpo", "my_grpo_small"
CANDIDATES = {
    "budget_1": _candidate(1, budget=1, train_rows=4),
    "four_rows_x2": _candidate(2, train_rows=4),
    **{f"lean_x{factor}": _candidate(factor) for factor in (1, 2, 3)},
    **{f"replay_x{factor}": _candidate(factor, replay=Replay(uses=4)) for factor in (1, 2, 3)},
    "replay_rare_x2": _candidate(2, replay=Replay(uses=4, highest_pass_rate=0.25)),
}
ARMS = {
    "my_grpo": Arm("plugin", n=5, flags=_GRPO),
    "my_grpo_small": Arm("plugin", prompts=8, n=5, flags=_GRPO),
    **CANDIDATES,
    "my_adaptive": Arm("", n=5, flags=(*_GRPO, "+method=adaptive")),  # with the defaults that are shipped
    "grpo": Arm("grpo"),
    "prorl": Arm("prorl"),
    "brorl": Arm("brorl", prompts=8, n=128),
    "maxrl": Arm("adaptive", flags=("brorl.grow.max_n=null", "brorl.grow.train_rows=null")),
    "no_growth": Arm("adaptive", flags=("brorl.grow.max_n=null",)),
    "adaptive": Arm("adaptive"),
    "rl_plus": Arm("rl_plus"),
    "brorl_plus": Arm("brorl_plus", prompts=8, n=128),
    "sft_grpo": Arm("grpo", supervised_passes=8),
    "adaptive_experts": Arm("adaptive", flags=("brorl.expert.key=target",)),
    "adaptive_mis": Arm("adaptive", flags=("brorl.expert.key=target", "brorl.expert.ratio=mis")),
    "adaptive_prefixes": Arm("adaptive", flags=("brorl.expert.key=target", "brorl.expert.use=prefix")),
    "more_growth": Arm("adaptive", flags=("brorl.grow.budget=1",)),
    "skipping": Arm("adaptive", flags=("brorl.revisit.solved=0.5", "brorl.revisit.unsolved=0.5")),
    "own": Arm("adaptive", flags=("brorl.expert.own=true",)),
    "grpo_32x128": Arm("grpo", n=128),
    "grpo_512x8": Arm("grpo", prompts=512),
    "brorl_32x128": Arm("brorl", n=128),
    "prorl_half": Arm("prorl", flags=("brorl.train_fraction=0.5",)),
}
_VARIANTS = ("no_growth", "adaptive", "more_growth", "skipping", "own")
_ON_BOTH_OF_OURS = (
    "grpo",
    "prorl",
    "brorl",
    "maxrl",
    *_VARIANTS,
    "rl_plus",
    "brorl_plus",
    "sft_grpo",
    "adaptive_experts",
    "adaptive_mis",
)
_WITH_TRACES = ("rl_plus", "sft_grpo", "adaptive_experts", "adaptive_mis", "adaptive_prefixes")


@dataclass(frozen=True)
class Study:
    task: Task
    arms: tuple[str, ...]
    rates: tuple[float, ...]
    budget: int  # rollouts plus rows trained on
    scored_every: int
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    tuning_seeds: tuple[int, ...] = (101, 102)
    from_stalled: bool = False  # the arms continue a run that has stopped improving


def _one_flag(task, rates, budget, scored_every, seeds, tuning_seeds, controls=CONTROLS):
    reported, tuning = tuple(range(1, seeds + 1)), tuple(range(101, 101 + tuning_seeds))
    return Study(task, (*controls, *CANDIDATES), rates, budget, scored_every, reported, tuning)


# A GRPO command and the one flag, as PLAN.md lays out.
ONE_FLAG = {
    "flag_cipher": _one_flag(CIPHER, (3e-4, 1e-3, 3e-3), 60_000, 10_000, seeds=10, tuning_seeds=4),
    "flag_multiplication": _one_flag(MULTIPLICATION, (1e-5, 3e-5, 1e-4), 32_000, 8_000, seeds=5, tuning_seeds=4),
    "flag_maze": _one_flag(MAZE, (3e-5, 1e-4, 3e-4), 360_000, 40_000, seeds=10, tuning_seeds=2),
    "flag_sums": _one_flag(SUMS, (3e-6, 1e-5, 3e-5), 10_000, 2_500, seeds=3, tuning_seeds=2),
    "flag_puzzles": _one_flag(PUZZLES, (3e-6, 1e-5, 3e-5), 8_000, 4_000, seeds=3, tuning_seeds=1, controls=[CONTROL]),
}
# The others compare the recipes, each at its own best rate.
STUDIES = ONE_FLAG | {
    "cipher": Study(CIPHER, _ON_BOTH_OF_OURS, (3e-4, 1e-3, 3e-3), 200_000, 5_000),
    "multiplication": Study(
        MULTIPLICATION, (*_ON_BOTH_OF_OURS, "adaptive_prefixes"), (3e-5, 1e-4, 3e-4), 48_000, 12_000
    ),
    "stalled": Study(
        CIPHER,
        ("grpo", "grpo_32x128", "grpo_512x8", "brorl_32x128", "adaptive"),
        (3e-4, 1e-3, 3e-3),
        200_000,
        5_000,
        from_stalled=True,
    ),
    "maze": Study(
        MAZE,
        ("grpo", "prorl", "brorl", *_VARIANTS, *_WITH_TRACES),
        (3e-5, 1e-4, 3e-4),
        350_000,
        35_000,
        tuning_seeds=(101,),
    ),
}
