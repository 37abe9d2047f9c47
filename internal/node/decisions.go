package node

import (
	"fmt"

	"github.com/fedrelay/fedrelay/internal/decision"
	"github.com/fedrelay/fedrelay/internal/kv/localstore"
)

func (s *storage) decisionsIn(subject string) (decision.Store, error) {
	store, err := s.store(subject)
	if err != nil {
		return nil, err
	}
	return localstore.NewDecisions(store, s.ring), nil
}

// openDecisions brings the ledger's decisions and the data's up to each other.
func (s *storage) openDecisions() error {
	ledger, err := s.decisionsIn(decisionsSubject)
	if err != nil {
		return err
	}
	mirror, err := s.decisionsIn(localSubject)
	if err != nil {
		return err
	}
	if s.decisions, err = decision.Open(s.host.Now, ledger, mirror); err != nil {
		return fmt.Errorf("read what has been revoked and purged, from %s or %s: %w; if both are damaged, move them aside and restore a backup",
			s.dir(decisionsSubject), s.dir(localSubject), err)
	}
	return nil
}

// mergeDecisions adds the decisions in an unpacked backup to the relay's ledger.
func (s *storage) mergeDecisions(theirs *storage) error {
	from, err := theirs.decisionsIn(decisionsSubject)
	if err != nil {
		return err
	}
	to, err := s.decisionsIn(decisionsSubject)
	if err != nil {
		return err
	}
	if err := decision.Merge(to, from); err != nil {
		return fmt.Errorf("merge the backup's ledger into %s: %w; if that is damaged, move it aside and try again", s.dir(decisionsSubject), err)
	}
	return nil
}
