package peers

import "time"

// sweepInterval is how often the wall clock is held against the stores'
// deadlines. A timer for each would not notice that clock jumping.
const sweepInterval = 250 * time.Millisecond

// sweep keeps up every peer's store, a bounded step for each in turn.
func (n *Network) sweep() {
	tick := time.NewTicker(sweepInterval)
	defer tick.Stop()
	failing := map[*Peer]bool{}
	for n.ctx.Err() == nil {
		again := false
		for _, p := range n.Peers() {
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
			case <-tick.C:
			}
		}
	}
}
