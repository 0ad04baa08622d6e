"""The fleet's rules on one event loop, with models that take room and compute nothing."""

import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from lucebox.errors import CheckpointError, RequestError
from lucebox.inventory.inventory import Entry
from lucebox.loader.plan import TooBigError
from lucebox.loader.sharing import Conversion, MemoryUse, Sharing, UnconvertedError
from lucebox.runtime.stats import NO_STATS
from lucebox.server.fleet import Fleet, Lease, loading, room
from lucebox.server.fleet import fleet as fleet_module

CAPACITY = 10
SIZES = {"default": 4, "a": 3, "b": 3, "c": 3, "large": 8, "huge": 11}
PATIENCE_SECONDS = 60  # Only a deadlock takes so long.


class FakeModel:
    def __init__(self, world, name):
        self.name = name
        self.model = SimpleNamespace(
            tokenizer=world,
            context=100,
            checkpoint=SimpleNamespace(path=name),
            plan=SimpleNamespace(device="cpu"),
        )
        self.memory_use = MemoryUse(Counter(cpu=SIZES[name]), Counter(), Counter())
        self.stats = NO_STATS
        self.stopped = Future()
        self.users = 0
        self._world = world
        world.open.append(self)

    @property
    def is_alive(self):
        return not self.stopped.done()

    def close(self):
        if self.users:
            self._world.faults.append(f"{self.name} was closed in use")
        self._world.at(f"close {self.name}")
        self._world.open.remove(self)


class World:
    """`hooks` are called in the fleet's threads, at events such as "load a"."""

    def __init__(self, patch, max_models=None, keep_alive=None):
        self.open = []
        self.events = []
        self.faults = []
        self.hooks = {}
        self.unconverted = set()
        self._max_models = max_models or len(SIZES)
        entries = {
            name: Entry(name, name, SimpleNamespace(model=name, keep_alive=keep_alive))
            for name in SIZES
        }
        inventory = SimpleNamespace(default=entries["default"], find=entries.get)
        patch.setattr(fleet_module, "Inventory", lambda *_: inventory)
        patch.setattr(loading, "load_served", self._load)
        patch.setattr(room, "settle_heap", lambda _: None)
        self.fleet = Fleet(SimpleNamespace(max_models=max_models), FakeModel(self, "default"))

    @property
    def loaded(self):
        return {holder.name for holder in self.fleet.loaded}

    def at(self, event):
        self.events.append(event)
        self.hooks.get(event, list)()

    def gate(self, event):
        """Holds the thread that comes to this event, until the result is set."""
        opened = threading.Event()
        self.hooks[event] = lambda: opened.wait(PATIENCE_SECONDS)
        return opened

    async def hold(self, name, keep_alive=None):
        """Returns a function that ends the request."""
        lease = Lease(self.fleet)
        try:
            if not lease.try_take(name, None, keep_alive):
                await lease.wait()
        except BaseException:
            lease.__exit__()
            raise
        model = lease.model
        assert model.name == name and model in self.open
        model.users += 1

        def end():
            model.users -= 1
            lease.__exit__()

        return end

    async def use(self, *names, keep_alive=None):
        for name in names:
            (await self.hold(name, keep_alive))()

    async def blocked(self, name):
        """Returns the task of a request, once its load is waiting for a busy model."""
        request = asyncio.create_task(self.hold(name))
        await until(lambda: self.fleet.find(name).progress.stage == "waiting")
        return request

    async def rest(self):
        """Waits until the fleet has nothing left to do."""
        await until(
            lambda: (
                not self.fleet._tasks
                and not self.fleet._room._departures
                and all(each.users or each.seconds_left > 1 for each in self.fleet.loaded)
            )
        )

    def _load(self, settings, sharing):
        name = settings.model
        sharing = sharing or Sharing(100)
        free = CAPACITY - self._used()

        def plan_with(extra):
            if free + extra["cpu"] < SIZES[name]:
                raise TooBigError("it is too big")
            return True

        sharing.plan(plan_with, lambda *_: True)
        if name in self.unconverted and Path(name) not in sharing.converted:
            raise UnconvertedError(Conversion(Path(name), lambda: self.at(f"convert {name}")))
        self.at(f"load {name}")
        if self._used() + SIZES[name] > CAPACITY or len(self.open) >= self._max_models:
            self.faults.append(f"{name} was loaded without room")
        if name in [model.name for model in list(self.open)]:
            self.faults.append(f"{name} was loaded twice")
        return FakeModel(self, name)

    def _used(self):
        return sum(SIZES[model.name] for model in list(self.open))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def fail(error):
    def hook():
        raise error

    return hook


