"""`quartet doctor`: this machine, and the links to a config's services."""

from collections.abc import Sequence

from quartet.gpus import visible_gpus
from quartet_coordinator.cli.checklist import Checklist
from quartet_coordinator.cli.doctor import machine
from quartet_coordinator.cli.doctor.links import check_links
from quartet_coordinator.cli.doctor.self_test import self_test
from quartet_coordinator.settings.schema import Config


async def doctor(configs: Sequence[Config], *, with_self_test: bool | None) -> None:
    card = Checklist()
    await card.check("versions", machine.packages())
    await card.check("GPUs", machine.gpus())
    await card.check("shared memory", machine.shared_memory())
    if await card.check("credentials", machine.credentials()):
        for config in configs:
            await check_links(card, config)
    if bool(visible_gpus()) and not configs if with_self_test is None else with_self_test:
        await card.check("self-test", self_test())
    card.conclude()
