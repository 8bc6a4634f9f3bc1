"""Single decisions, with the test as the backends."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.errors import Busy
from backends.types import Bucket, EngineLoad, Quota
from router.policy.budget import BUILT_IN_CLASSES, Budget
from router.policy.queue import Queue
from router.policy.types import Constraints
from tests.support.policy import HOSTED, LOOSE, METERED, OWNED, TIGHT, Desk, verdicts

STANDARD = BUILT_IN_CLASSES["standard"]
TWINS = [replace(OWNED, name=name, identity=name) for name in ("a", "b")]
ONE_AT_A_TIME = replace(OWNED, max_in_flight=1)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("budget", "backend", "reason"), [(LOOSE, "gpu", "cheapest"), (TIGHT, "groq", "spill")]
)
def test_from_cold_the_budget_picks_the_backend(budget, backend, reason, streamed):
    decision = Desk().route(budget, streamed=streamed)
    assert (decision.chosen.backend, decision.reason) == (backend, reason)


def test_every_candidate_has_a_verdict_a_time_and_a_price():
    assert verdicts(Desk().route(TIGHT)) == {"groq": "chosen", "gpu": "too_slow", "tpu": "too_slow"}
    decision = Desk().route(LOOSE)
    assert verdicts(decision) == {"gpu": "chosen", "tpu": "dearer", "groq": "dearer"}
    assert all(0 < it.ttft_s < it.latency_s for it in decision.candidates)
    assert [it.cost_usd > 0 for it in decision.candidates] == [False, True, True]


def test_a_preview_agrees_with_the_decision_and_adds_no_load():
    desk = Desk(ONE_AT_A_TIME, HOSTED)
    previews = [desk.preview() for _ in range(3)]
    assert [(it.chosen, it.flight) for it in previews] == [(desk.route().chosen, None)] * 3


@pytest.mark.parametrize(
    ("on_miss", "action", "reason"),
    [("reject", "unreachable", "unreachable"), ("best_effort", "send", "best_chance")],
)
def test_an_impossible_budget(on_miss, action, reason):
    decision = Desk().route(Budget("custom", latency_s=0.01, on_miss=on_miss))
    assert (decision.action, decision.reason) == (action, reason)


def test_max_cost_rules_out_a_backend_by_its_worst_case():
    decision = Desk().route(replace(TIGHT, max_cost_usd=0.0003))
    assert verdicts(decision)["groq"] == "over_max_cost"
    assert decision.flight.worst_cost_usd <= 0.0003


def test_max_cost_counts_what_failed_attempts_spent():
    budget = replace(TIGHT, max_cost_usd=0.0005)
    assert Desk().route(budget).chosen.backend == "groq"
    assert verdicts(Desk().route(budget, spent_usd=0.0003))["groq"] == "over_max_cost"


def test_a_request_that_may_cost_nothing_waits_for_owned_hardware_past_its_budget():
    desk = Desk(ONE_AT_A_TIME, HOSTED, hedge_share=0)
    first = desk.route()
    assert desk.route(replace(TIGHT, max_cost_usd=0)).action == "hold"
    assert desk.wait(100) == []
    desk.answer(first)
    assert [it.chosen.backend for it in desk.wait(1)] == ["gpu"]


def test_a_long_prompt_skips_a_small_context():
    decision = Desk(replace(OWNED, context_tokens=2048), HOSTED).route(tokens=3000)
    assert verdicts(decision) == {"groq": "chosen", "gpu": "too_long"}


def test_being_out_of_rotation_differs_from_being_unable():
    desk = Desk(OWNED)
    assert desk.route(ruled_out={"gpu": "no tools"}).action == "unservable"
    desk.health["gpu"].failed(Busy("is full", retry_after_s=5), desk.now, desk.now)
    assert desk.route().action == "unavailable"
    desk.now += 5
    assert desk.route().action == "send"


@pytest.mark.parametrize(
    ("wish", "backend"),
    [({"order": ["tpu"]}, "tpu"), ({"sort": "latency"}, "groq"), ({"sort": "throughput"}, "groq")],
)
def test_the_callers_ranking_beats_price(wish, backend):
    decision = Desk().route(**wish)
    assert (decision.chosen.backend, decision.reason) == (backend, "preferred")


def test_a_burst_is_shared_among_replicas():
    desk = Desk(*TWINS)
    assert Counter(desk.route().chosen.endpoint for _ in range(10)) == {"a": 5, "b": 5}


def test_load_that_only_the_gauges_show_is_avoided():
    desk = Desk(*TWINS)
    for _ in range(3):
        desk.policy.observe_load("a", EngineLoad(running=12, waiting=0), desk.now)
    assert {desk.route().chosen.endpoint for _ in range(5)} == {"b"}


@pytest.mark.parametrize(("prefix_cache", "endpoints"), [(True, 1), (False, 2)])
def test_a_prompt_returns_to_the_replica_that_has_its_prefix(prefix_cache, endpoints):
    desk, used = Desk(*TWINS, prefix_cache=prefix_cache), set()
    for turn in range(4):
        decision = desk.route(tokens=8192, prefix_blocks=range(16))
        desk.answer(decision, cached=8000 if turn else 0)
        used.add(decision.chosen.endpoint)
    assert len(used) == endpoints


def test_a_long_prefill_is_kept_off_a_fragile_stream():
    desk = Desk(OWNED, HOSTED, hold=False)
    assert desk.preview(tokens=20_000).chosen.backend == "gpu"
    voice = desk.route(BUILT_IN_CLASSES["voice"], max_tokens=20)
    desk.now += 0.04
    desk.policy.advance(voice.flight, 1, desk.now)
    assert verdicts(desk.route(tokens=20_000)) == {"groq": "chosen", "gpu": "would_delay_others"}
    assert desk.route(tokens=20).chosen.backend == "gpu"


@pytest.mark.parametrize(("voice_tokens", "reason"), [(40, "spill"), (60, "held")])
def test_the_example_in_the_docs_on_routing(voice_tokens, reason):
    desk = Desk(OWNED, HOSTED)
    voice = desk.route(BUILT_IN_CLASSES["voice"], max_tokens=voice_tokens)
    desk.now += 0.04
    desk.policy.advance(voice.flight, 1, desk.now)
    decision = desk.route(BUILT_IN_CLASSES["interactive"], tokens=6000, max_tokens=200)
    assert decision.reason == reason
    ttfts_s = {it.backend: round(it.ttft_s, 2) for it in decision.candidates}
    assert ttfts_s == {"gpu": 0.51, "groq": 0.6}


def test_a_request_with_slack_waits_for_the_cheaper_backend():
    desk = Desk(ONE_AT_A_TIME, HOSTED)
    first = desk.route()
    assert desk.route().reason == "held"
    desk.answer(first)
    assert [(it.chosen.backend, it.reason) for it in desk.wait(1)] == [("gpu", "waited")]


def test_a_held_request_leaves_while_the_dearer_backend_is_still_in_time():
    desk = Desk(ONE_AT_A_TIME, HOSTED)
    desk.route()
    desk.route(Budget("custom", latency_s=30.0))
    [decision] = desk.wait(30)
    assert decision.chosen.backend == "groq"
    assert 15 < decision.chosen.latency_s < 30


def test_a_hold_ends_at_max_hold():
    desk = Desk(ONE_AT_A_TIME, HOSTED, max_hold_s=2)
    desk.route()
    held = desk.route()
    assert [it.flight.sent_at - held.request.arrived_at for it in desk.wait(60)] == [2]


@pytest.mark.parametrize(("budget", "hold"), [(STANDARD, True), (LOOSE, False)])
def test_the_class_or_the_config_can_forbid_holding(budget, hold):
    desk = Desk(ONE_AT_A_TIME, HOSTED, hold=hold)
    desk.route()
    assert desk.route(budget).chosen.backend == "groq"


def test_a_caller_that_leaves_while_held_is_never_sent():
    desk = Desk(ONE_AT_A_TIME, HOSTED, hedge_share=0)
    desk.route()
    desk.policy.close(desk.route().request, None)
    assert desk.wait(100) == []


def test_a_full_queue_refuses_with_a_time_to_retry():
    desk = Desk(ONE_AT_A_TIME, max_queue=2)
    decisions = [desk.route() for _ in range(4)]
    assert [it.action for it in decisions] == ["send", "hold", "hold", "overloaded"]
    assert decisions[-1].retry_after_s >= 1


def test_a_silent_attempt_is_hedged_late_but_in_time():
    desk = Desk(OWNED, HOSTED)
    first = desk.route(Budget("custom", ttft_s=2.0))
    [hedge] = desk.wait(2)
    assert (hedge.reason, hedge.chosen.backend, hedge.flight.hedge) == ("hedge", "groq", True)
    assert hedge.flight.sent_at - first.flight.sent_at > 1
    assert hedge.chosen.ttft_s < 2


def test_an_attempt_that_has_begun_is_not_hedged():
    desk = Desk(OWNED, HOSTED)
    first = desk.route(Budget("custom", ttft_s=2.0))
    desk.policy.advance(first.flight, 1, desk.now + 0.05)
    assert desk.wait(5) == []


def test_a_hedge_keeps_within_max_cost():
    desk = Desk(METERED, HOSTED)
    desk.route(Budget("custom", ttft_s=2.0, max_cost_usd=0.0004))
    assert desk.wait(5) == []


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0), (0.1, 10, 15)])
def test_hedges_stop_at_their_share_of_the_money(share, least, most):
    desk, hedges = Desk(OWNED, HOSTED, hedge_share=share), 0
    for _ in range(100):
        first = desk.route(Budget("custom", ttft_s=2.0))
        backups = desk.wait(2)
        hedges += len(backups)
        for decision in (first, *backups):
            desk.policy.finish(decision.flight, "failed", None, desk.now)
        desk.policy.close(first.request, None)
    assert least <= hedges <= most


def test_a_spent_quota_is_not_used_until_it_has_refilled():
    desk = Desk(OWNED, HOSTED)
    flight = desk.route(TIGHT).flight
    desk.policy.observe_quota(flight, Quota(tokens=Bucket(60_000, 0, 60)))
    assert verdicts(desk.preview(TIGHT))["groq"] == "no_quota"
    desk.now += 40
    assert desk.preview(TIGHT).chosen.backend == "groq"


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("step_s", [0.002, 0.07, 0.5])
def test_a_few_answers_teach_a_speed_far_from_the_prior(step_s, streamed):
    desk = Desk(OWNED, HOSTED)
    for _ in range(16):
        decision = desk.route(max_tokens=32, streamed=streamed, ruled_out={"groq": "not asked for"})
        desk.answer(decision, 5 * step_s, step_s, tokens=32)
    took_s = 36 * step_s
    chosen = desk.route(Budget("custom", latency_s=2 * took_s), 20, 32, streamed=streamed).chosen
    assert chosen.backend == "gpu"
    assert chosen.latency_s == pytest.approx(took_s, rel=0.15)


def test_a_slow_reader_does_not_make_the_backend_look_slow():
    desk = Desk(OWNED)
    for _ in range(5):
        decision = desk.route(max_tokens=100)
        decision.flight.throttled = True
        desk.answer(decision, step_s=1.0)
    assert desk.preview(max_tokens=100).chosen.latency_s < 4


def test_a_new_key_starts_from_the_others_lengths_and_then_learns_its_own():
    desk = Desk(OWNED, HOSTED)
    for _ in range(60):
        desk.answer(desk.route(key="terse"), tokens=10)
    assert desk.preview(TIGHT, key="terse").chosen.backend == "gpu"
    assert desk.preview(TIGHT, key="other").chosen.backend == "gpu"
    for _ in range(20):
        desk.answer(desk.route(key="other"), tokens=300)
    assert desk.preview(TIGHT, key="other").chosen.backend == "groq"
    assert desk.preview(TIGHT, key="terse").chosen.backend == "gpu"


def test_erratic_first_tokens_do_not_rule_out_a_loose_deadline():
    desk = Desk(OWNED, HOSTED)
    for first_s in (0.2, 0.2, 2.0) * 5:
        decision = desk.route(max_tokens=32, ruled_out={"groq": "not asked for"})
        desk.answer(decision, first_s, 0.1, tokens=32)
    assert desk.route(Budget("custom", latency_s=8.0), 20, 32).chosen.backend == "gpu"


def test_a_lost_request_does_not_wait_for_ever_behind_load_that_bypasses_the_gateway():
    desk, decisions = Desk(OWNED, max_hold_s=10), []
    crowd = EngineLoad(running=200, waiting=0)
    for _ in range(3):
        desk.policy.observe_load("gpu", crowd, desk.now)
    held = [desk.route(Budget("custom", ttft_s=1.0, tpot_s=0.02)) for _ in range(3)]
    assert {it.action for it in held} == {"hold"}
    for _ in range(15):
        desk.policy.observe_load("gpu", crowd, desk.now)
        decisions += desk.wait(1)
    assert [it.action for it in decisions] == ["send"] * 3
    assert all(it.flight.sent_at - it.request.arrived_at >= 10 for it in decisions)


@pytest.mark.parametrize("specs", [[OWNED], [OWNED, METERED]])
def test_callers_who_reject_misses_are_served_again_after_a_slow_spell(specs):
    desk, strict = Desk(*specs), Budget("custom", latency_s=4.0, on_miss="reject")
    for spec in specs * 10:
        desk.answer(desk.route(max_tokens=32, order=[spec.backend]), 2.0, 0.3, tokens=32)
    reasons = []
    for _ in range(90):
        desk.now += 1
        decision = desk.route(strict, max_tokens=32)
        reasons.append(decision.reason)
        if decision.flight:
            desk.answer(decision, tokens=32)
    assert reasons[0] == "unreachable"
    assert set(reasons[-30:]) == {"cheapest"}


def test_an_impossible_budget_is_rejected_however_often_it_comes():
    desk = Desk()
    for _ in range(100):
        desk.now += 1
        assert (
            desk.route(Budget("custom", latency_s=0.01, on_miss="reject")).action == "unreachable"
        )


def test_a_request_is_rejected_if_all_that_fits_is_full():
    desk = Desk(OWNED, replace(HOSTED, max_in_flight=1))
    strict = replace(TIGHT, on_miss="reject")
    assert [desk.route(strict).reason for _ in range(2)] == ["spill", "unreachable"]


def test_a_held_request_is_not_kept_late_by_one_whose_slack_has_grown():
    queue, (first, second) = Queue(), (Desk().request(), Desk().request())
    queue.push(first, "lane", until=1.0, needs_room=False, now=0.0)
    queue.push(second, "lane", until=1.05, needs_room=False, now=0.0)
    for request in queue.pop_due(1.0, lambda *_: 0):
        queue.push(request, "lane", until=30.0, needs_room=False, now=1.0)
    assert queue.due_at <= 1.05


def test_small_requests_do_not_keep_a_large_one_from_the_quota_for_ever():
    desk, sent = Desk(HOSTED, max_hold_s=10), []
    flight = desk.route().flight
    desk.policy.observe_quota(flight, Quota(tokens=Bucket(60_000, 0, 60)))
    large = desk.route(tokens=10_000).request
    for _ in range(300):
        sent += [it.request for it in (desk.route(), *desk.wait(0.1)) if it.flight]
    assert large in sent


def test_a_short_answer_is_protected_as_well_before_its_first_token_as_after():
    def longest_admitted(begun):
        desk = Desk(OWNED, HOSTED, hold=False)
        for _ in range(200):
            desk.answer(desk.route(order=["gpu"]), first_s=0.15, tokens=6)
        flight = desk.route(BUILT_IN_CLASSES["interactive"]).flight
        if begun:
            desk.now += 0.15
            desk.policy.advance(flight, 1, desk.now)
        sizes = range(100, 8000, 100)
        return max(it for it in sizes if desk.preview(tokens=it).chosen.backend == "gpu")

    assert longest_admitted(begun=False) <= longest_admitted(begun=True) < 7000


@pytest.mark.parametrize(("max_tokens", "backend"), [(1, "gpu"), (400, "groq")])
def test_an_answer_of_one_token_has_no_tpot(max_tokens, backend):
    decision = Desk().route(Budget("custom", tpot_s=0.008), max_tokens=max_tokens)
    assert decision.chosen.backend == backend


@pytest.mark.parametrize("warm", [False, True])
def test_a_saturated_engine_that_states_no_kv_capacity_is_avoided_until_it_has_room(warm):
    desk, budget = Desk(OWNED, HOSTED), Budget("custom", ttft_s=1.5, may_hold=False)
    if warm:
        desk.answer(desk.route())
    for _ in range(4):
        desk.policy.observe_load("gpu", EngineLoad(8, 3, 0.97), desk.now)
    assert desk.preview(budget).chosen.backend == "groq"
    for _ in range(4):
        desk.policy.observe_load("gpu", EngineLoad(2, 0, 0.2), desk.now)
    assert desk.preview(budget, tokens=2000).chosen.backend == "gpu"


COUNTS = st.sampled_from([0, 1, 3, 8])
GAUGES = st.builds(
    EngineLoad, COUNTS, COUNTS, st.sampled_from([None, 0, 0.97, 1]), st.sampled_from([None, 0, 1])
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(GAUGES, min_size=1, max_size=4))
def test_no_reading_of_the_gauges_breaks_a_decision(readings):
    desk = Desk(OWNED, HOSTED)
    for load in readings:
        for _ in range(3):
            desk.policy.observe_load("gpu", load, desk.now)
        assert desk.route().action in ("send", "hold")


def test_a_request_waits_for_as_long_as_its_budget_allows():
    desk = Desk(ONE_AT_A_TIME, HOSTED, hedge_share=0)
    desk.route()
    desk.route(Budget("custom", latency_s=3600.0))
    [decision] = desk.wait(3600)
    assert 3500 < decision.chosen.latency_s < 3600


def test_holds_that_save_money_leave_room_in_the_queue():
    desk = Desk(replace(OWNED, max_in_flight=1), HOSTED, max_queue=8)
    desk.route()
    reasons = [desk.route(Budget("night", latency_s=3600)).reason for _ in range(8)]
    assert reasons == ["held"] * 6 + ["spill"] * 2
    assert desk.route(constraints=Constraints(only=frozenset(["gpu"]))).reason == "queued"
