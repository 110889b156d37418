// Package remedy lets an error carry its fix to `relay doctor`.
package remedy

import "errors"

type fixable struct {
	error
	fix string
}

func (f fixable) Unwrap() error { return f.error }

// With adds a fix, and leaves the error's text as it is. It passes nil on.
func With(err error, fix string) error {
	if err == nil {
		return nil
	}
	return fixable{err, fix}
}

// Of returns an error's fix, or "".
func Of(err error) string {
	f, _ := errors.AsType[fixable](err)
	return f.fix
}
