package trial

import (
	"bytes"
	"context"
	"io"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/internal/sim/check"
)

type backup struct {
	made check.Moment
	file []byte
}

// takeBackup stops a relay, and backs it up.
func (t *trial) takeBackup(r *sim.Relay) {
	t.stop(r)
	made := t.history.Note(r.Domain, "BACKED UP")
	var file bytes.Buffer
	if err := node.Backup(context.Background(), r.Host(), sim.Dir, &file, r.Options.Log); err != nil {
		t.T.Fatal(err)
	}
	if bytes.Contains(file.Bytes(), []byte(sim.Secret)) {
		t.T.Errorf("P7: the backup of %s has clear text", r.Domain)
	}
	t.backups[r.Domain] = backup{made, file.Bytes()}
}

// restore puts back a stopped relay's latest backup. An import is a restore with
// more checks, which every backup of a sound relay must pass.
func (t *trial) restore(r *sim.Relay) error {
	source := node.Source{Import: true, Open: func(string) (io.Reader, error) { return bytes.NewReader(t.backups[r.Domain].file), nil }}
	return r.Exec(func(h host.Host) error {
		_, err := node.Restore(context.Background(), h, sim.Dir, source, true, r.Options.Log)
		return err
	})
}
