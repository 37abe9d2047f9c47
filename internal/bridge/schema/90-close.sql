-- PostgreSQL lets anyone call a new function, and the owner's default privileges
-- may have given away more.
DO $$
DECLARE
    other oid;
BEGIN
    FOR other IN
        SELECT 0::oid UNION
        SELECT grantee FROM pg_catalog.pg_default_acl, pg_catalog.aclexplode(defaclacl)
        WHERE pg_catalog.pg_get_userbyid(defaclrole) = current_user AND grantee <> defaclrole
    LOOP
        CALL fedrelay.strip(other);
    END LOOP;
END $$;
