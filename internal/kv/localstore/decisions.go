package localstore

import (
	"github.com/fedrelay/fedrelay/internal/decision"
	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/kv"
)

// Decisions is a [decision.Store]. The ledger's has a store to itself, and its
// mirror shares the local one.
type Decisions struct {
	kv    *kv.Store
	names *keys.MAC
}

// NewDecisions returns the decisions in s.
func NewDecisions(s *kv.Store, ring *keys.Ring) *Decisions {
	return &Decisions{s, ring.MAC("decisions")}
}

// Decisions returns every fact. It does not create the store.
func (d *Decisions) Decisions() (all []decision.Fact, err error) {
	if exists, err := d.kv.Exists(); err != nil || !exists {
		return nil, err
	}
	err = d.kv.View(func(tx *kv.Tx) error {
		for _, value := range tx.Scan(kv.Key(decisionTable), kv.PrefixEnd(kv.Key(decisionTable))) {
			all = append(all, readFact(tx.Fields(value)))
		}
		return nil
	})
	return all, err
}

// AddDecisions durably adds those of the facts that the store lacks.
func (d *Decisions) AddDecisions(facts []decision.Fact) error {
	return d.kv.Update(func(tx *kv.Tx) error {
		for _, f := range facts {
			key := d.key(f)
			if _, ok := tx.Get(key); !ok {
				tx.Set(key, kv.Row{}.Text(string(f.Kind)).Text(f.Subject).Text(f.Name).Time(f.Time).Bytes(f.Detail))
			}
		}
		return nil
	})
}

func (d *Decisions) key(f decision.Fact) []byte {
	sum := d.names.Sum([]byte(f.Kind), []byte(f.Subject), []byte(f.Name))
	return append(kv.Key(decisionTable), sum[:]...)
}

func readFact(f *kv.Fields) decision.Fact {
	return decision.Fact{Kind: decision.Kind(f.Text()), Subject: f.Text(), Name: f.Text(), Time: f.Time(), Detail: f.Bytes()}
}
