"""Keys, key files and teams, as a config states them."""

import hashlib
import os
from datetime import UTC, datetime, timedelta

import pytest

from router.cli.check_keys import key_warnings
from router.config.errors import ConfigError
from router.config.load import load_config

OLD, NEW = "secret-old-0123456789", "secret-new/0123456789+=="
HASHES = tuple(hashlib.sha256(key.encode()).hexdigest() for key in (OLD, NEW))


@pytest.fixture
def load(tmp_path):
    def load(web, more="", key_file=None):
        if key_file is not None:
            data = key_file if isinstance(key_file, bytes) else key_file.encode()
            (tmp_path / "web.keys").write_bytes(data)
        text = f"backends: {{a: {{kind: vllm, url: 'http://a'}}}}\nkeys:\n  web: {{{web}}}\n{more}"
        (tmp_path / "router.yaml").write_text(text)
        return load_config(tmp_path / "router.yaml")

    return load


def error_of(load, *arguments, **options):
    with pytest.raises(ConfigError) as raised:
        load(*arguments, **options)
    assert "secret" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "web", [f"key: [{OLD}, {NEW}]", f"sha256: [{HASHES[0].upper()}, {HASHES[1]}]"]
)
def test_a_name_can_have_several_keys(load, web):
    config = load(web)
    assert config.keys["web"].hashes == HASHES
    assert "secret" not in repr(config)


@pytest.mark.parametrize(
    "text",
    [
        f"{OLD}\n{NEW}",
        f"\ufeff{OLD}\r\n{NEW}\r\n",
        f"# Until June\n  {OLD}\t\n\n#{OLD}x\n{NEW}\n\n",
    ],
)
def test_a_key_file_is_found_beside_the_config_and_read_as_editors_save_it(load, text):
    assert load("key_file: web.keys", key_file=text).keys["web"].hashes == HASHES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read: No such file or directory"),
        ("", "has no key"),
        ("# None yet\n\n", "has no key"),
        (f"{OLD}\n{NEW[:8]}", "line 2 is too short"),
        (f"WEB_KEY={OLD}", "line 1 is not a key"),
        (f'"{OLD}"', "line 1 is not a key"),
        (f"{OLD},{NEW}", "line 1 is not a key"),
        (f"Bearer {OLD}", "line 1 is not a key"),
        (f"{OLD}\n{'-' * 20}\n{NEW}", "line 2 is not a key"),
        (OLD.encode("utf-16"), "is not UTF-8 text"),
    ],
)
def test_a_bad_key_file_stops_start_up_and_is_never_quoted(load, tmp_path, text, message):
    error = error_of(load, "key_file: web.keys", key_file=text)
    assert f"router.yaml:3: keys.web.key_file: {message}" in error
    assert str(tmp_path / "web.keys") in error


