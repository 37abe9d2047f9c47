-- What applications have committed, and the relay has yet to take. Rows are never
-- updated. A tenant's rows for one destination are taken in order of seq.
CREATE TABLE fedrelay.outbox (
    seq         bigint GENERATED ALWAYS AS IDENTITY,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    tenant      text COLLATE "C" NOT NULL,
    -- peers/DOMAIN or collections/NAME
    destination text COLLATE "C" NOT NULL,
    -- A message's own, or one made up for a put or a delete.
    id          text NOT NULL,
    mailbox     text,
    key         text,
    -- NULL for a delete.
    payload     bytea,
    headers     jsonb,
    ttl         interval,
    version     bigint,
    generation  bigint,
    PRIMARY KEY (tenant, destination, seq),
    CONSTRAINT message_or_mutation CHECK (CASE WHEN key IS NULL
        THEN starts_with(destination, 'peers/') AND num_nulls(mailbox, payload) = 0 AND num_nonnulls(version, generation) = 0
        ELSE starts_with(destination, 'collections/') AND num_nonnulls(mailbox, headers, ttl) = 0 END),
    CONSTRAINT payload_size CHECK (octet_length(payload) <= 2097152)
) WITH (
    -- Deleted rows are in the way of the next read, however many live ones follow.
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000
);
CALL fedrelay.confine('fedrelay.outbox');

-- What the relay has refused for good. It stays until an application deletes it.
CREATE TABLE fedrelay.failed (
    seq        bigint GENERATED ALWAYS AS IDENTITY,
    tenant     text COLLATE "C" NOT NULL,
    reason     text NOT NULL,
    detail     text NOT NULL,
    action     text NOT NULL CHECK (action IN ('send', 'put', 'delete')),
    to_domain  text,
    mailbox    text,
    id         text,
    collection text,
    key        text,
    payload    bytea,
    headers    jsonb,
    ttl        interval,
    version    bigint,
    generation bigint,
    created_at timestamptz NOT NULL,
    failed_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (tenant, seq)
);
CALL fedrelay.confine('fedrelay.failed');

-- One row, which changes with each batch that leaves the outbox. The relay keeps
-- the count too, so a lower one here shows that the database was restored.
CREATE TABLE fedrelay.outbox_mark (
    one              boolean PRIMARY KEY DEFAULT true CHECK (one),
    batches          bigint NOT NULL DEFAULT 0 CHECK (batches >= 0),
    -- By the relay's clock, no row of the outbox was taken before this.
    untaken_until    timestamptz NOT NULL DEFAULT 'epoch',
    -- After a restore, rows created up to restored_through may have been taken
    -- already, but not before restored_from.
    restored_through timestamptz,
    restored_from    timestamptz,
    CHECK ((restored_through IS NULL) = (restored_from IS NULL))
);
INSERT INTO fedrelay.outbox_mark DEFAULT VALUES;

