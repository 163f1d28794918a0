"""Many jobs with lists, under the modelled grid manager."""

import pytest

from tests.simulation.manager import Knobs
from tests.simulation.stories import running, story, submit
from tests.simulation.troubles import TYPES


@pytest.mark.parametrize("batching", [False, True])
def test_200_jobs_whose_first_two_types_are_sold_out_take_230_launches_at_most(batching):
    @story(batch_launches=batching)
    async def tell(world):
        world.knobs = Knobs(pending=50)
        world.habits.sold_out = {(name, None) for name in TYPES[:2]}
        world.habits.binds_refused = True
        await running(*(submit(world, f"job{n}", type=", ".join(TYPES)) for n in range(200)))
        assert [machine.wishes.type for machine in world.cloud.alive()] == [TYPES[2]] * 200
        assert world.network.calls["RunInstances"] <= 230

    tell()
