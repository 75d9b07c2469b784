"""The algorithms: one file each, found through this table."""

import difflib

from quartet.errors import InputError
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.rl.dapo import DAPO
from quartet_coordinator.algorithms.rl.dr_grpo import DR_GRPO
from quartet_coordinator.algorithms.rl.grpo import GRPO
from quartet_coordinator.algorithms.rl.gspo import GSPO
from quartet_coordinator.algorithms.rl.on_policy_distill import ON_POLICY_DISTILL
from quartet_coordinator.algorithms.rl.ppo import PPO
from quartet_coordinator.algorithms.rl.reinforce_pp import REINFORCE_PP
from quartet_coordinator.algorithms.rl.reinforce_pp_baseline import REINFORCE_PP_BASELINE
from quartet_coordinator.algorithms.rl.rloo import RLOO
from quartet_coordinator.algorithms.supervised.conditional_sft import CONDITIONAL_SFT
from quartet_coordinator.algorithms.supervised.distill import DISTILL
from quartet_coordinator.algorithms.supervised.dpo import DPO
from quartet_coordinator.algorithms.supervised.ipo import IPO
from quartet_coordinator.algorithms.supervised.iterative_dpo import ITERATIVE_DPO
from quartet_coordinator.algorithms.supervised.kto import KTO
from quartet_coordinator.algorithms.supervised.orpo import ORPO
from quartet_coordinator.algorithms.supervised.process_reward_model import PROCESS_REWARD_MODEL
from quartet_coordinator.algorithms.supervised.rejection_sampling import REJECTION_SAMPLING
from quartet_coordinator.algorithms.supervised.reward_model import REWARD_MODEL
from quartet_coordinator.algorithms.supervised.sft import SFT

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        GRPO,
        DR_GRPO,
        DAPO,
        GSPO,
        RLOO,
        REINFORCE_PP,
        REINFORCE_PP_BASELINE,
        PPO,
        ON_POLICY_DISTILL,
        SFT,
        REWARD_MODEL,
        PROCESS_REWARD_MODEL,
        DPO,
        IPO,
        KTO,
        ORPO,
        DISTILL,
        REJECTION_SAMPLING,
        ITERATIVE_DPO,
        CONDITIONAL_SFT,
    )
}


def find_algorithm(name: object) -> Algorithm:
    if isinstance(name, str) and name in ALGORITHMS:
        return ALGORITHMS[name]
    close = difflib.get_close_matches(str(name).lower(), ALGORITHMS, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(ALGORITHMS)}"
    raise InputError(f"algorithm: there is no {name!r}; {hint}")
