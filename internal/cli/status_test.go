package cli

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func TestStatusOfAThousandPeersPutsTroubleFirst(t *testing.T) {
	status := &apiv1.StatusResponse{Problems: []*apiv1.Problem{{Subject: "peers/900.example", Cause: "it said \x1b[2J", Fix: "a\nb", NeedsPerson: true}}}
	for i := range 1000 {
		status.Peers = append(status.Peers, &apiv1.PeerStatus{Domain: fmt.Sprint(i, ".example"), Health: "ok"})
	}
	status.Peers[900].Health = "stuck"
	text := formatStatus(status, time.Now(), false)
	for _, want := range []string{"999 ok, 0 degraded, 1 stuck", `it said \x1b[2J`, `Fix: a\nb`, "HEALTH\n900.example ", "and 980 more"} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
	if short, all := strings.Count(text, "\n"), strings.Count(formatStatus(status, time.Now(), true), "\n"); short > 30 || all < 1000 {
		t.Errorf("%d lines, and %d with --all", short, all)
	}
}

func TestCropCountsLinesThatWrap(t *testing.T) {
	if got := crop("abcd\n\nabcde\nx\n", 4, 4); got != "abcd\n\nabcde\n" {
		t.Errorf("got %q", got)
	}
}
