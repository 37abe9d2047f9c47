package check

import (
	"slices"
	"strings"
	"time"
)

// Settings is the configuration that every relay has for every peer, as far as
// the promises depend on it. Start from [Defaults].
type Settings struct {
	// DedupWindow is that of the collections too.
	TTL, MaxTTL, DedupWindow time.Duration
	QueueMaxMessages         uint64
	MaxMessageBytes          int
	// Forbidden are the mailboxes that inbound.mailboxes leaves out.
	Forbidden []string
	// Spared are relays that no fault touches, nor the paths between them.
	Spared []string
	// Collections is by name.
	Collections map[string]Collection
}

// Defaults returns the settings of a relay whose files set nothing.
func Defaults() Settings {
	const day = 24 * time.Hour
	return Settings{TTL: 7 * day, MaxTTL: 30 * day, DedupWindow: day, QueueMaxMessages: 10_000_000, MaxMessageBytes: 1 << 20}
}

// Collection is what the members' files say of a collection. The merge of
// domain-merge must be set.
type Collection struct {
	Policy           string
	Writers, Readers []string
	Owned            bool
	RecoveryTimeout  time.Duration
	// Usurper, if set, is a reader whose own file calls it a writer. Nothing is
	// promised of its replica, and nothing that it writes may reach another.
	Usurper string
}

// members returns those that must end up identical.
func (c Collection) members() []string {
	return slices.DeleteFunc(slices.Concat(c.Writers, c.Readers), func(m string) bool { return m == c.Usurper })
}

func (c Collection) mayWrite(domain, key string) bool {
	return slices.Contains(c.Writers, domain) && (!c.Owned || strings.HasPrefix(key, domain+"/"))
}
