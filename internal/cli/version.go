package cli

import (
	"cmp"
	"context"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/fedrelay/fedrelay/internal/node"
)

// released is set by deploy/release, through the linker.
var released string

func (a *app) version() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version of this binary, and those of its formats",
		Example: "  fedrelay version --json | jq -r .version",
		Args:    cobra.NoArgs,
		RunE: action(func(context.Context, []string) error {
			version, commit := built()
			platform := runtime.GOOS + "/" + runtime.GOARCH
			v := node.Speaks()
			return a.print(object{"version": version, "commit": commit, "go": runtime.Version(), "platform": platform, "formats": v},
				"fedrelay %s (%s)\nAPI %d, wire protocol %d, store schema %d, value format %d, export format %d\n",
				version, strings.TrimSpace(commit+" "+runtime.Version()+" "+platform), v.API, v.WireProtocol, v.StoreSchema, v.ValueFormat, v.ExportFormat)
		}),
	}
}

// built falls back on what the go command recorded: the module's version, which
// it derives from the checkout unless it was told -buildvcs=false.
func built() (version, commit string) {
	if info, ok := debug.ReadBuildInfo(); ok {
		version = strings.Trim(info.Main.Version, "v()")
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				commit = setting.Value[:min(12, len(setting.Value))]
			}
		}
	}
	return cmp.Or(released, version, "devel"), commit
}
