// Command fedrelay runs a relay, and talks to one. Start with "fedrelay demo".
package main

import (
	"context"
	"os"

	"github.com/fedrelay/fedrelay/internal/cli"
)

func main() {
	os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
