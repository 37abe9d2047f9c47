//go:build !linux

package lab

import (
	"errors"
	"fmt"
	"net"
	"syscall"
)

func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{} }

func usage(int) (Usage, error) {
	return Usage{}, fmt.Errorf("measuring a process needs Linux: %w", errors.ErrUnsupported)
}

// Here every train is a single datagram.

func receiveTrains(*net.UDPConn) error { return nil }
func datagramSize([]byte) int          { return 0 }
func trainControl(int) []byte          { return nil }
