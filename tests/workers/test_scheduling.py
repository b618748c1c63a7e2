"""Who gets a worker next, and when the sender of a large message has to wait."""

import asyncio

from gateway.workers import in_flight
from gateway.workers.in_flight import TENANT_BYTES, USER_BYTES, BytesInFlight, Owner
from gateway.workers.turns import Turns

ALICE, BOB, STRANGER = Owner("acme", "alice"), Owner("acme", "bob"), Owner("globex", "alice")


async def order_of(jobs, places):
    turns, started = Turns(places), []

    async def job(owner):
        await turns.take(*owner)
        started.append(owner)
        await asyncio.sleep(0)
        turns.give_back(*owner)

    await asyncio.gather(*map(job, jobs))
    return started


async def test_a_long_queue_of_one_user_holds_up_nobody_else():
    started = await order_of([ALICE] * 20 + [BOB, STRANGER], places=2)
    assert set(started[:3]) == {ALICE, BOB, STRANGER}


async def test_a_tenant_gets_no_more_turns_for_having_more_users():
    crowd = [Owner("acme", f"user{number}") for number in range(20)]
    started = await order_of(crowd + [STRANGER] * 3, places=2)
    assert started[:9].count(STRANGER) == 3


async def test_a_cancelled_job_gives_up_its_place():
    turns = Turns(2)
    await turns.take(*ALICE)
    early, late = asyncio.create_task(turns.take(*ALICE)), asyncio.create_task(turns.take(*ALICE))
    await asyncio.sleep(0)
    early.cancel()
    turns.give_back(*ALICE)
    late.cancel()  # Its turn has just come.
    await asyncio.wait([early, late])
    await asyncio.wait_for(turns.take(*ALICE), 5)


async def test_a_user_past_the_bound_waits_and_others_do_not():
    bytes_in_flight = BytesInFlight()
    first = await bytes_in_flight.reserve(ALICE, USER_BYTES)
    second = bytes_in_flight.reserve(ALICE)
    assert not second.done()
    assert bytes_in_flight.reserve(BOB).done()
    first.release()
    await asyncio.sleep(0)
    assert second.done()


async def test_a_tenants_users_share_a_bound_and_a_dropped_message_frees_its_room():
    bytes_in_flight = BytesInFlight()
    reservation = await bytes_in_flight.reserve(ALICE, TENANT_BYTES)
    waiting = bytes_in_flight.reserve(BOB)
    assert not waiting.done()
    assert bytes_in_flight.reserve(STRANGER).done()
    del reservation
    await asyncio.sleep(0)
    assert waiting.done()


async def test_a_sender_that_stops_in_mid_message_only_slows_the_others(monkeypatch):
    monkeypatch.setattr(in_flight, "STALL_SECONDS", 0.01)
    bytes_in_flight = BytesInFlight()
    held = [await bytes_in_flight.reserve(ALICE, USER_BYTES)]
    second, third = bytes_in_flight.reserve(ALICE), bytes_in_flight.reserve(ALICE)
    held.append(await asyncio.wait_for(second, 5))
    await asyncio.wait_for(third, 5)
