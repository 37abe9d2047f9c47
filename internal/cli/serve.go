package cli

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/fedrelay/fedrelay/internal/demo"
	"github.com/fedrelay/fedrelay/relay"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a *app) serve() *cobra.Command {
	var restored bool
	var level slog.Level
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the relay",
		Long: `Run the relay until SIGTERM or SIGINT. SIGHUP reads peers/ and collections/
again. The log goes to standard error, as JSON with --json.`,
		Example: "  fedrelay serve --dir /var/lib/fedrelay",
		Args:    cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			log := a.logger(level)
			options := []relay.Option{relay.WithLogger(log)}
			if restored {
				options = append(options, relay.Restored())
			}
			return a.runRelay(ctx, log, options)
		}),
	}
	cmd.Flags().BoolVar(&restored, "restored", false, "the directory was put back from an older copy: recover each collection first")
	cmd.Flags().TextVar(&level, "log-level", slog.LevelInfo, "the least `LEVEL` that is logged: debug, info, warn or error")
	return cmd
}

func (a *app) logger(level slog.Level) *slog.Logger {
	options := &slog.HandlerOptions{Level: level}
	if a.json {
		return slog.New(slog.NewJSONHandler(a.stderr, options))
	}
	return slog.New(slog.NewTextHandler(a.stderr, options))
}

// runRelay catches signals before it opens the relay, as one may come the
// moment that /readyz answers.
func (a *app) runRelay(ctx context.Context, log *slog.Logger, options []relay.Option) error {
	ctx, stop := untilSignal(ctx)
	defer stop()
	hangup := make(chan os.Signal, 1)
	signal.Notify(hangup, syscall.SIGHUP)
	defer signal.Stop(hangup)

	paceGC(ctx)
	r, err := relay.Open(a.dir, options...)
	if err != nil {
		return err
	}
	for {
		select {
		case <-ctx.Done():
			return r.Close()
		case <-hangup:
			if err := r.Reload(); err != nil {
				log.Error("reload refused; the old configuration stays in force", "error", err)
			}
		}
	}
}

func (a *app) reload() *cobra.Command {
	return &cobra.Command{
		Use:   "reload",
		Short: "Make the running relay read peers/ and collections/ again",
		Long: `Make the running relay read peers/ and collections/ again. If a file is
broken, the old configuration stays in force.`,
		Example: "  $EDITOR peers/b.example.toml && fedrelay reload",
		Args:    cobra.NoArgs,
		RunE: a.online(func(ctx context.Context, s *session, _ []string) error {
			if _, err := call(ctx, s, s.api.Reload, &apiv1.ReloadRequest{}); err != nil {
				return err
			}
			return a.print(object{"applied": true}, "Reloaded.\n")
		}),
	}
}

func (a *app) demo() *cobra.Command {
	var keep bool
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run three relays on this machine, and take one of them down",
		Long: `Run three real relays on loopback, in a temporary directory, through an outage
and a deletion. Every result is read back from them, and a wrong one exits 1.`,
		Example: "  fedrelay demo --keep",
		Args:    cobra.NoArgs,
		RunE: action(func(ctx context.Context, _ []string) error {
			if a.json {
				return usagef("demo prints no data; leave out --json")
			}
			ctx, stop := untilSignal(ctx)
			defer stop()
			return demo.Run(ctx, a.stdout, keep)
		}),
	}
	cmd.Flags().BoolVar(&keep, "keep", false, "leave the relays running until Ctrl-C, and print commands to try")
	return cmd
}