-- Fails the caller's transaction, if there is a fault. That never quotes a value,
-- as it goes into the server's log.
CREATE FUNCTION fedrelay.refuse(fault text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE USING MESSAGE = fault, ERRCODE = CASE split_part(fault, ':', 1)
        WHEN 'FORBIDDEN' THEN 'insufficient_privilege' ELSE 'invalid_parameter_value' END;
END $$;

CREATE FUNCTION fedrelay.headers_fault(headers jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(headers) <> 'object' THEN
        RETURN 'INVALID: headers must be a JSON object, such as {"type": "order"}';
    END IF;
    RETURN (SELECT CASE
        WHEN bool_or(jsonb_typeof(value) <> 'string') THEN
            'INVALID: the value of each header must be a JSON string'
        WHEN count(*) > 64 THEN
            'TOO_LARGE: there are more than 64 headers; move some into the payload'
        WHEN sum(length(convert_to(key || (value #>> '{}'), 'UTF8'))) > 16384 THEN
            'TOO_LARGE: the headers are over the limit of 16 KiB; move some into the payload'
        END FROM jsonb_each(headers));
END $$;

CREATE FUNCTION fedrelay.send(
    to_domain text, mailbox text, id text, payload bytea, headers jsonb DEFAULT NULL, ttl interval DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := fedrelay.tenant();
    -- Spellings of a domain must share a destination, to keep their order.
    peer   text := lower(to_domain COLLATE "C");
    fault  text := CASE
        WHEN caller IS NULL THEN
            'FORBIDDEN: this role has no tenant; give it one with: fedrelay postgres grant --app ROLE'
        WHEN peer IS NULL OR length(convert_to(rtrim(peer, '.'), 'UTF8')) > 240
            OR peer COLLATE "C" !~ '^((?!-)([a-z0-9-]|[^\x01-\x7f])+(?<!-)(\.|$))+$'
            OR length(peer) > 63 AND peer ~ '[^.]{64}' THEN
            'INVALID: to_domain is not a domain name; write one such as b.example'
        WHEN mailbox IS NULL OR length(mailbox) > 200 OR mailbox COLLATE "C" !~ '^[!-)+-~]+$' THEN
            'INVALID: a mailbox name has 1 to 200 printable ASCII characters, without spaces or *'
        WHEN id IS NULL OR id = '' THEN
            'INVALID: a message has no id; give each one an id of its own'
        WHEN length(convert_to(id, 'UTF8')) > 256 THEN
            'TOO_LARGE: the id is over the limit of 256 bytes; shorten or hash it'
        WHEN payload IS NULL THEN
            'INVALID: the payload is NULL; for an empty one give '''''
        WHEN length(payload) > 2097152 THEN
            'TOO_LARGE: the payload is over the limit of 2 MiB; split it'
        WHEN extract(epoch FROM ttl) NOT BETWEEN 0.001 AND 36500 * 86400.0 THEN
            'INVALID: give a ttl from 1 millisecond to 36500 days, or leave it out'
        WHEN headers IS NOT NULL THEN fedrelay.headers_fault(headers)
    END;
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM fedrelay.refuse(fault);
    END IF;
    INSERT INTO fedrelay.outbox (tenant, destination, id, mailbox, payload, headers, ttl)
    VALUES (caller, 'peers/' || rtrim(peer, '.'), id, mailbox, payload, headers, ttl);
END $$;

-- A put, or with a NULL value a delete.
CREATE FUNCTION fedrelay.mutate(collection text, key text, value bytea, version bigint, generation bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := fedrelay.tenant();
    fault  text := CASE
        WHEN caller IS NULL THEN
            'FORBIDDEN: this role has no tenant; give it one with: fedrelay postgres grant --app ROLE'
        WHEN collection IS NULL OR length(collection) > 100 OR collection COLLATE "C" !~ '^[a-z0-9][a-z0-9._-]*$' THEN
            'INVALID: a collection name has up to 100 of a-z 0-9 . _ - and starts with a letter or digit'
        WHEN key IS NULL OR key = '' THEN
            'INVALID: a key is required'
        WHEN length(convert_to(key, 'UTF8')) > 1024 THEN
            'TOO_LARGE: the key is over the limit of 1 KiB; shorten or hash it'
        WHEN length(value) > 2097152 THEN
            'TOO_LARGE: the value is over the limit of 2 MiB; split it'
        WHEN version < 1 OR generation < 1 THEN
            'INVALID: versions and generations count from 1; give such a one, or leave it out'
    END;
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM fedrelay.refuse(fault);
    END IF;
    -- The id is not seq, which a restored database gives out again.
    INSERT INTO fedrelay.outbox (tenant, destination, id, key, payload, version, generation)
    VALUES (caller, 'collections/' || collection, gen_random_uuid(), key, value, version, generation);
END $$;

CREATE FUNCTION fedrelay.put(
    collection text, key text, value bytea, version bigint DEFAULT NULL, generation bigint DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value IS NULL THEN
        PERFORM fedrelay.refuse('INVALID: the value is NULL; for an empty one give '''', or use fedrelay.delete');
    END IF;
    PERFORM fedrelay.mutate(collection, key, value, version, generation);
END $$;

CREATE FUNCTION fedrelay.delete(collection text, key text, generation bigint DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM fedrelay.mutate(collection, key, NULL, NULL, generation);
END $$;

INSERT INTO fedrelay.privileges VALUES
    ('app',   'EXECUTE ON FUNCTION fedrelay.send, fedrelay.put, fedrelay.delete'),
    ('app',   'SELECT ON fedrelay.outbox'),
    ('app',   'SELECT, DELETE ON fedrelay.failed'),
    ('relay', 'SELECT, DELETE ON fedrelay.outbox'),
    ('relay', 'INSERT ON fedrelay.failed'),
    ('relay', 'SELECT, UPDATE ON fedrelay.outbox_mark');
