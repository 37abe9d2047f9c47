package pgtest

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
)

type planNode struct {
	Type      string     `json:"Node Type"`
	Table     string     `json:"Relation Name"`
	Rows      float64    `json:"Actual Rows"`
	Loops     float64    `json:"Actual Loops"`
	Filtered  float64    `json:"Rows Removed by Filter"`
	Rechecked float64    `json:"Rows Removed by Index Recheck"`
	Plans     []planNode `json:"Plans"`
}

// CheckPlan runs a statement as a role, rolls it back, and fails the test if any
// step of its plan handled more than maxRows. On a table much larger than that,
// this rules out a scan or a sort of it, whatever the planner calls them.
func (d *Database) CheckPlan(t testing.TB, role string, maxRows int, sql string, args ...any) {
	t.Helper()
	ctx := context.Background()
	conn := d.Connect(t, role)
	defer conn.Close(ctx)
	tx, err := conn.Begin(ctx)
	must(t, err)
	var plans []struct{ Plan planNode }
	must(t, tx.QueryRow(ctx, "EXPLAIN (ANALYZE, TIMING OFF, FORMAT JSON) "+sql, append([]any{pgx.QueryExecModeDescribeExec}, args...)...).Scan(&plans))
	must(t, tx.Rollback(ctx))
	for nodes := []planNode{plans[0].Plan}; len(nodes) > 0; nodes = append(nodes[1:], nodes[0].Plans...) {
		if n := nodes[0]; (n.Rows+n.Filtered+n.Rechecked)*n.Loops > float64(maxRows) {
			t.Errorf("%s\nhandles %.0f rows, and not at most %d, in: %s %s", sql, (n.Rows+n.Filtered+n.Rechecked)*n.Loops, maxRows, n.Type, n.Table)
		}
	}
}
