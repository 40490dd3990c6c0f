"""The tables of a PostgreSQL store, and the functions that write to them.

Each write is one call, so it is one round trip, and a client that freezes holds no lock.
"""

from __future__ import annotations

LOCKS = int.from_bytes(b"anab")
"""With a second number, an advisory lock: 0 for migrations, 1 for sweeps."""
RUN_LOCKS = LOCKS + 1
"""With the hash of a run's id, the advisory lock that keeps `remove` and `acquire` apart."""

FENCED, NO_RUN, MISSING, BUSY = "AB001", "AB002", "AB003", "AB004"
OVERTAKEN = "AB005"

MIGRATIONS = (
    f"""
CREATE TABLE anabranch_format (version integer NOT NULL);
INSERT INTO anabranch_format VALUES (0);

CREATE TABLE anabranch_objects (
    n bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    id bytea PRIMARY KEY, head bytea NOT NULL, body bytea NOT NULL);
ALTER TABLE anabranch_objects ALTER body SET STORAGE EXTERNAL;

CREATE TABLE anabranch_runs (
    n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text UNIQUE NOT NULL, status text NOT NULL, state bytea NOT NULL,
    created float8 NOT NULL, updated float8 NOT NULL,
    requests bigint NOT NULL DEFAULT 0, input_tokens bigint NOT NULL DEFAULT 0,
    cached_tokens bigint NOT NULL DEFAULT 0, output_tokens bigint NOT NULL DEFAULT 0,
    cost float8 DEFAULT 0, cancel boolean NOT NULL DEFAULT false,
    row_count bigint NOT NULL DEFAULT 0) WITH (fillfactor = 50);

CREATE TABLE anabranch_journal (
    run bigint, seq bigint, key bytea NOT NULL, scope bytea NOT NULL, data bytea NOT NULL,
    PRIMARY KEY (run, seq));
-- As one value, or the planner may look for a key by reading a new run's whole journal.
CREATE UNIQUE INDEX ON anabranch_journal ((int8send(run) || key));
CREATE INDEX ON anabranch_journal (run, substr(scope, 1, 500));

CREATE TABLE anabranch_pins (id bytea PRIMARY KEY);

CREATE SEQUENCE anabranch_epochs;
CREATE TABLE anabranch_leases (
    run text, part bytea, epoch bigint NOT NULL, owner bigint NOT NULL, claim bigint NOT NULL,
    PRIMARY KEY (run, part));

CREATE TABLE anabranch_receipts (
    writer bigint PRIMARY KEY, serial bigint NOT NULL, skipped bytea[] NOT NULL,
    written timestamptz NOT NULL) WITH (fillfactor = 50);

CREATE FUNCTION anabranch_alive(owner bigint) RETURNS boolean LANGUAGE sql
AS 'SELECT NOT pg_try_advisory_xact_lock_shared(owner)';

CREATE FUNCTION anabranch_acquire(_run text, _part bytea, _owner bigint, _claim bigint, _steal bool)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE taken bigint;
BEGIN
    PERFORM pg_advisory_xact_lock_shared({RUN_LOCKS}, hashtext(_run));
    INSERT INTO anabranch_leases AS l
    VALUES (_run, _part, nextval('anabranch_epochs'), _owner, _claim)
    ON CONFLICT (run, part) DO UPDATE
    SET epoch = nextval('anabranch_epochs'), owner = _owner, claim = _claim
    WHERE _steal OR l.claim = _claim OR NOT anabranch_alive(l.owner)
    RETURNING epoch INTO taken;
    IF NOT FOUND THEN RAISE SQLSTATE '{BUSY}'; END IF;
    RETURN taken;
END $$;

CREATE FUNCTION anabranch_remove(_id text, _pin bytea) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE number bigint;
BEGIN
    PERFORM pg_advisory_xact_lock_shared({LOCKS}, 1);
    PERFORM pg_advisory_xact_lock({RUN_LOCKS}, hashtext(_id));
    IF EXISTS (SELECT FROM anabranch_leases WHERE run = _id AND anabranch_alive(owner)) THEN
        RAISE SQLSTATE '{BUSY}';
    END IF;
    DELETE FROM anabranch_leases WHERE run = _id;
    DELETE FROM anabranch_runs WHERE id = _id RETURNING n INTO number;
    IF FOUND THEN
        DELETE FROM anabranch_journal WHERE run = number;
        RETURN true;
    END IF;
    DELETE FROM anabranch_pins WHERE id = _pin;
    RETURN FOUND;
END $$;

CREATE FUNCTION anabranch_write(
    _writer bigint, _serial bigint, _needs bytea[], _ids bytea[], _heads bytea[], _bodies bytea[],
    _pin bytea, _lease text, _part bytea, _epoch bigint,
    _run text, _keys bytea[], _scopes bytea[], _data bytea[], _status text, _state bytea,
    _requests bigint, _input bigint, _cached bigint, _output bigint, _cost float8,
    _cancel boolean, _created float8, _updated float8)
RETURNS bytea[] LANGUAGE plpgsql
-- A plan made while the tables were empty would scan them for ever after.
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    moment float8 := extract(epoch FROM clock_timestamp());
    taken bytea[] := '{{}}';
    absent bytea; number bigint; last bigint;
BEGIN
    PERFORM pg_advisory_xact_lock_shared({LOCKS}, 1);
    IF _run IS NOT NULL THEN
        -- A client that lost the reply sends the same serial again, and gets the same answer.
        INSERT INTO anabranch_receipts AS r VALUES (_writer, _serial, taken, now())
        ON CONFLICT (writer) DO UPDATE SET serial = _serial, skipped = taken, written = now()
        WHERE r.serial < _serial;
        IF NOT FOUND THEN
            RETURN (SELECT skipped FROM anabranch_receipts WHERE writer = _writer);
        END IF;
    END IF;
    IF _lease IS NOT NULL THEN
        PERFORM FROM anabranch_leases WHERE run = _lease AND part = _part AND epoch = _epoch
        FOR SHARE;
        IF NOT FOUND THEN RAISE SQLSTATE '{FENCED}'; END IF;
    END IF;
    SELECT need INTO absent FROM unnest(_needs) need
    WHERE (SELECT 1 FROM anabranch_objects WHERE id = need) IS NULL LIMIT 1;
    IF FOUND THEN RAISE SQLSTATE '{MISSING}' USING DETAIL = encode(absent, 'hex'); END IF;
    -- In order of id, so that writers of the same objects cannot deadlock. Numbers keep the
    -- batch's own order, which reading ahead relies on.
    WITH numbered AS MATERIALIZED (
        SELECT nextval('anabranch_objects_n_seq') AS n, * FROM unnest(_ids, _heads, _bodies))
    INSERT INTO anabranch_objects OVERRIDING SYSTEM VALUE
    SELECT * FROM numbered ORDER BY 2 ON CONFLICT (id) DO NOTHING;
    IF _pin IS NOT NULL THEN
        INSERT INTO anabranch_pins VALUES (_pin) ON CONFLICT DO NOTHING;
    END IF;
    IF _run IS NULL THEN RETURN taken; END IF;

    IF _status IS NOT NULL THEN
        INSERT INTO anabranch_runs (id, status, state, created, updated)
        VALUES (_run, _status, _state, moment, moment)
        ON CONFLICT (id) DO UPDATE SET status = _status, state = _state;
    END IF;
    -- Held until the commit, so that the run's rows become visible in the order of their seq.
    SELECT n, row_count INTO number, last FROM anabranch_runs WHERE id = _run FOR UPDATE;
    IF NOT FOUND THEN RAISE SQLSTATE '{NO_RUN}'; END IF;
    taken := ARRAY(SELECT k FROM unnest(_keys) k WHERE
        (SELECT 1 FROM anabranch_journal WHERE int8send(run) || key = int8send(number) || k) = 1);
    INSERT INTO anabranch_journal
    SELECT number, last + row_number() OVER (ORDER BY place), k, s, d
    FROM unnest(_keys, _scopes, _data) WITH ORDINALITY AS given (k, s, d, place)
    WHERE k <> ALL (taken);
    UPDATE anabranch_runs SET
        row_count = last + cardinality(_keys) - cardinality(taken),
        requests = requests + _requests, input_tokens = input_tokens + _input,
        cached_tokens = cached_tokens + _cached, output_tokens = output_tokens + _output,
        cost = cost + _cost, cancel = coalesce(_cancel, cancel),
        created = coalesce(_created, created), updated = coalesce(_updated, moment)
    WHERE n = number;
    IF cardinality(taken) > 0 THEN
        UPDATE anabranch_receipts SET skipped = taken WHERE writer = _writer;
    END IF;
    RETURN taken;
END $$;
""",
    f"""
ALTER TABLE anabranch_runs ADD thread text;
CREATE INDEX ON anabranch_runs (created, n);
CREATE INDEX ON anabranch_runs (status, created, n);
CREATE INDEX ON anabranch_runs (thread, created, n) WHERE thread IS NOT NULL;

CREATE TABLE anabranch_tags (
    run bigint REFERENCES anabranch_runs ON DELETE CASCADE, tag text, created float8 NOT NULL,
    PRIMARY KEY (run, tag));
CREATE INDEX ON anabranch_tags (tag, created, run);

CREATE TABLE anabranch_words (
    run bigint PRIMARY KEY REFERENCES anabranch_runs ON DELETE CASCADE,
    created float8 NOT NULL, terms tsvector NOT NULL);
CREATE INDEX ON anabranch_words USING gin (terms) WITH (gin_pending_list_limit = 256);

CREATE TABLE anabranch_threads (
    name text PRIMARY KEY, head bytea NOT NULL, turn text, tags text NOT NULL,
    version bigint NOT NULL, updated float8 NOT NULL);
CREATE INDEX ON anabranch_threads (updated, name);

CREATE TABLE anabranch_thread_tags (
    thread text REFERENCES anabranch_threads ON DELETE CASCADE, tag text,
    PRIMARY KEY (thread, tag));
CREATE INDEX ON anabranch_thread_tags (tag);

-- The next two follow anabranch_write in one statement, and pass its answer on.
CREATE FUNCTION anabranch_index(
    _skipped bytea[], _run text, _thread text, _tags text[], _terms text[])
RETURNS bytea[] LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE number bigint; moment float8;
BEGIN
    SELECT n, created INTO number, moment FROM anabranch_runs WHERE id = _run;
    IF NOT FOUND THEN RETURN _skipped; END IF;
    IF _thread IS NOT NULL THEN UPDATE anabranch_runs SET thread = _thread WHERE n = number; END IF;
    INSERT INTO anabranch_tags SELECT number, unnest(_tags), moment ON CONFLICT DO NOTHING;
    INSERT INTO anabranch_words VALUES (number, moment, array_to_tsvector(_terms))
    ON CONFLICT DO NOTHING;
    RETURN _skipped;
END $$;

CREATE FUNCTION anabranch_move(
    _skipped bytea[], _name text, _head bytea, _turn text, _json text, _version bigint,
    _updated float8, _tags text[], _writer bigint, _serial bigint)
RETURNS bytea[] LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    -- As in anabranch_write, a batch that is sent again counts once.
    INSERT INTO anabranch_receipts AS r VALUES (~_writer, _serial, '{{}}', now())
    ON CONFLICT (writer) DO UPDATE SET serial = _serial, written = now() WHERE r.serial < _serial;
    IF NOT FOUND THEN RETURN _skipped; END IF;
    IF _version = 1 THEN
        INSERT INTO anabranch_threads VALUES (_name, _head, _turn, _json, _version, _updated)
        ON CONFLICT DO NOTHING;
    ELSE
        UPDATE anabranch_threads
        SET head = _head, turn = _turn, tags = _json, version = _version, updated = _updated
        WHERE name = _name AND version = _version - 1;
    END IF;
    IF NOT FOUND THEN RAISE SQLSTATE '{OVERTAKEN}'; END IF;
    INSERT INTO anabranch_thread_tags SELECT _name, unnest(_tags) ON CONFLICT DO NOTHING;
    RETURN _skipped;
END $$;
""",
)
"""The one at index N takes a database from format N to N + 1."""
