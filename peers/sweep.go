package peers

import "time"

// The wall clock is held against the stores' deadlines at intervals, as a timer
// for each would not notice it jumping. With many peers the interval grows, so
// that an idle relay stays idle.
const (
	minSweepInterval = 250 * time.Millisecond
	sweepPerPeer     = 3 * time.Millisecond
)

// sweep keeps up every peer's store, a bounded step for each in turn.
func (n *Network) sweep() {
	failing := map[*Peer]bool{}
	for n.ctx.Err() == nil {
		again := false
		for _, p := range n.Peers() {
			p.meter.feed(p.counts.sample())
			more, err := p.store.Sweep(*p.Config())
			if again = again || more; err == nil {
				delete(failing, p)
			} else if !failing[p] {
				failing[p] = true
				p.log.Error("upkeep failed", "error", err)
			}
		}
		if !again {
			select {
			case <-n.ctx.Done():
			case <-time.After(max(minSweepInterval, sweepPerPeer*time.Duration(len(n.Peers())))):
			}
		}
	}
}
