package hostile

import (
	"crypto/tls"
	"strings"
	"testing"
	"time"
)

func TestUnknownKeysGetNothingAndChangeNothing(t *testing.T) {
	play(t, "", func(s *stage) {
		stranger := newRogue(s.World, "stranger.example", s.victim)
		defer stranger.leave()
		logged, disk := len(s.Log()), s.ofRogue().GetDiskBytes()
		for i := range 300 {
			name := []string{stranger.domain, s.honest.Domain, s.rogue.domain}[i%3]
			stranger.poseAs(name)
			stranger.hello.Domain = name
			if _, err := stranger.tryLink(); err == nil {
				s.T.Fatalf("a stranger posing as %s got a hello", name)
			}
		}
		same(s, "the honest peer's error", s.victim.Peer(s.honest).GetLastError(), "")
		same(s, "failures of a peer whose name was used", s.ofRogue().GetFailures(), 0)
		same(s, "its store", s.ofRogue().GetDiskBytes(), disk)
		same(s, "incidents, one for each name of a peer", len(s.victim.Status().GetIncidents()), 2)
		same(s, "lines logged", strings.Count(string(s.Log()[logged:]), "\n"), 2)
	})
}

// The stranger proves its address, and then leaves more handshakes half done
// than the relay has room for.
func TestHalfDoneHandshakesLeaveRoomForPeers(t *testing.T) {
	play(t, "", func(s *stage) {
		stranger := newRogue(s.World, "stranger.example", s.victim)
		defer stranger.leave()
		stranger.tls.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			<-stranger.ctx.Done()
			return nil, stranger.ctx.Err()
		}
		for range 1100 {
			stranger.workers.Go(func() { _, _ = stranger.dial() })
			time.Sleep(time.Millisecond)
		}

		newcomer := s.NewRelay("newcomer.example")
		card := newcomer.Card()
		card.Addresses = nil // It is behind a firewall, so the victim cannot dial it.
		s.victim.SetCard(card, "")
		newcomer.SetPeer(s.victim, "")
		newcomer.Start()
		s.Within(time.Second, "a peer gets in", func() bool { return s.victim.Peer(newcomer).GetState() == "connected" })
	})
}