@pytest.fixture
def play(monkeypatch):
    """As a decorator, this runs a scene in a new world, and checks that it leaves nothing open."""

    async def run(scene, options):
        world = World(monkeypatch, **options)
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: world.faults.append(context))
        await asyncio.wait_for(scene(world), PATIENCE_SECONDS)
        for holder in world.fleet.holders:
            assert not (holder.users or holder.waiters)
        await world.fleet.close()
        assert not world.open and not world.faults

    return lambda **options: lambda scene: asyncio.run(run(scene, options))


def test_the_longest_idle_goes_first_and_no_more_than_needed(play):
    @play()
    async def scene(world):
        await world.use("a", "b", "a", "c")
        assert world.loaded == {"default", "a", "c"}


def test_an_idle_default_goes_before_a_busy_model(play):
    @play()
    async def scene(world):
        ends = [await world.hold("a"), await world.hold("b")]
        await world.use("c")
        assert world.loaded == {"a", "b", "c"}
        for end in ends:
            end()


@pytest.mark.parametrize("max_models", [None, 1])
def test_nothing_gives_way_to_a_model_that_could_not_fit_alone(play, max_models):
    @play(max_models=max_models)
    async def scene(world):
        with pytest.raises(RequestError, match="huge cannot be loaded: it is too big"):
            await world.use("huge", keep_alive=0)
        await world.rest()
        assert not world.events and world.fleet.find("huge").asked_keep_alive is None


def test_a_busy_model_stays_and_its_new_requests_queue(play):
    @play()
    async def scene(world):
        end = await world.hold("default")
        large = await world.blocked("large")
        later = asyncio.create_task(world.use("default"))
        await until(lambda: world.fleet.default.waiters)
        assert not world.events and world.fleet.stats.waiting == 2
        end()
        (await large)()
        await later
        assert world.events == ["close default", "load large", "close large", "load default"]


def test_a_client_that_leaves_lifts_the_queue(play):
    @play()
    async def scene(world):
        end = await world.hold("default")
        large = await world.blocked("large")
        later = asyncio.create_task(world.use("default"))
        await until(lambda: world.fleet.default.waiters)
        large.cancel()
        await later
        end()
        await world.rest()
        assert not world.events


@pytest.mark.parametrize("max_models", [None, 1])
def test_the_default_returns_once_what_displaced_it_has_gone(play, max_models):
    @play(max_models=max_models)
    async def scene(world):
        await world.use("large")
        await world.rest()
        assert world.loaded == {"large"}
        await world.use("large", keep_alive=0)
        await world.rest()
        assert world.loaded == {"default"}


def test_the_default_returns_after_a_load_that_fails_late(play):
    @play()
    async def scene(world):
        world.hooks["load large"] = fail(CheckpointError("a shard is cut short"))
        outcomes = await asyncio.gather(*map(world.use, ["large"] * 2), return_exceptions=True)
        assert [error.code for error in outcomes] == ["model_load_failed"] * 2
        assert outcomes[0] is not outcomes[1]
        await world.rest()
        assert world.events == ["close default", "load large", "load default"]
        world.hooks.clear()
        await world.use("large")


def test_a_default_that_was_unloaded_on_request_stays_away(play):
    @play()
    async def scene(world):
        await world.use("large")
        await world.fleet.unload(world.fleet.default)
        await world.fleet.unload(world.fleet.find("large"))
        assert not world.open
        await world.rest()
        assert not world.open
        await world.use("default")
        await world.rest()
        assert world.loaded == {"default"}


def test_a_keep_alive_lasts_until_another_is_named_or_the_model_goes(play):
    @play()
    async def scene(world):
        holder = world.fleet.find("a")
        await world.use("a", keep_alive=-1)
        await world.use("a")
        assert holder.expiry is None
        end = await world.hold("a")
        await world.fleet.unload(holder)
        assert "a" in world.loaded
        end()
        await world.rest()
        assert "a" not in world.loaded
        await world.use("a")
        assert holder.keep_alive == 300


def test_the_setting_also_unloads_the_default(play):
    @play(keep_alive=0.001)
    async def scene(world):
        await world.use("a")
        await world.rest()
        assert not world.open


def test_one_model_needs_no_timer_and_no_task(play):
    @play()
    async def scene(world):
        with Lease(world.fleet) as lease:
            assert lease.try_take("an unknown name", None)
        assert not world.fleet.default.expiry and not world.fleet._tasks


