-- Messages that have arrived, until an application deletes them. Within a mailbox,
-- seq has each sender's in the order in which they were sent.
CREATE TABLE fedrelay.inbox (
    tenant      text COLLATE "C" NOT NULL,
    seq         bigint GENERATED ALWAYS AS IDENTITY,
    from_domain text NOT NULL,
    from_tenant text NOT NULL,
    mailbox     text COLLATE "C" NOT NULL,
    id          text NOT NULL CHECK (id <> ''),
    payload     bytea NOT NULL,
    headers     jsonb NOT NULL CHECK (jsonb_typeof(headers) = 'object'),
    sent_at     timestamptz NOT NULL,
    size        integer NOT NULL CHECK (size > 0), -- what it counts for in inbox_max_bytes
    PRIMARY KEY (tenant, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX inbox_mailbox ON fedrelay.inbox (tenant, mailbox, seq);
CALL fedrelay.confine('fedrelay.inbox');

-- FOR UPDATE needs the right to update some column. This keeps that right to locking.
CREATE POLICY unchanged ON fedrelay.inbox AS RESTRICTIVE FOR UPDATE USING (true) WITH CHECK (false);

-- A mark for each message that was put in the inbox. It outlives the row, so that a
-- message which the relay offers again is not put there twice.
CREATE TABLE fedrelay.delivered (
    tenant text COLLATE "C",
    mark   bytea CHECK (length(mark) = 24),
    PRIMARY KEY (tenant, mark)
);
CALL fedrelay.confine('fedrelay.delivered');

-- The marks that each transaction made, so that the oldest can be forgotten. That is
-- only once the relay has acknowledged the messages, and cleared their receipts.
CREATE TABLE fedrelay.handovers (
    tenant   text COLLATE "C",
    up_to    bigint, -- how many messages the tenant has had, with these
    marks    bytea[] NOT NULL CHECK (cardinality(marks) BETWEEN 1 AND up_to),
    receipts text[],
    PRIMARY KEY (tenant, up_to)
);
-- Compressing them would take longer than all the rest.
ALTER TABLE fedrelay.handovers ALTER marks SET STORAGE EXTERNAL, ALTER receipts SET STORAGE EXTERNAL;
CREATE INDEX handovers_open ON fedrelay.handovers (tenant, up_to) WHERE receipts IS NOT NULL;
CALL fedrelay.confine('fedrelay.handovers');

INSERT INTO fedrelay.privileges VALUES
    ('app',   'SELECT, DELETE, UPDATE (size) ON fedrelay.inbox'),
    ('relay', 'INSERT, SELECT (tenant, mailbox, size) ON fedrelay.inbox'),
    ('relay', 'SELECT, INSERT, DELETE ON fedrelay.delivered'),
    ('relay', 'SELECT, INSERT, DELETE, UPDATE (receipts) ON fedrelay.handovers');
