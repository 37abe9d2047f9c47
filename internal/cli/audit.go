package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/fedrelay/fedrelay/internal/audit"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a *app) audit() *cobra.Command {
	return group("audit", "Read and check the log of admin actions and config changes",
		"  fedrelay audit list\n  fedrelay audit verify", a.auditList(), a.auditVerify())
}

func (a *app) auditList() *cobra.Command {
	req := new(apiv1.ListAuditRequest)
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List who did what, oldest first, with the relay running or stopped",
		Example: "  fedrelay audit list\n  fedrelay audit list --after 1200 --json >> audit.jsonl",
		Args:    cobra.NoArgs,
		RunE: a.stored(func(ctx context.Context, s storage, _ []string) error {
			for header := row("ENTRY", "TIME", "ACTOR", "ACTION", "DETAIL"); ; header = "" {
				res, err := s.ListAudit(ctx, req)
				if err != nil || len(res.GetEntries()) == 0 && header == "" {
					return err
				}
				err = printAll(a, res.GetEntries(), "No entries.", header, func(e *apiv1.AuditEntry) string {
					return row(e.GetNumber(), e.GetTime().AsTime().Format(time.RFC3339), e.GetActor(), e.GetAction(), e.GetDetail())
				})
				if err != nil || len(res.GetEntries()) == 0 {
					return err
				}
				req.After = res.GetEntries()[len(res.GetEntries())-1].GetNumber()
			}
		}),
	}
	cmd.Flags().Uint64Var(&req.After, "after", 0, "list only the entries after this `NUMBER`")
	return cmd
}

func (a *app) auditVerify() *cobra.Command {
	req := new(apiv1.VerifyAuditRequest)
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Look for an edit or a cut in the log, with the relay running or stopped",
		Long: `Follow the log's chain of hashes, and hold its end against the mark in the
ledger. It exits 1 on an edit or a cut. Entries that a restore lost and recorded
are named, and are no failure.

Keep the head that it prints somewhere else, and give it to a later run with
--head. Only that shows the log and the ledger being replaced together.`,
		Example: "  fedrelay audit verify\n  fedrelay audit verify --head \"$(cat /safe/head)\"",
		Args:    cobra.NoArgs,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := audit.ParseLink(req.GetHead()); err != nil && cmd.Flags().Changed("head") {
				return usagef("--head: %v", err)
			}
			return nil
		},
		RunE: a.stored(func(ctx context.Context, s storage, _ []string) error {
			res, err := s.VerifyAudit(ctx, req)
			if err != nil {
				return err
			}
			var text strings.Builder
			for _, f := range res.GetFindings() {
				verdict := "UNEXPLAINED"
				if f.GetExplained() {
					verdict = "Explained"
				}
				fmt.Fprintf(&text, "%s at entry %d: %s.\n", verdict, f.GetNumber(), escape(f.GetText()))
			}
			fmt.Fprintf(&text, "Entries read: %d. The head is %s\n", res.GetEntries(), escape(res.GetHead()))
			if res.GetIntact() {
				return a.print(toObject(res), "%sNo edit and no cut was found.\n", &text)
			}
			return errors.Join(a.print(toObject(res), "%s", &text),
				errors.New("the audit log is not whole; once you know why, pass over what it has recorded up to an entry with --after"))
		}),
	}
	cmd.Flags().Uint64Var(&req.After, "after", 0, "pass over the findings up to this entry's `NUMBER`")
	cmd.Flags().StringVar(&req.Head, "head", "", "a `HEAD` from an earlier run, which the log must still go through")
	return cmd
}
