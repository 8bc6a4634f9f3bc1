"""What is likely a mistake in a valid config's keys and teams."""

from datetime import UTC, datetime, timedelta
from difflib import get_close_matches

from router.cli.findings import Finding
from router.config.keys import UTC_FORMAT
from router.config.schema import Config

_EXPIRY_NOTICE = timedelta(days=14)


async def check_keys(config: Config) -> list[Finding]:
    return [("warn", warning) for warning in key_warnings(config)]


def key_warnings(config: Config) -> list[str]:
    return _about_keys(config) + _about_teams(config)


def _about_keys(config: Config) -> list[str]:
    warnings, now = [], datetime.now(UTC)
    for name, key in config.keys.items():
        if key.expires and key.expires - now < _EXPIRY_NOTICE:
            verb = "expired" if key.expires <= now else "expires"
            warnings.append(f"keys.{name}: {verb} at {key.expires:{UTC_FORMAT}}")
        if any("," in secret.get_secret_value() for secret in key.key or ()):
            warnings.append(f"keys.{name}.key: has a comma, but is one key; write two like [a, b]")
    return warnings


def _about_teams(config: Config) -> list[str]:
    warnings, named = [], {key.team for key in config.keys.values() if key.team}
    for team in sorted(config.teams.keys() - named):
        close = get_close_matches(team, named - config.teams.keys(), n=1)
        fix = f"is a key's team '{close[0]}' misspelt?" if close else f"add team: {team} to a key"
        warnings.append(f"teams.{team}: has no key, so its settings do nothing; {fix}")
    listed = {_plain(team): team for team in config.teams}
    for name, key in config.keys.items():
        if key.team and key.team not in config.teams and (meant := listed.get(_plain(key.team))):
            warnings.append(
                f"keys.{name}.team: '{key.team}' is not '{meant}', "
                "so that team's weight, caps and rates do not apply"
            )
    return warnings


def _plain(name: str) -> str:
    """Only case and punctuation are ignored: team-a and team-b are close, and both are meant."""
    return "".join(filter(str.isalnum, name.lower()))
