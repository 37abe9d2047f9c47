-- Who may read which collection: the relay's copy of its tenants' grants.
CREATE TABLE fedrelay.readers (
    tenant     text COLLATE "C",
    collection text COLLATE "C",
    PRIMARY KEY (tenant, collection)
);
CALL fedrelay.confine('fedrelay.readers');

-- The live records of the mirrored collections. A collection is no one tenant's, so
-- there is one copy, which each tenant sees as far as it may read.
CREATE TABLE fedrelay.records (
    collection text COLLATE "C",
    key        text COLLATE "C" CHECK (key <> ''),
    value      bytea NOT NULL,
    generation bigint NOT NULL CHECK (generation > 0),
    version    bigint NOT NULL CHECK (version >= 0),
    origin     text NOT NULL,
    key_id     bytea NOT NULL,  -- all that a tombstone says of its key
    pass       bigint NOT NULL, -- the reading of the feed that wrote it
    PRIMARY KEY (collection, key),
    UNIQUE (key_id, collection)
);
CREATE INDEX records_pass ON fedrelay.records (collection, pass);
ALTER TABLE fedrelay.records ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY reader ON fedrelay.records FOR SELECT
    USING (collection IN (SELECT r.collection FROM fedrelay.readers r WHERE r.tenant = (SELECT fedrelay.tenant())));

-- How far each collection's feed has been applied. A feed that is read again from its
-- start is a new pass, and sweeping lasts until the rows of earlier ones are gone.
CREATE TABLE fedrelay.mirrors (
    collection text COLLATE "C" PRIMARY KEY,
    cursor     text NOT NULL,
    pass       bigint NOT NULL CHECK (pass > 0),
    sweeping   boolean NOT NULL
);

INSERT INTO fedrelay.privileges VALUES
    ('app',   'SELECT ON fedrelay.records, fedrelay.readers'),
    ('relay', 'SELECT, INSERT, DELETE ON fedrelay.readers'),
    ('relay', 'SELECT, INSERT, UPDATE, DELETE ON fedrelay.records, fedrelay.mirrors');
