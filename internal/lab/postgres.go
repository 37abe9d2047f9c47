package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/jackc/pgx/v5"

	"github.com/fedrelay/fedrelay/internal/postgres/pgbin"
)

// Superuser is the role that a [Postgres] starts with.
const Superuser = "postgres"

// Postgres is a PostgreSQL server with default settings, so its commits are synced.
type Postgres struct {
	// Password is the superuser's, and is meant for every other role too.
	Password string
	address  netip.AddrPort
}

// URL reaches the server's first database as a role.
func (p *Postgres) URL(role string) string {
	return fmt.Sprintf("postgres://%s:%s@%s/postgres?sslmode=disable", role, p.Password, p.address)
}

// StartPostgres makes a server, and returns once it answers.
func (l *Lab) StartPostgres(ctx context.Context) (*Postgres, error) {
	initdb, initdbErr := pgbin.Find("initdb")
	server, serverErr := pgbin.Find("postgres")
	address, addressErr := l.Address()
	if err := errors.Join(initdbErr, serverErr, addressErr); err != nil {
		return nil, err
	}
	p, dir := &Postgres{Password: rand.Text(), address: address}, filepath.Join(l.Dir, "postgres")
	password, data := filepath.Join(dir, "password"), filepath.Join(dir, "data")
	if err := errors.Join(os.Chmod(l.Dir, 0o711), os.Mkdir(dir, 0o700), //nolint:gosec // The server may be another user.
		os.WriteFile(password, []byte(p.Password), 0o600), pgbin.Give(password), pgbin.Give(dir)); err != nil {
		return nil, err
	}
	create := exec.CommandContext(ctx, initdb, "--pgdata="+data, "--no-sync", "--encoding=UTF8", "--locale=C", //nolint:gosec // PostgreSQL's own.
		"--username="+Superuser, "--auth=scram-sha-256", "--pwfile="+password)
	create.SysProcAttr = &syscall.SysProcAttr{Credential: pgbin.User()}
	if said, err := create.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("initdb: %w\n%s", err, said)
	}
	command := []string{server, "-D", data, "-h", address.Addr().String(), "-p", strconv.Itoa(int(address.Port())), "-k", ""}
	process := l.NewProcess("postgres", command, func(ctx context.Context) error {
		conn, err := pgx.Connect(ctx, p.URL(Superuser))
		if err != nil {
			return err
		}
		return conn.Close(ctx)
	})
	process.user = pgbin.User()
	l.OnClose(func() error { return process.end(syscall.SIGQUIT) }) // Unlike SIGKILL, that ends its children first.
	return p, process.Start(ctx)
}
