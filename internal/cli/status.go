package cli

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a *app) status() *cobra.Command {
	return &cobra.Command{
		Use:     "status",
		Short:   "Show peers, collections and incidents",
		Example: "  fedrelay status\n  fedrelay status --json | jq '.peers[] | select(.queued > 0)'",
		Args:    cobra.NoArgs,
		RunE: a.online(func(ctx context.Context, s *session, _ []string) error {
			status, err := call(ctx, s, s.api.Status, &apiv1.StatusRequest{})
			if err != nil {
				return err
			}
			return a.print(toObject(status), "%s", formatStatus(status, a.host.Now()))
		}),
	}
}

func formatStatus(status *apiv1.StatusResponse, now time.Time) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprint(w, row(status.GetDomain(), status.GetKey()), "\n")
	writePeers(w, status.GetPeers(), now)
	writeCollections(w, status.GetCollections())
	writeIncidents(w, status.GetIncidents())
	_ = w.Flush() // A Builder takes everything.
	return b.String()
}

func writePeers(w io.Writer, peers []*apiv1.PeerStatus, now time.Time) {
	if len(peers) == 0 {
		fmt.Fprintln(w, `No peers. Add one with "fedrelay peer add".`)
		return
	}
	fmt.Fprint(w, row("PEER", "STATE", "BREAKER", "QUEUED", "OLDEST", "INBOX", "DEAD", "DISK", "NEXT ATTEMPT"))
	for _, p := range peers {
		oldest, next := "-", "-"
		if t := p.GetOldestQueuedAt(); t != nil {
			oldest = span(now.Sub(t.AsTime()))
		}
		if t := p.GetNextAttempt(); t != nil {
			next = "in " + span(t.AsTime().Sub(now))
		}
		fmt.Fprint(w, row(p.GetDomain(), p.GetState(), p.GetBreaker(), p.GetQueued(), oldest,
			p.GetInbox(), p.GetDeadLetters(), humanize.IBytes(p.GetDiskBytes()), next))
	}
	for _, p := range peers {
		if p.GetLastError() != "" {
			remark(w, "%s: %s", p.GetDomain(), p.GetLastError())
		}
		if n := p.GetBusyLanes(); n > 0 {
			remark(w, "%s: has asked %s to wait", p.GetDomain(), plural(n, "lane"))
		}
	}
}

func writeCollections(w io.Writer, collections []*apiv1.CollectionStatus) {
	if len(collections) == 0 {
		return
	}
	fmt.Fprint(w, "\n", row("COLLECTION", "STATE", "POLICY", "RECORDS", "TOMBSTONES", "DISK"))
	for _, c := range collections {
		fmt.Fprint(w, row(c.GetName(), c.GetState(), c.GetPolicy(), c.GetRecords(), c.GetTombstones(), humanize.IBytes(c.GetDiskBytes())))
	}
	for _, c := range collections {
		for _, m := range c.GetMembers() {
			if slices.Contains(c.GetWaitingFor(), m.GetDomain()) {
				remark(w, "%s: recovery is waiting for %s (%s)", c.GetName(), m.GetDomain(), progress(m))
			}
			if m.GetProblem() != "" {
				remark(w, "%s: %s: %s", c.GetName(), m.GetDomain(), m.GetProblem())
			}
			if m.GetLag() > 0 {
				remark(w, "%s: %s (%s) is %s behind", c.GetName(), m.GetDomain(), m.GetState(), plural(m.GetLag(), "change"))
			}
		}
	}
}

func progress(m *apiv1.MemberStatus) string {
	if m.GetOffered() == 0 {
		return m.GetState()
	}
	return fmt.Sprintf("%s, at change %d of %d", m.GetState(), m.GetReceived(), m.GetOffered())
}

func writeIncidents(w io.Writer, incidents []*apiv1.Incident) {
	if len(incidents) == 0 {
		return
	}
	fmt.Fprint(w, "\n", row("INCIDENT", "SUBJECT", "SINCE", "DETAIL"))
	for _, in := range incidents {
		fmt.Fprint(w, row(in.GetKind(), in.GetSubject(), in.GetFirstSeen().AsTime().Format(time.RFC3339), in.GetDetail()))
	}
}

// remark writes a sentence below a table.
func remark(w io.Writer, format string, args ...any) {
	fmt.Fprintf(w, "  %s\n", escape(fmt.Sprintf(format, args...)))
}

func span(d time.Duration) string { return max(0, d).Round(time.Second).String() }

func plural[N int | uint32 | uint64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
