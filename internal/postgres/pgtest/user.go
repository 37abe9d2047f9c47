package pgtest

import (
	"os/exec"
	"testing"

	"github.com/fedrelay/fedrelay/internal/postgres/pgbin"
)

func unprivileged(t testing.TB, dir, program string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = dir, []string{"LC_ALL=C"}, childAttributes()
	cmd.SysProcAttr.Credential = pgbin.User()
	return cmd
}

func give(t testing.TB, path string) {
	t.Helper()
	must(t, pgbin.Give(path))
}
