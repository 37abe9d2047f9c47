package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

const (
	readyTimeout = 2 * time.Minute
	readyPoll    = 2 * time.Millisecond
	stopTimeout  = time.Minute
	logTailBytes = 4 << 10
)

// Process is a command line that can be run, ended and run again. Start, Stop
// and Kill are for one goroutine at a time.
type Process struct {
	name    string
	command []string
	logPath string
	ready   func(context.Context) error
	user    *syscall.Credential // nil for this process's own

	cmd    *exec.Cmd
	exited chan struct{} // nil while it is meant to be down
}

// Usage is what a process has used since it last started.
type Usage struct {
	CPU time.Duration
	// RSS and PeakRSS are resident memory, in bytes.
	RSS, PeakRSS int64
	// Written is how many bytes it has sent to storage. It stays zero on tmpfs.
	Written int64
}

// NewProcess returns a process that has not started. It counts as started once
// ready returns nil.
func (l *Lab) NewProcess(name string, command []string, ready func(context.Context) error) *Process {
	p := &Process{name: name, command: command, logPath: filepath.Join(l.Dir, name+".log"), ready: ready}
	l.OnClose(p.Kill)
	return p
}

// Start runs the process, and waits until it is ready.
func (p *Process) Start(ctx context.Context) error {
	if p.Running() {
		return fmt.Errorf("%s is running already", p.name)
	}
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	cmd := exec.Command(p.command[0], p.command[1:]...) //nolint:gosec // The caller's own binary.
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, childAttributes()
	cmd.SysProcAttr.Credential = p.user
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return fmt.Errorf("start %s: %w", p.name, err)
	}
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // ProcessState has the outcome.
		close(exited)
	}()
	return p.awaitReady(ctx)
}

func (p *Process) awaitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	for {
		err := p.ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-p.exited:
			return p.Kill()
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("%s is not ready (%w): %w", p.name, err, ctx.Err()), p.Kill())
		case <-time.After(readyPoll):
		}
	}
}

// Running reports whether the process was started, and not stopped or killed since.
func (p *Process) Running() bool { return p.exited != nil }

// Kill sends SIGKILL and waits. It fails if the process had ended by itself,
// and does nothing if it is not running.
func (p *Process) Kill() error { return p.end(syscall.SIGKILL) }

// Stop is like Kill, but sends SIGTERM and expects exit status 0.
func (p *Process) Stop() error { return p.end(syscall.SIGTERM) }

func (p *Process) end(signal syscall.Signal) error {
	exited := p.exited
	if exited == nil {
		return nil
	}
	p.exited = nil
	select {
	case <-exited:
		return p.failure("ended by itself")
	default:
	}
	_ = p.cmd.Process.Signal(signal) // It fails only if the process has just ended.
	defer time.AfterFunc(stopTimeout, func() { _ = p.cmd.Process.Kill() }).Stop()
	<-exited
	if signal != syscall.SIGKILL && !p.cmd.ProcessState.Success() {
		return p.failure("did not stop cleanly")
	}
	return nil
}

func (p *Process) failure(what string) error {
	log := p.Log()
	return fmt.Errorf("%s %s (%v); its log ends:\n%s", p.name, what, p.cmd.ProcessState, log[max(0, len(log)-logTailBytes):])
}

// Log returns all that the process has printed, over all of its starts.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.logPath) // There is none before the first start.
	return string(text)
}

// Usage measures the running process. Off Linux it fails with [errors.ErrUnsupported].
func (p *Process) Usage() (Usage, error) {
	if !p.Running() {
		return Usage{}, fmt.Errorf("%s is not running", p.name)
	}
	return usage(p.cmd.Process.Pid)
}
