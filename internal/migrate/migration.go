// Package migrate takes a store from one schema to the next: expand, migrate,
// contract. It knows no engine. T is an engine's write transaction.
//
// Until the operator finalizes, the previous release can still run. It does not
// keep up what a migration has added, so with its first write it withdraws the
// migration, which then starts over. models/upgrade.pml holds these rules.
package migrate

// First is the schema of a store that has had no migration.
const First = 1

// Migration is the way to one schema, for one sort of store.
//
// The store's own code has to work at every [Stage] of an online migration, and
// at all but Backfilling and Contracting of an offline one.
type Migration[T any] struct {
	// Needs is the schema that it leads to, and the first release that has it.
	Needs
	// Name tells it from another that a development build had in its place.
	Name string
	// Reversible says that, up to its contract, it writes only to the tables in
	// Adds. It then begins by itself. Any other waits until it is finalized.
	Reversible bool
	// Online says that the store may serve during it.
	Online bool
	// Growth is the space that it takes at most, in percent of the store's size.
	Growth int64
	Adds   []string

	// Any of the steps may be nil.
	Expand             func(T) error
	Backfill, Contract Step[T]
}

// Step does one chunk of work in a transaction. It returns where the next is to
// begin, or nil after the last.
type Step[T any] func(T, *Chunk) (next []byte, err error)

// A chunk is as much as a request may have to wait for.
const (
	chunkRows  = 1000
	chunkBytes = 1 << 20
)

// Chunk bounds the work of a [Step].
type Chunk struct {
	// From is the checkpoint, which is nil at first.
	From        []byte
	rows, bytes int
}

// Take counts a row of the given size, unless the chunk is full.
func (c *Chunk) Take(bytes int) bool {
	if c.rows == chunkRows || c.bytes >= chunkBytes {
		return false
	}
	c.rows, c.bytes = c.rows+1, c.bytes+bytes
	return true
}
