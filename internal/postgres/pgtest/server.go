// Package pgtest starts throwaway PostgreSQL servers and poolers for tests. A test
// is skipped where their programs are missing.
package pgtest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/fedrelay/fedrelay/internal/postgres/pgbin"
)

// Superuser is a role of every server, and Password that of every role.
const (
	Superuser = "postgres"
	Password  = "hunter2-pgtest"
)

// Server is a PostgreSQL server on loopback.
type Server struct {
	// Dir holds its files, and Port stays the same across restarts.
	Dir      string
	Port     int
	settings []string
	process  *process
}

var shared struct {
	sync.Mutex
	server *Server
}

// Shared returns the package's one server. TestMain has to call [StopShared].
func Shared(t testing.TB) *Server {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	if shared.server == nil {
		shared.server = create(t, nil)
	}
	return shared.server
}

// StopShared removes the shared server, if a test has started it.
func StopShared() {
	if shared.server != nil {
		shared.server.remove()
	}
}

// New starts a server for one test, which may kill it. Settings are NAME=VALUE.
func New(t testing.TB, settings ...string) *Server {
	t.Helper()
	s := create(t, settings)
	t.Cleanup(s.remove)
	return s
}

func create(t testing.TB, settings []string) *Server {
	t.Helper()
	initdb := Program(t, "initdb")
	s := &Server{Dir: scratch(t), Port: freePort(t), settings: settings}
	started := false
	defer func() {
		if !started {
			s.remove()
		}
	}()
	run(t, unprivileged(t, s.Dir, initdb, "--pgdata=data", "--no-sync", "--encoding=UTF8", "--locale=C",
		"--username="+Superuser, "--auth=scram-sha-256", "--pwfile="+WriteFile(t, s.Dir, "password", Password)))
	s.Start(t)
	started = true
	return s
}

// Start starts a server that was killed, and returns once it has recovered.
func (s *Server) Start(t testing.TB) {
	t.Helper()
	// What a killed process has written is safe without fsync.
	args := []string{"-D", "data", "-h", "127.0.0.1", "-p", strconv.Itoa(s.Port), "-k", "", "-c", "fsync=off", "-c", "max_connections=200"}
	for _, setting := range s.settings {
		args = append(args, "-c", setting)
	}
	s.process = start(t, unprivileged(t, s.Dir, Program(t, "postgres"), args...), address(Superuser, s.Port, "postgres"))
}

// Kill crashes the server: nothing is flushed, and the next start recovers from the WAL.
func (s *Server) Kill() { s.process.end() }

// Restart is Kill and then Start.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	s.Kill()
	s.Start(t)
}

func (s *Server) remove() {
	s.Kill()
	_ = os.RemoveAll(s.Dir)
}

func address(role string, port int, database string) string {
	return fmt.Sprintf("postgres://%s:%s@127.0.0.1:%d/%s", role, Password, port, database)
}

type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// start returns once a query at url is answered.
func start(t testing.TB, cmd *exec.Cmd, url string) *process {
	t.Helper()
	log, err := os.Create(filepath.Join(cmd.Dir, "log"))
	must(t, err)
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	must(t, cmd.Start())
	p := &process{cmd, make(chan struct{})}
	go func() { _ = cmd.Wait(); close(p.exited) }()

	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	for {
		conn, err := pgx.Connect(ctx, url)
		if err == nil {
			must(t, conn.Close(ctx))
			return p
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-p.exited:
		case <-ctx.Done():
		}
		p.end()
		said, _ := os.ReadFile(log.Name())
		t.Fatalf("%s did not start: %v\n%s", cmd.Path, err, said)
	}
}

func (p *process) end() {
	if p != nil {
		_ = p.cmd.Process.Signal(syscall.SIGQUIT)
		<-p.exited
	}
}

// Program finds one of PostgreSQL's programs, or skips the test.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := pgbin.Find(name)
	if err != nil {
		t.Skip(err)
	}
	return path
}

// scratch is not the test's own directory, which another user cannot enter.
func scratch(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "pgtest") //nolint:usetesting // See above.
	must(t, err)
	give(t, dir)
	return dir
}

// WriteFile writes a file that a server can read, and returns its path.
func WriteFile(t testing.TB, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	must(t, os.WriteFile(path, []byte(text), 0o600))
	give(t, path)
	return path
}

func freePort(t testing.TB) int {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

func run(t testing.TB, cmd *exec.Cmd) {
	t.Helper()
	if said, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd.Path, err, said)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
