"""IPO (arXiv 2310.12036): DPO's log-ratios, regressed to a fixed gap."""

from dataclasses import replace
from functools import partial

from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.supervised import dpo

IPO = Algorithm(
    "ipo",
    None,
    dpo.DEFAULTS,
    objective=replace(
        dpo.OBJECTIVE,
        build_loss=partial(dpo.build_loss, kind=pb.PREFERENCE_IPO),
        settings=("beta", "nll_coef", "per_token"),
    ),
)
