package migrate

import (
	"fmt"
	"slices"
	"strings"
)

// Needs is a schema, and the first release that has it.
type Needs struct {
	Schema  int    `json:"schema"`
	Release string `json:"release"`
}

// Admit refuses a store with these needs to a release whose newest schema is given.
func (n Needs) Admit(store string, newest int) error {
	if n.Schema > newest {
		return &TooNewError{store, n, newest}
	}
	return nil
}

// TooNewError is a store that only a later release can open. It is not damaged.
type TooNewError struct {
	Store  string
	Needs  Needs
	Newest int
}

func (e *TooNewError) Error() string {
	return fmt.Sprintf("the store %s has schema %d, and this release knows up to %d; it needs fedrelay %s or later",
		e.Store, e.Needs.Schema, e.Newest, e.Needs.Release)
}

// Stage is how far a store has come in a migration, and so tells its code which
// form of the data to read and to write.
type Stage string

// The stages, in order.
const (
	Waiting     Stage = "waiting"     // Only the old form exists.
	Backfilling Stage = "backfilling" // Write both, and read the old.
	Backfilled  Stage = "backfilled"  // Write both, and read either.
	Contracting Stage = "contracting" // Use the new, while the old is deleted.
	Done        Stage = "done"        // Only the new form exists.
)

// Journal is a store's account of its migrations. An engine commits it together
// with the work that it tells of. Earlier releases read it too, so its JSON may
// gain fields and never changes one. The zero value is at the first schema.
type Journal struct {
	// Needs is what it takes to open the store. It never goes down, and every
	// migration up to it is final.
	Needs Needs `json:"needs"`
	// Done is the schema of the last migration that has ended.
	Done  int       `json:"done"`
	Doing *Progress `json:"doing,omitempty"`
}

// Progress is a migration that has begun.
type Progress struct {
	Schema     int      `json:"schema"`
	Name       string   `json:"name"`
	Adds       []string `json:"adds"`
	Stage      Stage    `json:"stage"`
	Checkpoint []byte   `json:"checkpoint"`
	Rows       int64    `json:"rows"`
	// Failure is why the last step failed, if it did.
	Failure string `json:"failure"`
}

// Stage returns that of the store's migration to a schema.
func (j Journal) Stage(schema int) Stage {
	switch {
	case schema <= j.Done:
		return Done
	case j.Doing != nil && j.Doing.Schema == schema:
		return j.Doing.Stage
	}
	return Waiting
}

// Added reports whether a key is in a table that the migration under way has added.
func (j Journal) Added(key []byte) bool {
	return j.Doing != nil && slices.ContainsFunc(j.Doing.Adds, func(table string) bool { return strings.HasPrefix(string(key), table) })
}

// Tentative reports whether a migration has begun that is not final. The store is
// then whole without it: without Doing, and without the tables that it added.
func (j Journal) Tentative() bool { return j.Doing != nil && j.Doing.Schema > j.Needs.Schema }

// Require makes every migration up to a schema final.
func (j *Journal) Require(n Needs) {
	if n.Schema > j.Needs.Schema {
		j.Needs = n
	}
}

// List is the migrations that a release has for one sort of store, in order.
type List[T any] []Migration[T]

// Left returns those that a store has not ended.
func (l List[T]) Left(j Journal) List[T] {
	for len(l) > 0 && l[0].Schema <= j.Done {
		l = l[1:]
	}
	return l
}

// Born returns the journal of a new store, in a relay that has finalized a schema.
func (l List[T]) Born(final int) (j Journal) {
	for _, m := range l {
		if m.Schema <= final {
			j = Journal{Needs: m.Needs, Done: m.Schema}
		}
	}
	return j
}

// knows reports whether the migration under way, if any, is this release's.
func (l List[T]) knows(j Journal) bool {
	left := l.Left(j)
	return j.Doing == nil || len(left) > 0 && left[0].Schema == j.Doing.Schema && left[0].Name == j.Doing.Name
}

// MustWithdraw reports whether a write by this release would leave behind what a
// migration has added. The engine then deletes those tables and Doing, in the
// same commit as that write or an earlier one.
func (l List[T]) MustWithdraw(j Journal) bool { return j.Tentative() && !l.knows(j) }

// Halted reports whether the store's own code can make no sense of it as it is.
func (l List[T]) Halted(j Journal) bool {
	if j.Doing == nil || l.MustWithdraw(j) {
		return false
	}
	return !l.knows(j) || !l.Left(j)[0].Online && j.Doing.Stage != Backfilled
}
