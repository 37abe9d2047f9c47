package tenant

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"github.com/fedrelay/fedrelay/internal/decision"
)

// A step's subject is the tenant, and its name a keyed hash of the operation id.
// Revocations are a kind of their own, so that there is always room for one.
const (
	issuedKind  decision.Kind = "tenant token"
	revokedKind decision.Kind = "revoked tenant"

	stepV1 = 1
)

// step is one change to a tenant, and all of its state afterwards.
type step struct {
	Format int `json:"format"`
	// Life counts the times that the name was added, and Serial the changes since.
	Life    int    `json:"life"`
	Serial  int    `json:"serial"`
	Revoked bool   `json:"revoked,omitempty"`
	Grants  Grants `json:"grants"`
	// Request is a digest of what was asked for.
	Request []byte `json:"request"`
	// Salt and the operation id, which is not stored, give the token of Hash.
	Salt []byte `json:"salt,omitempty"`
	Hash []byte `json:"hash,omitempty"`

	operation string
	time      time.Time
}

// compare orders a tenant's steps without a clock. As with records, the end of
// a life beats all else in it, whichever histories a restore has merged.
func (s step) compare(other step) int {
	ended := func(s step) int {
		if s.Revoked {
			return 1
		}
		return 0
	}
	return cmp.Or(cmp.Compare(s.Life, other.Life), cmp.Compare(ended(s), ended(other)),
		cmp.Compare(s.Serial, other.Serial), cmp.Compare(s.operation, other.operation))
}

func (s step) fact(name string) (f decision.Fact, err error) {
	f = decision.Fact{Kind: issuedKind, Subject: name, Name: s.operation}
	if s.Revoked {
		f.Kind = revokedKind
	}
	s.Format = stepV1
	f.Detail, err = json.Marshal(s)
	return f, err
}

func stepOf(f decision.Fact) (step, error) {
	s := step{operation: f.Name, time: f.Time}
	if err := json.Unmarshal(f.Detail, &s); err != nil || s.Format != stepV1 || !s.Revoked && len(s.Hash) != sha256.Size {
		return s, fmt.Errorf("the ledger has tenant %s in a format that this release does not know; run the release that wrote it", f.Subject)
	}
	return s, nil
}
