// Package hostile tests a relay against those who break the rules: a peer with
// a valid key, strangers without one, and API clients that stall. All of them
// exist only on the simulated network.
//
// Each test keeps an honest peer busy beside the trouble, and fails if that
// peer is delayed or the relay's memory passes a bound.
package hostile