def test_a_key_file_that_is_a_pipe_is_not_waited_for(load, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a folder or a pipe" in error_of(load, "key_file: pipe")


def test_a_files_key_may_not_be_another_names(load):
    error = error_of(load, "key_file: web.keys", f"  ops: {{key: {NEW}}}", f"{OLD}\n{NEW}")
    assert ":4: keys.ops: has the same key as keys.web" in error


@pytest.mark.parametrize(
    ("written", "stops_at"),
    [
        ("2027-06-30", "2027-06-30T23:59:59.999999"),
        ("'2027-06-30'", "2027-06-30T23:59:59.999999"),
        ("9999-12-31", "9999-12-31T23:59:59.999999"),
        ("2027-06-30T18:00:00Z", "2027-06-30T18:00:00"),
        ("2027-06-30T01:00:00+02:00", "2027-06-29T23:00:00"),
        ("2027-06-30 18:00", "2027-06-30T18:00:00"),
    ],
)
def test_expiry_is_in_utc_and_a_date_lasts_to_its_end(load, written, stops_at):
    expires = load(f"key: a, expires: {written}").keys["web"].expires
    assert expires.isoformat() == f"{stops_at}+00:00"


@pytest.mark.parametrize(
    ("web", "more", "message"),
    [
        ("admin: true", "", ":3: keys.web: give either key, or sha256"),
        ("key: []", "", "keys.web: give either key"),
        ("key_file: ''", "", "keys.web: give either key"),
        (f"key: {OLD}, key_file: web.keys", "", "keys.web: give either key"),
        (f"key_file: {OLD}", "", "keys.web.key_file: cannot be read"),
        (f"key: {OLD}, {NEW}", "", ":3: keys.web: has an entry with no value; write several"),
        (f"key: {OLD}, {NEW * 3}", "", "write several values as a list"),
        ("key: a, admni", "", "keys.web.admni: is not a setting; did you mean 'admin'?"),
        ("key: ''", "", "keys.web.key: the key is empty"),
        (f"key: [{OLD}, '']", "", "keys.web.key.1: the key is empty"),
        (f"sha256: {OLD}", "", "keys.web.sha256: must be 64 hex digits"),
        (
            f"key: [a, {OLD}]",
            f"  b: {{sha256: {HASHES[0]}}}",
            "keys.b: has the same key as keys.web",
        ),
        ("key: a, expires: 06/07/2027", "", "keys.web.expires: not a date; write it like 2027"),
        ("key: a, expires: 2027-02-30", "", "not a date"),
        ("key: a, expires: 1801010100", "", "not a date"),
        ("key: a, expires: 30d", "", "not a date"),
        ("key: a, max_in_flight: 0", "", "keys.web.max_in_flight: should be greater than 0"),
        ("key: a, classes: []", "", "keys.web.classes: is empty"),
        ("key: a, classes: [bacth]", "", "classes: 'bacth' is not defined; did you mean 'batch'?"),
        ("key: a, classes: batch, class: voice", "", "its class, 'voice', is not among its"),
        ("key: a", "teams: {web: {weight: 2}}", ":3: keys.web: has no team, but has the name of"),
        ("key: a", "  b: {key: b, team: web}", "add team: web to join it"),
        ("key: a", "teams: {t: {weight: 0}}", "teams.t.weight: should be greater than 0"),
        ("key: a", "teams: {t: {weight: inf}}", "teams.t.weight: should be a finite number"),
        ("key: a", "teams: {t: {weight: 1e-300}}", "teams.t: weight must be from 0.01 to 10000"),
        ("key: a", "teams: {t: {weight: 1e9}}", "weight must be from 0.01 to 10000"),
    ],
)
def test_a_mistake_is_named(load, web, more, message):
    assert message in error_of(load, web, more)


def test_a_team_need_not_be_listed_and_a_key_may_join_the_one_of_its_name(load):
    config = load("key: a, team: web", "  b: {key: b, team: web}\n  c: {key: c}")
    assert [config.team_of(name) for name in config.keys] == ["web", "web", "c"]
    assert key_warnings(config) == []


@pytest.mark.parametrize(("days", "verbs"), [(-1, ["expired"]), (12, ["expires"]), (15, [])])
def test_a_key_at_or_near_its_end_is_warned_of(load, days, verbs):
    day = (datetime.now(UTC) + timedelta(days)).date()
    warnings = key_warnings(load(f"key: a, expires: {day}"))
    assert warnings == [f"keys.web: {verb} at {day}T23:59:59Z" for verb in verbs]


def test_a_team_with_no_key_is_warned_of(load):
    ads, search = key_warnings(load("key: a, team: serach", "teams: {search: {}, ads: {}}"))
    assert ads.startswith("teams.ads: has no key")
    assert search.endswith("is a key's team 'serach' misspelt?")


@pytest.mark.parametrize(
    ("team", "is_warned_of"), [("Team-A", True), ("team_a", True), ("team-b", False)]
)
def test_a_team_that_is_a_listed_one_in_another_spelling_is_warned_of(load, team, is_warned_of):
    config = load(f"key: a, team: {team}", "  b: {key: b, team: team-a}\nteams: {team-a: {}}")
    warning = f"keys.web.team: '{team}' is not 'team-a'"
    assert [it.startswith(warning) for it in key_warnings(config)] == [True] * is_warned_of


def test_two_keys_joined_by_a_comma_are_warned_of(load):
    assert key_warnings(load(f"key: '{OLD},{NEW}'")) == [
        "keys.web.key: has a comma, but is one key; write two like [a, b]"
    ]
