-- Who may use the schema. An application's role acts as a tenant, where '' is the
-- relay's default one. A relay's role has no tenant, and reaches every row.
CREATE TABLE fedrelay.roles (
    role   name PRIMARY KEY,
    kind   text NOT NULL CHECK (kind IN ('app', 'relay')),
    tenant text COLLATE "C" CHECK (tenant ~ '^([a-z0-9][a-z0-9._-]{0,99})?$'),
    CHECK ((kind = 'app') = (tenant IS NOT NULL))
);

-- What each kind of role is granted, in the words that follow GRANT.
CREATE TABLE fedrelay.privileges (
    kind      text CHECK (kind IN ('app', 'relay')),
    privilege text,
    PRIMARY KEY (kind, privilege)
);

-- The caller's tenant, or NULL. The caller is the role that logged in, or the one
-- that it became with SET ROLE, which PostgreSQL allows only to members. A role
-- that was granted nothing itself has the tenant of its groups, if they agree.
CREATE FUNCTION fedrelay.tenant() RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- current_user would be this function's owner.
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    result text;
BEGIN
    SELECT r.tenant INTO result FROM fedrelay.roles r WHERE r.role = caller;
    IF NOT FOUND THEN
        SELECT min(r.tenant) INTO result
        FROM fedrelay.roles r JOIN pg_roles g ON g.rolname = r.role
        WHERE pg_has_role(caller, g.oid, 'USAGE')
        HAVING count(DISTINCT r.tenant) = 1;
    END IF;
    RETURN result;
END $$;

-- Keeps every role to the rows of its own tenant in a table. That holds for the
-- owner too, and so inside the functions that run with the owner's rights.
CREATE PROCEDURE fedrelay.confine(tab regclass)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', tab);
    EXECUTE format('CREATE POLICY tenant ON %s USING (tenant = (SELECT fedrelay.tenant()))', tab);
END $$;

-- Takes from a role, or from PUBLIC, all that it has in the schema.
CREATE PROCEDURE fedrelay.strip(grantee oid)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    objects text;
BEGIN
    FOREACH objects IN ARRAY ARRAY['ALL TABLES IN', 'ALL SEQUENCES IN', 'ALL ROUTINES IN', ''] LOOP
        EXECUTE format('REVOKE ALL ON %s SCHEMA fedrelay FROM %s CASCADE', objects,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END);
    END LOOP;
END $$;

-- Gives each role in fedrelay.roles the privileges of its kind, and no others.
CREATE PROCEDURE fedrelay.apply_grants()
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r      record;
    what   text;
    tab    regclass;
    relays oid[];
BEGIN
    DELETE FROM fedrelay.roles WHERE role NOT IN (SELECT rolname FROM pg_roles);
    FOR r IN SELECT g.oid, role, kind FROM fedrelay.roles JOIN pg_roles g ON g.rolname = role LOOP
        CALL fedrelay.strip(r.oid);
        FOR what IN SELECT privilege FROM fedrelay.privileges WHERE kind = r.kind LOOP
            EXECUTE format('GRANT %s TO %I', what, r.role);
        END LOOP;
    END LOOP;

    -- A policy that names the relays leaves the applications' one a plain
    -- comparison, which an index can serve. Changing it locks the table.
    SELECT array_agg(g.oid ORDER BY g.oid) INTO relays FROM fedrelay.roles JOIN pg_roles g ON g.rolname = role WHERE kind = 'relay';
    FOR tab IN
        SELECT c.oid FROM pg_class c LEFT JOIN pg_policy p ON p.polrelid = c.oid AND p.polname = 'relay'
        WHERE c.relnamespace = 'fedrelay'::regnamespace AND c.relrowsecurity AND p.polroles IS DISTINCT FROM relays
    LOOP
        EXECUTE format('DROP POLICY IF EXISTS relay ON %s', tab);
        IF relays IS NOT NULL THEN
            EXECUTE format('CREATE POLICY relay ON %s TO %s USING (true)', tab, array_to_string(relays::regrole[], ', '));
        END IF;
    END LOOP;
END $$;

INSERT INTO fedrelay.privileges VALUES
    ('app',   'USAGE ON SCHEMA fedrelay'),
    ('app',   'EXECUTE ON FUNCTION fedrelay.tenant'),
    ('relay', 'USAGE ON SCHEMA fedrelay'),
    ('relay', 'EXECUTE ON FUNCTION fedrelay.tenant'),
    ('relay', 'SELECT ON fedrelay.migrations, fedrelay.roles');
