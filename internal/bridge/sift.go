package bridge

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// sift stores the items that the database can hold, in order, and returns those
// and the others. Some are known to be hopeless. The rest, such as a character
// that the database's encoding lacks, it finds by halving what is refused.
func sift[T any](ctx context.Context, tx pgx.Tx, items []T, hopeless func(T) bool, store func([]T) error) (stored, unfit []T, err error) {
	hopeful := make([]T, 0, len(items))
	for _, item := range items {
		if hopeless(item) {
			unfit = append(unfit, item)
		} else {
			hopeful = append(hopeful, item)
		}
	}
	var try func([]T) error
	try = func(part []T) error {
		if len(part) == 0 {
			return nil
		}
		if _, err := tx.Exec(ctx, "SAVEPOINT sift"); err != nil {
			return err
		}
		switch err := store(part); {
		case err == nil:
			stored = append(stored, part...)
			_, err = tx.Exec(ctx, "RELEASE sift")
			return err
		case !blamesText(err):
			return err
		}
		if _, err := tx.Exec(ctx, "ROLLBACK TO sift"); err != nil {
			return err
		}
		if len(part) == 1 {
			unfit = append(unfit, part[0])
			return nil
		}
		if err := try(part[:len(part)/2]); err != nil {
			return err
		}
		return try(part[len(part)/2:])
	}
	err = try(hopeful)
	return stored, unfit, err
}

// blamesText is true of the errors for a character that the database cannot hold.
// Any other failure is not the item's fault, and must not cost it its delivery.
func blamesText(err error) bool {
	const notInRepertoire, untranslatable, notSupported = "22021", "22P05", "0A000" // The last is for a \u in JSON, under SQL_ASCII.
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains([]string{notInRepertoire, untranslatable, notSupported}, e.Code)
}

func hasNUL(s string) bool { return strings.IndexByte(s, 0) >= 0 }

// notNull keeps an empty value from being sent as NULL.
func notNull(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}
