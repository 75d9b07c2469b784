"""IPO (arXiv 2310.12036): DPO's log-ratios, regressed to a fixed gap."""

from dataclasses import replace
from functools import partial

from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms import dpo
from quartet_coordinator.algorithms.base import Algorithm

IPO = Algorithm(
    "ipo",
    None,
    dpo.DEFAULTS,
    method=replace(
        dpo.METHOD,
        pose=partial(dpo.pose, kind=pb.PREFERENCE_IPO),
        settings=("beta", "nll_coef", "per_token"),
    ),
)
