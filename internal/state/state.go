// Package state is the vocabulary in which each kind of durable state is
// declared. The declarations stand beside the code that owns them, and whatever
// treats all state alike, such as backups and the inventory, goes by them.
package state

import (
	"errors"
	"fmt"
	"slices"
)

// Kind declares one kind of durable state.
type Kind struct {
	// Name is unique in a relay. Exports hold it, so it never changes.
	Name string
	// Owner is the part of the relay that alone writes it.
	Owner       string
	Authority   Authority
	Consistency Consistency
	Encryption  Encryption
	// Retention says, for an operator, how long it is kept.
	Retention string
	BackedUp  bool
	// Format is the version of its keys and values, from 1.
	Format int
	Needs  []Capability
}

// Authority says what it means to lose some state.
type Authority string

const (
	// Authoritative state is the only copy that this relay has.
	Authoritative Authority = "authoritative"
	// Derived state is computed from other state in the same store.
	Derived Authority = "derived"
	// Rebuildable state comes back from another store or from peers.
	Rebuildable Authority = "rebuildable"
	// Ephemeral state is useful while it lasts, and no promise rests on it.
	Ephemeral Authority = "ephemeral"
)

// Consistency says when a change is durable.
type Consistency string

const (
	// Synced changes are durable before anything is answered, shipped or shown.
	Synced Consistency = "synced"
	// Trailing changes are durable within a second.
	Trailing Consistency = "trailing"
	// Replaced files are written aside, synced and renamed.
	Replaced Consistency = "replaced"
)

// Encryption says what someone who has the files, but not the master key, sees.
type Encryption string

const (
	// Sealed values are encrypted, under keys that are counters, times or keyed hashes.
	Sealed Encryption = "sealed"
	// KeysOnly state has such keys and no values.
	KeysOnly Encryption = "keys-only"
	// Wrapped state is itself a key, encrypted under another.
	Wrapped Encryption = "wrapped"
	// Clear state is protected by file permissions alone.
	Clear Encryption = "clear"
)

// Capability is something that an engine can do.
type Capability string

const (
	// Durable is a commit that survives a power cut.
	Durable Capability = "durable"
	// Atomic is a commit of many rows, all or none.
	Atomic Capability = "atomic"
	// Ordered is a read of a range of keys, in order.
	Ordered Capability = "ordered"
	// Snapshot is a read of one instant, beside a writer.
	Snapshot Capability = "snapshot"
)

// Engine is something that keeps state.
type Engine struct {
	Name   string
	Offers []Capability
}

// Admit returns an error for each capability that k needs and the engine lacks.
func (e Engine) Admit(k Kind) (err error) {
	for _, need := range k.Needs {
		if !slices.Contains(e.Offers, need) {
			err = errors.Join(err, fmt.Errorf("the engine %s cannot keep %s, which needs the capability %q; use an engine that has it",
				e.Name, k.Name, need))
		}
	}
	return err
}
