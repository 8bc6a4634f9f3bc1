"""A decision in a large fleet looks at few endpoints, and still finds the right one."""

from collections import Counter
from dataclasses import replace

import pytest
from msgspec import structs

from backends.sim.fleet import GPU
from benchmarks.routing.fairness import AMPLE_GROQ, team_traffic
from router.policy import tuning
from router.policy.types import Constraints
from tests.support.policy import HOSTED, OWNED, Desk, changed, simulate, verdicts


def engines(count, **fields):
    return [replace(OWNED, name=f"gpu#{n}", identity=f"{n}", **fields) for n in range(count)]


def test_a_decision_keeps_few_candidates_and_spreads_the_load():
    desk = Desk(*engines(500), HOSTED)
    decisions = [desk.route() for _ in range(1000)]
    assert max(len(it.candidates) for it in decisions) < 12
    assert all("groq" in verdicts(it) for it in decisions)
    assert max(Counter(it.chosen.endpoint for it in decisions).values()) <= 3


def test_a_preview_shows_every_endpoint():
    assert len(Desk(*engines(100)).preview().candidates) == 100


def test_a_conversation_stays_on_its_endpoint():
    desk, endpoints = Desk(*engines(500)), set()
    for turn in range(8):
        blocks = range(1, 10 + turn)
        decision = desk.route(tokens=512 * len(blocks), prefix_blocks=blocks, has_history=turn > 0)
        desk.answer(decision, tokens=10)
        endpoints.add(decision.chosen.endpoint)
    assert len(endpoints) == 1


@pytest.mark.parametrize("why", ["drained", "no adapter", "too short"])
def test_the_one_endpoint_that_can_serve_is_found(why):
    *others, able = engines(300, context_tokens=4000)
    desk = Desk(*others, replace(able, context_tokens=9000) if why == "too short" else able)
    for spec in others:
        desk.health[spec.name].draining = why == "drained"
    ruled_out = {it.name: "lacks it" for it in others if why == "no adapter"}
    tokens = 5000 if why == "too short" else 20
    for _ in range(5):
        decision = desk.route(tokens=tokens, ruled_out_endpoints=ruled_out)
        assert decision.chosen.endpoint == able.name
        desk.answer(decision, tokens=2)


def test_a_fleet_that_is_all_out_of_rotation_is_unavailable():
    desk = Desk(*engines(100))
    for health in desk.health.values():
        health.draining = True
    refusal = desk.route()
    assert (refusal.action, len(refusal.candidates)) == ("unavailable", 100)


def test_a_backend_that_the_caller_prefers_is_found_among_many_alike():
    desk = Desk(*(replace(spec, backend=spec.name) for spec in engines(100)))
    assert desk.route(constraints=Constraints(order=["gpu#77"])).chosen.backend == "gpu#77"


def test_every_slot_is_used_and_those_that_wait_get_the_next_in_order():
    desk = Desk(*engines(100, max_in_flight=1))
    running = [desk.route() for _ in range(100)]
    assert {it.action for it in running} == {"send"}
    waiting = []
    for _ in range(20):
        desk.now += 0.001
        waiting.append(desk.route().request)
    for ended, request in zip(running, waiting, strict=False):
        desk.answer(ended, tokens=1)
        (decision,) = desk.wait(0)
        assert (decision.request, decision.chosen.endpoint) == (request, ended.chosen.endpoint)


def test_a_long_prompt_waits_for_the_one_long_endpoint_and_holds_up_no_short_one():
    *short, long = engines(20, context_tokens=4000, max_in_flight=1)
    desk = Desk(*short, replace(long, context_tokens=9000))
    assert desk.route(tokens=5000).chosen.endpoint == long.name
    running = []
    for _ in short:
        assert desk.route(tokens=5000).action == "hold"
        running.append(desk.route())
    desk.now += 0.001
    waiting = desk.route().request
    desk.answer(running[0], tokens=1)
    assert [it.request for it in desk.wait(0)] == [waiting]


def test_an_answer_on_another_backend_does_not_make_a_queue_due():
    desk = Desk(replace(OWNED, max_in_flight=1), HOSTED)

    def route(backend):
        return desk.policy.route(structs.replace(desk.request(), backends=[backend]), desk.now)

    route("gpu")
    assert route("gpu").action == "hold"
    desk.answer(route("groq"), tokens=1)
    assert desk.policy.next_poll_at() > desk.now


def test_a_shortlist_routes_about_as_well_as_scoring_every_endpoint(monkeypatch):
    small = changed(GPU, max_sequences=4)
    workload = team_traffic("", 55, "interactive", 0, 30, gpu=small)
    fleet = replace(small, replicas=60), AMPLE_GROQ
    sampled = simulate(workload, fleet)
    monkeypatch.setattr(tuning, "MAX_ALIKE_ENDPOINTS", 100)
    whole = simulate(workload, fleet)
    assert sampled.met_share > whole.met_share - 0.01
    assert sampled.backend_shares["gpu"] > whole.backend_shares["gpu"] - 0.02
