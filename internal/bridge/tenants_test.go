package bridge_test

import (
	"testing"

	"github.com/fedrelay/fedrelay/internal/postgres/pgtest"
)

func TestTenantComesFromTheRole(t *testing.T) {
	pgtest.Shared(t).BothWays(t, func(t *testing.T, d *pgtest.Database) {
		setUp(t, d)
		for role, want := range map[string]string{d.App: "", tenantRole(t, d, "shop"): "shop", d.Relay: "none"} {
			if got := pgtest.Column[string](t, d.Connect(t, role), "SELECT coalesce(fedrelay.tenant(), 'none')")[0]; got != want {
				t.Errorf("%s is the tenant %q, want %q", role, got, want)
			}
		}
	})
}
