// Package load puts messages through a pair of servers, times them from the
// sender's call to the consumer's receipt, and checks every one. It knows no
// product, so that all are measured by the same code.
package load

import (
	"context"
	"time"
)

// Poll is how long [Pair.Fetch] waits for a first message.
const Poll = 100 * time.Millisecond

// Message is a message, or a record with its key.
type Message struct {
	ID      string
	Payload []byte
}

// Pair is the two ends of a system under test.
type Pair interface {
	// Send hands a batch to the first end, and keeps none of its memory. The
	// producers call it concurrently.
	Send(ctx context.Context, mailbox int, batch []Message) error
	// Fetch acknowledges what it last returned, and returns the payloads that
	// have reached the second end since, if any do within Poll. One goroutine
	// calls it.
	Fetch(ctx context.Context) ([][]byte, error)
}

// Workload says what to send.
type Workload struct {
	// Size is the length of a payload, at least 32 bytes.
	Size int
	// Batch is the number of messages to a call.
	Batch int
	// Producers call at the same time, and spread their calls over Mailboxes.
	// Zero means one of either.
	Producers, Mailboxes int

	// Sending ends after Count messages or after Duration; set one.
	Count    int
	Duration time.Duration
	// Rate is the messages a second that the producers are scheduled to send.
	// Zero means as fast as they can.
	Rate float64
	// WindowBytes may be on their way from the start, for a link that holds much.
	WindowBytes int
	// Unordered lets messages overtake each other, as records may.
	Unordered bool
}

// lanes is the number of sequences. Each has one producer and one mailbox, so
// its messages must arrive in order.
func (w Workload) lanes() int { return max(w.Producers, w.Mailboxes) }

// Result is what one end of a flow saw.
type Result struct {
	Messages int
	// Elapsed runs from the start to the last message.
	Elapsed time.Duration
	// Timeline counts the messages of each Slot.
	Timeline []int
	// Latency is from when a message was due to be sent until its call returned,
	// at the sending end, or until it was fetched, at the other.
	Latency Histogram
}

// Slot is the resolution of a timeline.
const Slot = 100 * time.Millisecond

// Rate returns the messages a second.
func (r *Result) Rate() float64 { return float64(r.Messages) / r.Elapsed.Seconds() }

func (r *Result) count(messages int, elapsed time.Duration) {
	r.Messages, r.Elapsed = r.Messages+messages, elapsed
	slot := int(elapsed / Slot)
	for len(r.Timeline) <= slot {
		r.Timeline = append(r.Timeline, 0)
	}
	r.Timeline[slot] += messages
}
