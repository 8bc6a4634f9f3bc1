"""Drives `Accounts` as the dispatcher does, with no HTTP."""

import json
from contextlib import asynccontextmanager
from datetime import datetime
from random import Random

from backends.types import Price
from router.config.load import validate
from router.config.routing import RoutingConfig
from router.errors import ApiError
from router.policy.budget import Budget
from router.policy.policy import Policy
from router.policy.types import Candidate, EndpointSpec, Flight, Request
from router.record import AttemptRecord, RequestRecord
from router.state.accounts import Accounts
from router.state.export import Export
from tests.support.gateway import eventually

SPEC = EndpointSpec("paid", "paid", "groq", Price(input=1, output=2))


class Clock:
    def __init__(self, moment="2030-01-15T12:00:00Z"):
        self.set(moment)

    def set(self, moment):
        self.unix_s = datetime.fromisoformat(moment).timestamp()

    def jump(self, days):
        self.unix_s += days * 86_400

    def __call__(self):
        return self.unix_s


def config_with(key=None, backend=None, teams=None, **state):
    paid = {"kind": "vllm", "url": "http://127.0.0.1:1", **(backend or {})}
    keys = {"web": {"key": "web-key", **(key or {})}}
    values = {"backends": {"paid": paid}, "keys": keys, "teams": teams or {}, "state": state}
    return validate(values, "test")


@asynccontextmanager
async def accounts_for(config, directory=None, clock=None, prices=dict):
    policy = Policy(RoutingConfig().settings(), Random(0))
    accounts = Accounts(config, directory, policy, clock or Clock(), prices)
    try:
        await accounts.start()
        yield accounts
    finally:
        await accounts.close()


def request_for(max_tokens=None, model="chat", key="web", team=None, class_name="standard"):
    budget = Budget(class_name)
    return Request(model, ["paid"], budget, 0, 40, 300, max_tokens, key=key, team=team or key)


async def reserve(accounts, worst_usd, request=None):
    return await accounts.reserve(Flight(request or request_for(), SPEC, 0, 10, worst_usd))


def attempt(usd, role="first", **fields):
    chosen = Candidate("paid", "paid", "chosen")
    return AttemptRecord("paid", "paid", "m", "", chosen, (), role, 0, cost_usd=usd, **fields)


async def serve(accounts, usd, request=None, output_tokens=3, owned_usd=0.0):
    """One whole request, which costs what it reserved."""
    request = request or request_for()
    tokens = {"input_tokens": 10, "output_tokens": output_tokens}
    await accounts.admit(request)
    reservation = await reserve(accounts, usd, request)
    done = attempt(usd, delivered=True, owned_usd=owned_usd, **tokens)
    reservation.settle(done)
    record = RequestRecord(
        "id", 0, request.model, request.key, request.budget, False, None, 40, **tokens
    )
    record.attempts, record.backend, record.result = [done], "paid", "met"
    accounts.close_request(request, record)


async def refusal(call):
    """The error that a call raises, or `None`."""
    try:
        await call
    except ApiError as error:
        return error
    return None


def spent(accounts):
    """What each cap has spent, by period."""
    return {cap.period: cap.spent_usd for cap in accounts.local.caps()}


async def in_step(*group):
    for accounts in group * 2:
        await accounts.refresh()


async def until_down(*group):
    await eventually(lambda: all(accounts.store_statuses["shared"].problem for accounts in group))


async def until_up(*group):
    await eventually(
        lambda: not any(accounts.store_statuses["shared"].problem for accounts in group)
    )


async def recovered(*group):
    """Wait until each replica has checked the store, and has resent whatever it found missing."""

    async def all_agree():
        await in_step(*group)
        return not any(accounts.store_statuses["shared"].problem for accounts in group)

    await eventually(all_agree)
    await in_step(*group)


async def report(accounts, group_by="", caller=None, **only):
    """What /admin/usage would answer, or /v1/usage to a caller."""
    usage = await accounts.usage("0", "9", caller)
    return json.loads(Export(usage, only, group_by.split(), caller).json())


def table(rows, columns):
    return [tuple(row[name] for name in columns.split()) for row in rows]


async def total(accounts, name="cost_usd"):
    return sum(getattr(totals, name) for _, totals in await accounts.usage("0", "9"))
