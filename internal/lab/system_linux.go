package lab

import (
	"encoding/binary"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/fedrelay/fedrelay/internal/host"
)

// childAttributes keep Ctrl-C from a child, which its lab ends in good order,
// and make sure that it does not outlive a parent that is killed.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

func usage(pid int) (Usage, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return Usage{}, err
	}
	status, statusErr := proc.NewStatus()
	io, ioErr := proc.IO()
	// This is clock_getcpuclockid(3). /proc counts in ticks of 10 ms, too coarse
	// for a process that idles.
	var cpu unix.Timespec
	cpuErr := unix.ClockGettime(int32(^pid<<3|2), &cpu)
	return Usage{
		CPU: time.Duration(cpu.Nano()), RSS: int64(status.VmRSS), PeakRSS: int64(status.VmHWM),
		Written: int64(io.WriteBytes),
	}, errors.Join(statusErr, ioErr, cpuErr)
}

// receiveTrains asks for the datagrams that were sent in one system call to be
// received in one. A kernel that cannot delivers them singly.
func receiveTrains(socket *net.UDPConn) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_GRO, 1) })
}

func datagramSize(control []byte) int { return host.DatagramSize(control) }

// trainControl has the kernel cut a write into datagrams of a size.
func trainControl(size int) []byte {
	const sizeBytes = 2
	header := unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT}
	header.SetLen(unix.CmsgLen(sizeBytes))
	control := make([]byte, unix.CmsgSpace(sizeBytes))
	_, _ = binary.Encode(control, binary.NativeEndian, header) // It fits.
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], uint16(size))
	return control
}
