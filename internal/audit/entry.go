// Package audit keeps the log of what operators have done to a relay.
//
// Each entry holds the hash of the one before it, so an edit or a removal breaks
// the chain. The last entry has no successor to vouch for it, and is marked in
// the ledger, which no restore replaces.
package audit

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Who acts without a token. No tenant can have such a name.
const (
	// Command is one that was run on the directory of a stopped relay.
	Command = "(command)"
	// Process is SIGHUP, or the program that embeds the relay.
	Process = "(process)"
	// Relay is the relay itself, for what it found that somebody had done.
	Relay = "(relay)"
)

// The actions of the entries that the log makes by itself.
const (
	failedAction   = "Failed"
	gapAction      = "Gap"
	lostAction     = "Lost"
	settingsAction = "Configure"
)

// maxDetailBytes bounds an entry, whose other fields are names.
const maxDetailBytes = 1024

// Event is something that was done. It must hold no user content and no secret.
type Event struct {
	// Actor is the name of a token, or says why there was none.
	Actor  string
	Action string
	Detail string
}

// Entry is an event in its place in the chain.
type Entry struct {
	// Number rises, and skips those of entries that were lost.
	Number   uint64
	Previous Link
	Time     time.Time
	Event
}

// Link names an entry, and with it all that came before. The zero link is the
// start of a log.
type Link struct {
	Number uint64
	Hash   [sha256.Size]byte
}

// Link hashes the entry.
func (e Entry) Link() Link {
	b := append(binary.BigEndian.AppendUint64(nil, e.Previous.Number), e.Previous.Hash[:]...)
	b = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, e.Number), uint64(e.Time.UnixMicro()))
	for _, text := range [...]string{e.Actor, e.Action, e.Detail} {
		b = append(binary.BigEndian.AppendUint64(b, uint64(len(text))), text...)
	}
	return Link{e.Number, sha256.Sum256(b)}
}

func (l Link) String() string { return fmt.Sprintf("%d:%x", l.Number, l.Hash) }

// ParseLink reads what [Link.String] wrote.
func ParseLink(text string) (Link, error) {
	number, digits, _ := strings.Cut(text, ":")
	n, numberErr := strconv.ParseUint(number, 10, 64)
	hash, hashErr := hex.DecodeString(digits)
	if numberErr != nil || hashErr != nil || len(hash) != sha256.Size {
		return Link{}, errors.New(`it is not a number, a colon and 64 hex digits; give one that "fedrelay audit verify" printed`)
	}
	return Link{n, [sha256.Size]byte(hash)}, nil
}

// after returns the entry for an event, with the given number.
func (e Event) after(previous Link, number uint64, now time.Time) Entry {
	if len(e.Detail) > maxDetailBytes {
		e.Detail = e.Detail[:maxDetailBytes-len("...")] + "..."
	}
	e.Detail = strings.ToValidUTF8(e.Detail, "")
	return Entry{number, previous, now.UTC().Truncate(time.Microsecond), e}
}

func span(first, last uint64) string {
	if first == last {
		return fmt.Sprintf("entry %d is", first)
	}
	return fmt.Sprintf("entries %d to %d are", first, last)
}
