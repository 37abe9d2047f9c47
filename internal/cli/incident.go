package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a *app) incident() *cobra.Command {
	return group("incident", "List what needs an operator, and close what has been dealt with",
		"  fedrelay incident list", a.incidentList(), a.incidentResolve())
}

func (a *app) incidentList() *cobra.Command {
	return &cobra.Command{
		Use:     "list",
		Short:   "List the open incidents, oldest first",
		Example: "  fedrelay incident list",
		Args:    cobra.NoArgs,
		RunE: a.online(func(ctx context.Context, s *session, _ []string) error {
			status, err := call(ctx, s, s.api.Status, &apiv1.StatusRequest{})
			if err != nil {
				return err
			}
			return printAll(a, status.GetIncidents(), "No incidents.", row("ID", "KIND", "SUBJECT", "SINCE", "DETAIL"), func(in *apiv1.Incident) string {
				return row(in.GetId(), in.GetKind(), in.GetSubject(), span(a.host.Now().Sub(in.GetFirstSeen().AsTime()))+" ago", in.GetDetail())
			})
		}),
	}
}

// printAll prints one JSON object for each item, or else a table.
func printAll[T proto.Message](a *app, items []T, none, header string, line func(T) string) error {
	if a.json {
		for _, item := range items {
			if err := a.print(toObject(item), ""); err != nil {
				return err
			}
		}
		return nil
	}
	if len(items) == 0 {
		return a.print(nil, "%s\n", none)
	}
	w := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
	fmt.Fprint(w, header)
	for _, item := range items {
		fmt.Fprint(w, line(item))
	}
	return w.Flush()
}

func (a *app) incidentResolve() *cobra.Command {
	var req apiv1.ResolveIncidentRequest
	cmd := &cobra.Command{
		Use:   "resolve {ID | KIND SUBJECT}",
		Short: "Close incidents that have been dealt with",
		Long: `Close one incident, or all of a kind about a subject. One whose cause persists,
such as a full disk, stays and makes it exit 1; it ends by itself with its cause.`,
		Example: "  fedrelay incident resolve 5d41402a\n  fedrelay incident resolve rollback peers/b.example",
		Args:    cobra.RangeArgs(1, 2),
		RunE: a.online(func(ctx context.Context, s *session, args []string) error {
			if len(args) == 1 {
				req.Id = args[0]
			} else if req.Kind, req.Subject = args[0], args[1]; req.GetKind() == "" || req.GetSubject() == "" {
				return usagef("name both a kind and a subject, as \"fedrelay incident list\" shows them")
			}
			res, err := call(ctx, s, s.api.ResolveIncident, &req)
			if reasonOf(err) == refusal.NotFound && len(args) == 1 {
				return fmt.Errorf("%w\n%q was taken for an id; a kind needs its subject after it", err, args[0])
			} else if err != nil {
				return err
			}
			var text strings.Builder
			for _, in := range res.GetResolved() {
				fmt.Fprintf(&text, "Resolved %s (%s, %s).\n", escape(in.GetId()), escape(in.GetKind()), escape(in.GetSubject()))
			}
			err = a.print(toObject(res), "%s", &text)
			for _, in := range res.GetPersisting() {
				err = errors.Join(err, fmt.Errorf("%s stays open, as its cause persists: %s", in.GetId(), in.GetDetail()))
			}
			return err
		}),
	}
	operationFlag(cmd, &req.OperationId)
	return cmd
}
