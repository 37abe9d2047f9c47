package kv

import "slices"

// KeepIDs names the stores that are not to forget ids for their age, until the
// next call. Something that was cut short has yet to ask them what they took.
func (e *Engine) KeepIDs(subjects []string) { e.keepingIDs.Store(&subjects) }

// KeepsIDs reports whether [Engine.KeepIDs] has named the store.
func (s *Store) KeepsIDs() bool {
	subjects := s.engine.keepingIDs.Load()
	return subjects != nil && slices.Contains(*subjects, s.Subject())
}
