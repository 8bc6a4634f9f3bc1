"""The usage ledger's SQLite file: its schema, and how damage is found. Every function blocks.

SQLite takes a file of 0 or 1 bytes for a new database, and pads a cut page with zeros. Either would
reset the spend caps. So a ledger gets its name only when it is whole, and any less is damage.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import astuple

from router.state.usage import KEPT_DAYS, LABEL_NAMES, Caller, Row, Totals, UsageLabels

_LOCK_WAIT_S = 5.0
_SMALLEST_PAGE_BYTES = 512

# A file's `user_version` counts the migrations applied to it. Never change one: add another.
MIGRATIONS = [
    """
    CREATE TABLE usage (
        day TEXT NOT NULL,
        key TEXT NOT NULL,
        model TEXT NOT NULL,
        backend TEXT NOT NULL,
        writer TEXT NOT NULL,
        requests INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        cost_usd REAL NOT NULL,
        hedged_usd REAL NOT NULL,
        estimated_usd REAL NOT NULL,
        PRIMARY KEY (day, key, model, backend, writer)
    ) WITHOUT ROWID
    """,
    # SQLite cannot change a primary key, so the table is copied.
    """
    ALTER TABLE usage RENAME TO usage_v1;
    CREATE TABLE usage (
        day TEXT NOT NULL,
        key TEXT NOT NULL,
        model TEXT NOT NULL,
        backend TEXT NOT NULL,
        writer TEXT NOT NULL,
        requests INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        cost_usd REAL NOT NULL,
        hedged_usd REAL NOT NULL,
        estimated_usd REAL NOT NULL,
        team TEXT NOT NULL,
        class TEXT NOT NULL,
        owned_usd REAL NOT NULL,
        fastest_cost_usd REAL NOT NULL,
        met INTEGER NOT NULL,
        missed INTEGER NOT NULL,
        hourly_usd REAL NOT NULL,
        PRIMARY KEY (day, key, model, backend, team, class, writer)
    ) WITHOUT ROWID;
    INSERT INTO usage SELECT *, '', '', 0, cost_usd, 0, 0, 0 FROM usage_v1;
    DROP TABLE usage_v1;
    CREATE INDEX usage_by_key ON usage (key, day);
    CREATE INDEX usage_by_team ON usage (team, day)
    """,
]

# SQLite's messages can quote a damaged schema, which need not be UTF-8.
FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError)

_COLUMNS = ("writer", *LABEL_NAMES, *Totals.__struct_fields__)
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM usage"
_REPLACE = f"REPLACE INTO usage ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
# What is impossible in the columns of each migration. A file is verified before it is migrated.
_IMPOSSIBLE = [
    """
    date(day) IS NOT day
    OR typeof(key) || typeof(model) || typeof(backend) != 'texttexttext'
    OR typeof(max(requests, input_tokens, cached_tokens, output_tokens,
        cost_usd, hedged_usd, estimated_usd)) NOT IN ('integer', 'real')
    """,
    """
    typeof(team) || typeof(class) != 'texttext'
    OR typeof(max(owned_usd, fastest_cost_usd, met, missed, hourly_usd)) NOT IN ('integer', 'real')
    """,
]
_IN_DAYS = f"{_SELECT} WHERE day BETWEEN :first_day AND :last_day"
# `Caller.owns`, as one search of each index.
_OWNED = f"""
    {_IN_DAYS} AND key = :key
    UNION ALL {_IN_DAYS} AND team = :team AND :team != '' AND key != :key
"""


def load(path: Path, month: str) -> list[Row]:
    """Verify the whole file, and return the rows of that month and of the latest days with usage.

    The latest days are not counted back from today, because the clock may be wrong at start-up.
    """
    if not path.exists():
        return []
    with _open(path) as db:
        if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise _damaged("SQLite's integrity check fails")
        impossible = " OR ".join(_IMPOSSIBLE[: _version(db)])
        if db.execute(f"SELECT 1 FROM usage WHERE {impossible}").fetchone():
            raise _damaged("a row holds an impossible value")
        _migrate(db)
        latest = "SELECT DISTINCT day FROM usage ORDER BY day DESC LIMIT ?"
        query = f"{_SELECT} WHERE day IN ({latest}) OR day BETWEEN ? AND ? ORDER BY day"
        return _rows(db.execute(query, (KEPT_DAYS, f"{month}-01", f"{month}-31")))


def read(path: Path, first_day: str, last_day: str, caller: Caller | None = None) -> list[Row]:
    if not path.exists():
        return []
    with _open(path) as db:
        _migrate(db)
        days = {"first_day": first_day, "last_day": last_day}
        if caller:
            return _rows(db.execute(_OWNED, days | caller._asdict()))
        return _rows(db.execute(_IN_DAYS, days))


def write(path: Path, rows: list[Row]) -> bool:
    """Returns whether the file had to be created."""
    if created := not path.exists():
        _create(path.resolve())
    with _open(path) as db:
        _migrate(db)
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany(_REPLACE, [(r.writer, *r.labels, *astuple(r.totals)) for r in rows])
    return created


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(4)}.tmp")
    try:
        with _connect(draft, "rwc") as db:
            _migrate(db)
        if not path.exists():
            # SQLite would roll back the journal of a file that was moved away into the new one.
            Path(f"{path}-journal").unlink(missing_ok=True)
        try:
            # Unlike a rename, a link never replaces a file that another process has just made.
            os.link(draft, path)
        except OSError:
            # Some file systems have no hard links.
            if not path.exists():
                draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _open(path: Path) -> Iterator[sqlite3.Connection]:
    """Makes the checks that are cheap enough for every write. Needs no room on the disk."""
    if (size_bytes := path.stat().st_size) < _SMALLEST_PAGE_BYTES:
        raise _damaged(f"cut short at {size_bytes} bytes")
    with _connect(path, "rw") as db:
        # Reading in a transaction undoes a crashed write, and keeps the size from changing.
        with db:
            db.execute("BEGIN")
            if _version(db) < 1:
                raise _damaged("it has no schema version")
            # SQLite itself notices when whole pages are missing.
            size_bytes = path.stat().st_size
            if size_bytes % db.execute("PRAGMA page_size").fetchone()[0]:
                raise _damaged(f"cut short at {size_bytes} bytes")
        yield db


def _connect(path: Path, mode: str) -> closing[sqlite3.Connection]:
    # Not WAL: it cannot even be read on a full disk, and is unsafe on network volumes.
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return closing(sqlite3.connect(uri, _LOCK_WAIT_S, isolation_level=None, uri=True))


def _damaged(sign: str) -> sqlite3.DatabaseError:
    return sqlite3.DatabaseError(f"it is damaged ({sign})")


def _rows(found: sqlite3.Cursor) -> list[Row]:
    return [Row(row[0], UsageLabels(*row[1:7]), Totals(*row[7:])) for row in found.fetchall()]


def _version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise sqlite3.DatabaseError(
            f"a later release wrote it (schema {version}; this one reads up to {len(MIGRATIONS)})"
        )
    return version


def _migrate(db: sqlite3.Connection) -> None:
    if _version(db) == len(MIGRATIONS):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        # Read the version again: another process may have migrated while this one waited.
        for migration in MIGRATIONS[_version(db) :]:
            # `executescript` would commit first.
            for statement in migration.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
