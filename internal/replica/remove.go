package replica

import (
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// Describe returns a collection's status and its settings.
func (s *Set) Describe(name string) (*apiv1.GetCollectionResponse, error) {
	c, p, err := s.lookup(name)
	if err != nil {
		return nil, err
	}
	return &apiv1.GetCollectionResponse{
		Status: c.status(s.life, p), Writers: slices.Clone(p.Writers), Readers: slices.Clone(p.Readers),
		Owned: p.Owned, AllowRecreate: p.AllowRecreate, Merge: p.Merge, MaxBytes: uint64(p.MaxBytes),
	}, nil
}

// Remove takes a collection out of service, and calls destroy, after which its
// store must refuse the calls that are still under way. If it is configured
// again it is opened anew.
func (s *Set) Remove(name string, destroy func() error) error {
	s.configuring <- struct{}{}
	defer func() { <-s.configuring }()
	c := s.find(name)
	if c == nil {
		return destroy()
	}
	c.adopt(s.life, nil)
	s.reconfigured.Notify()
	if err := destroy(); err != nil {
		return err
	}
	c.removed.Store(true)
	c.stopKeeper()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.collections, name)
	return nil
}
