package config

import (
	"crypto/ed25519"
	"errors"
	"maps"
	"math"

	"github.com/fedrelay/fedrelay/internal/tomlfile"
)

// Card is what one operator gives another: all that is needed to reach a
// relay, and to recognise it.
type Card struct {
	Domain    string
	Addresses []string
	Keys      []ed25519.PublicKey
}

// ParseCard reads a card; errors call it name. Whatever else the text holds is
// left out, as a peer has no say in the limits that are set on it.
func ParseCard(name string, text []byte) (Card, error) {
	f, err := tomlfile.Parse(name, text)
	if err != nil {
		return Card{}, err
	}
	var p Peer
	if err := f.Pick(p.cardFields()); err != nil {
		return Card{}, err
	}
	return Card{p.Domain, p.Addresses, p.Keys}, p.checkCard(f)
}

// peerLoader adds the files in peers/ to a relay.
type peerLoader struct {
	relay     *Relay
	defaults  Peer
	keyOwners map[string]string // domain by key
}

func (l peerLoader) add(name string, f *tomlfile.File) error {
	r, p := l.relay, l.defaults
	fields := p.cardFields()
	maps.Copy(fields, p.tuningFields(""))
	if f.Has("ca") {
		return f.Errorf("ca", `certificate authorities are not supported; remove this, and pin the keys from the peer's "fedrelay card"`)
	}
	if err := f.Decode(fields); err != nil {
		return err
	}
	if err := errors.Join(p.checkCard(f), p.checkTuning(f, "")); err != nil {
		return err
	}
	if named, _ := ParseDomain(name); named != p.Domain {
		return f.Errorf("domain", "%s is not what the file is called; rename it to %[1]s.toml, or remove it if it is a copy", p.Domain)
	}
	if p.Domain == r.Domain {
		return f.Errorf("domain", "%s is this relay's own domain; a peer is another relay", p.Domain)
	}
	if _, twice := r.Peers[p.Domain]; twice {
		return f.Errorf("domain", "%s has another file, with its name spelled differently; keep one", p.Domain)
	}
	// A key is all that tells who is at the other end of a link.
	for _, key := range p.Keys {
		if owner, taken := l.keyOwners[string(key)]; taken && owner != p.Domain {
			return f.Errorf("keys", "%s is also the key of %s; each domain needs a key of its own", FormatKey(key), owner)
		}
		l.keyOwners[string(key)] = p.Domain
	}
	r.Peers[p.Domain] = p
	return nil
}

func (p *Peer) cardFields() tomlfile.Fields {
	return tomlfile.Fields{
		"domain":    text(&p.Domain, ParseDomain),
		"addresses": list(&p.Addresses, dialAddress),
		"keys":      list(&p.Keys, parseKey),
	}
}

func (p *Peer) tuningFields(prefix string) tomlfile.Fields {
	return tomlfile.Fields{
		prefix + "queue.max_messages":           count(&p.Queue.MaxMessages, maxAmount),
		prefix + "queue.max_bytes":              size(&p.Queue.MaxBytes, 1, maxAmount),
		prefix + "queue.ttl":                    duration(&p.Queue.TTL),
		prefix + "queue.dedup_window":           duration(&p.Queue.DedupWindow),
		prefix + "queue.dedup_max_ids":          count(&p.Queue.DedupMaxIDs, maxAmount),
		prefix + "queue.dead_letter_ttl":        duration(&p.Queue.DeadLetterTTL),
		prefix + "queue.dead_letter_max_bytes":  size(&p.Queue.DeadLetterMaxBytes, 1, maxAmount),
		prefix + "batch.max_messages":           count(&p.Batch.MaxMessages, 10_000),
		prefix + "batch.max_bytes":              size(&p.Batch.MaxBytes, 1, 8*mib),
		prefix + "batch.in_flight":              count(&p.Batch.InFlight, 256),
		prefix + "retry.initial":                duration(&p.Retry.Initial),
		prefix + "retry.max":                    duration(&p.Retry.Max),
		prefix + "retry.timeout":                duration(&p.Retry.Timeout),
		prefix + "breaker.failures":             count(&p.Breaker.Failures, math.MaxInt32),
		prefix + "inbound.mailboxes":            list(&p.Inbound.Mailboxes, ParsePattern),
		prefix + "inbound.max_message_bytes":    size(&p.Inbound.MaxMessageBytes, 1, 2*mib),
		prefix + "inbound.mailbox_max_messages": count(&p.Inbound.MailboxMaxMessages, maxAmount),
		prefix + "inbound.max_bytes":            size(&p.Inbound.MaxBytes, 1, maxAmount),
		prefix + "inbound.max_ttl":              duration(&p.Inbound.MaxTTL),
	}
}

// checkCard lets keys be an empty list, which is how a peer's last key is revoked.
func (p *Peer) checkCard(f *tomlfile.File) error {
	switch {
	case p.Domain == "":
		return f.Errorf("domain", `is missing; start from what "fedrelay card" prints at the peer`)
	case !f.Has("keys"):
		return f.Errorf("keys", `is missing; copy it from what "fedrelay card" prints at the peer`)
	}
	return nil
}

func (p *Peer) checkTuning(f *tomlfile.File, prefix string) error {
	if p.Retry.Initial > p.Retry.Max {
		return f.Errorf(prefix+"retry.initial", "%v is above retry.max, %v; lower the one or raise the other", p.Retry.Initial, p.Retry.Max)
	}
	return nil
}
