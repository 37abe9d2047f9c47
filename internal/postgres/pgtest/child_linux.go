package pgtest

import "syscall"

// childAttributes keep a server from outliving a test that is killed.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT} }
