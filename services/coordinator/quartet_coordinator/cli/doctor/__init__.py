"""`quartet doctor`: this machine, and the links to a config's services."""

from collections.abc import Sequence

from quartet.gpus import visible_gpus
from quartet_coordinator.cli.checklist import Checklist
from quartet_coordinator.cli.doctor import machine
from quartet_coordinator.cli.doctor.links import check_links
from quartet_coordinator.cli.doctor.self_test import self_test
from quartet_coordinator.cli.input_models import with_temporary_models
from quartet_coordinator.settings.schema import Config


async def doctor(configs: Sequence[Config], *, with_self_test: bool | None) -> None:
    checklist = Checklist()
    await checklist.check("versions", machine.packages())
    await checklist.check("GPUs", machine.gpus())
    await checklist.check("shared memory", machine.shared_memory())
    if await checklist.check("credentials", machine.credentials()):
        for config in configs:
            with with_temporary_models(config) as resolved:
                await check_links(checklist, resolved)
    if with_self_test or (with_self_test is None and not configs and visible_gpus()):
        await checklist.check("self-test", self_test())
    checklist.conclude()