def test_a_crashed_model_is_loaded_again_once_its_requests_have_ended(play):
    @play()
    async def scene(world):
        end = await world.hold("a")
        world.fleet.find("a").model.stopped.set_exception(RuntimeError("a fault"))
        later = asyncio.create_task(world.use("a"))
        await until(lambda: world.fleet.find("a").waiters)
        end()
        await later
        assert world.events == ["load a", "close a", "load a"]
        assert not world.fleet.default_crashed.is_set()
        world.fleet.default.model.stopped.set_exception(RuntimeError("a fault"))
        await world.fleet.default_crashed.wait()


def test_a_bug_in_a_load_leaves_no_request_hanging(play, monkeypatch):
    @play()
    async def scene(world):
        with monkeypatch.context() as patch:
            patch.setattr(room, "Sharing", None)
            with pytest.raises(RequestError, match="see the server's log"):
                await world.use("a")
        await world.use("a")


def test_a_thread_that_outlives_its_request_takes_no_lease(play):
    @play()
    async def scene(world):
        with Lease(world.fleet) as lease:
            pass
        assert not lease.try_take("default", None)


def test_a_slow_load_holds_up_no_unload(play):
    @play()
    async def scene(world):
        await world.use("a")
        gate = world.gate("load b")
        request = asyncio.create_task(world.use("b"))
        await until(lambda: "load b" in world.events)
        await world.fleet.unload(world.fleet.find("a"))
        assert world.events[-1] == "close a" and not request.done()
        gate.set()
        await request


def test_a_conversion_holds_up_no_load_and_no_request(play):
    @play()
    async def scene(world):
        world.unconverted.add("large")
        gate = world.gate("convert large")
        end = await world.hold("default")
        large = await world.blocked("large")
        end()
        await until(lambda: "convert large" in world.events)
        await world.use("a", "default", "default")
        gate.set()
        (await large)()


def test_a_load_waits_for_the_memory_of_a_model_that_is_closing(play):
    @play()
    async def scene(world):
        await world.use("a", "b")
        gate = world.gate("close a")
        unloading = asyncio.create_task(world.fleet.unload(world.fleet.find("a")))
        await until(lambda: "close a" in world.events)
        request = asyncio.create_task(world.use("c"))
        await until(lambda: world.fleet.find("c").waiters)
        gate.set()
        await asyncio.gather(unloading, request)
        assert world.loaded == {"default", "b", "c"}


@pytest.mark.parametrize("event", ["close default", "convert large", "load large"])
def test_closing_refuses_the_waiters_in_every_state(play, event):
    @play()
    async def scene(world):
        world.unconverted.add("large")
        gate = world.gate(event)
        request = asyncio.create_task(world.use("large"))
        await until(lambda: event in world.events)
        world.fleet.start_closing()
        for refused in (request, world.use("a")):
            with pytest.raises(RequestError, match="stopping"):
                await refused
        gate.set()
        await until(lambda: not world.fleet._tasks)


@pytest.mark.parametrize("max_models", [None, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_leaves_all_in_order(play, seed, max_models):
    rng = random.Random(seed)

    def sometimes_fail():
        if rng.random() < 0.2:
            raise CheckpointError("it is damaged")

    async def pause():
        for _ in range(rng.choice([0, 1, 5, 50])):
            await asyncio.sleep(0)

    async def request(world, name):
        with suppress(RequestError):
            end = await world.hold(name, rng.choice([None, None, None, 0, 0.001, -1]))
            try:
                model = world.fleet.find(name).model
                if name != "default" and model.is_alive and rng.random() < 0.1:
                    model.stopped.set_exception(RuntimeError("a fault"))
                await pause()
            finally:
                end()

    async def client(world):
        for _ in range(25):
            name = rng.choice(list(SIZES))
            if rng.random() < 0.1:
                await world.fleet.unload(world.fleet.find(name))
                continue
            task = asyncio.create_task(request(world, name))
            if rng.random() < 0.25:
                await pause()
                task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    @play(max_models=max_models)
    async def scene(world):
        world.unconverted.add("c")
        world.hooks |= {"load b": sometimes_fail, "load default": sometimes_fail}
        await asyncio.gather(*(client(world) for _ in range(8)))
        await world.rest()
        assert {model.name for model in world.open} == world.loaded
        for holder in world.fleet.holders:
            assert not (holder.tracker or holder.awaited_by or holder.in_the_way)
        assert world.events.count("load a") > 1
