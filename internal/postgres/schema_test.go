package postgres_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/fedrelay/fedrelay/internal/migrate"
	"github.com/fedrelay/fedrelay/internal/postgres"
	"github.com/fedrelay/fedrelay/internal/postgres/pgtest"
)

// release has a migration for each statement. The third locks earlier releases out.
func release(statements ...string) postgres.Schema {
	s := postgres.Schema{Name: "s", Migrate: "migrate"}
	for i, sql := range statements {
		s.Migrations = append(s.Migrations, postgres.Migration{Name: "it's a step", SQL: sql, Needs: migrate.Needs{Schema: 1 + i/2*2, Release: "3.0"}})
	}
	return s
}

func TestMigrationsApplyOnceAndUnknownSchemasAreRefused(t *testing.T) {
	const first, second, third = "CREATE TABLE s.a ();", "CREATE TABLE s.b ();", "DROP TABLE s.a;"
	pgtest.Shared(t).BothWays(t, func(t *testing.T, d *pgtest.Database) {
		db := d.Open(t, d.Owner)
		check := func(s postgres.Schema) error { return db.Tx(t.Context(), "test", s.Check) }
		apply := func(s postgres.Schema, db *postgres.DB) error {
			_, _, err := s.Apply(t.Context(), db)
			return err
		}
		fails(t, check(release(first)), "has not been set up")
		fails(t, apply(release(first), d.Open(t, d.App)), "may not create")
		fails(t, apply(release(first), d.Open(t, pgtest.Superuser)), "binds no superuser")

		fails(t, apply(release(first, second+"SELECT 1/0"), db), "22012")
		fails(t, check(release(first, second)), "is at version 1")
		var runners errgroup.Group
		for range 4 {
			runners.Go(func() error { return apply(release(first, second), db) })
		}
		must(t, runners.Wait())
		must(t, check(release(first)))
		fails(t, check(release(first, third)), "is not the one that this release knows")

		d.Exec(t, d.Owner, release(first, second, third).Script(2))
		must(t, check(release(first, second, third)))
		fails(t, check(release(first, second)), `"3.0" or later`)
		fails(t, apply(release(first), db), `"3.0" or later`)
	})
}

func TestPowerfulRolesAreRefused(t *testing.T) {
	d, s := pgtest.Shared(t).Database(t), release("")
	_, _, err := s.Apply(t.Context(), d.Open(t, d.Owner))
	must(t, err)
	check := func(role string) error {
		return d.Open(t, role).Tx(t.Context(), "test", func(ctx context.Context, tx pgx.Tx) error { return s.CheckRole(ctx, tx, "") })
	}
	must(t, check(d.Relay))
	fails(t, check(d.Owner), "the owner")
	for i, c := range [][2]string{
		{"ALTER ROLE %s SUPERUSER", "a superuser"},
		{"ALTER ROLE %s BYPASSRLS", "row-level security"},
		{"GRANT " + d.Owner + " TO %s", "the owner"},
		{"GRANT pg_write_all_data TO %s", "every table"},
	} {
		role := d.Role(t, fmt.Sprint(i))
		d.Exec(t, pgtest.Superuser, fmt.Sprintf(c[0], role))
		fails(t, check(role), c[1])
	}
}
